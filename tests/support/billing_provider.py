"""A model provider that is as strict as the real ones, and keeps its own bill.

It serves chat completions, Responses, Messages and embeddings, live and in batches. A test gives it a
`brain`, which is shown each request in one form and says what the model does. The prices are written out
here, and owe nothing to the price list.
"""

import hashlib
import json
import re
import select
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

import billing_protocols
from billing_batches import Batches, Drop, Refuse
from limits import TooSoon
from provider_server import ProviderServer

PRICES = {
    # Dollars per million tokens: input, output, and input that is written to the cache.
    ("gpt-6-luna", "default"): (0.1, 0.5, 0.125),
    ("gpt-6-luna", "flex"): (0.05, 0.25, 0.0625),
    ("gpt-6-luna", "priority"): (0.2, 1, 0.25),
    ("gpt-5.4-mini", "default"): (0.75, 4.5, 0.75),
    ("gpt-5.4-mini", "priority"): (1.5, 9, 1.5),
    ("gpt-5.5", "default"): (5, 30, 5),
    ("gpt-5.5", "flex"): (2.5, 15, 2.5),
    ("gpt-5.5", "priority"): (12.5, 75, 12.5),
    ("claude-haiku-4-5", "default"): (1, 5, 1.25),
    ("claude-haiku-5-5", "default"): (0.1, 0.5, 0.125),
    ("text-embedding-3-small", "default"): (0.02, 0, 0.02),
    ("grok-4.3", "default"): (1.25, 2.5, 1.25),
}
SEARCH_DOLLARS = 0.01


@dataclass
class Say:
    """What the model does."""

    text: str = ""
    calls: list = field(default_factory=list)
    """Pairs of a tool's name and its arguments."""
    stop: str = "stop"
    """`stop`, `length` or `refusal`."""
    tokens: int = 100
    extra_reasoning: int = 0
    """Tokens that are billed beyond the reply limit, as xAI does."""
    searches: int = 0
    breaks: bool = False
    """A stream's connection is cut after its first words."""
    gate: threading.Event | None = None
    """A stream waits for this after its first words, or until its client has gone."""


@dataclass
class Turn:
    """A request, whatever its protocol."""

    protocol: str
    body: dict
    headers: dict
    prompts: list
    """What the user has said."""
    results: list
    """What the tools have returned."""
    tools: list
    limit: int | None
    in_batch: bool = False

    @property
    def model(self):
        return self.body["model"]

    @property
    def prompt(self):
        return self.prompts[-1]


class BillingProvider(ProviderServer):
    def __init__(self):
        super().__init__(_Handler)
        self.brain = lambda turn: Say("Hello.")
        self.project_tier = "default"
        """The tier that OpenAI uses for a request that names none."""
        self.window = 10**6
        self.received, self.answered, self.refused, self.charges = [], [], [], []
        self.abandoned = 0
        self.limits = None
        """The rate limits of live requests, from the module `limits`."""
        self.batches = Batches(self)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def bill(self):
        return sum(self.charges)

    @property
    def env(self):
        key = "a-key-for-the-tests"
        urls = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url}
        return {**urls, "OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A killed caller does not wait for its reply.
            super().handle_error(request, client_address)

    def answer(self, protocol, body, headers, *, in_batch=False):
        """Returns what the model says, and the response for it. Raises `Refuse`, `TooSoon` or `Drop`."""
        self.received.append(turn := Turn(protocol.name, body, headers, *protocol.read(body), in_batch))
        if problem := protocol.check(body):
            raise Refuse(*problem)
        if (tokens_in := len(json.dumps(body)) // 4) > self.window:
            raise Refuse(
                400, "Your input exceeds the context window of this model.", "context_length_exceeded"
            )
        say = self.brain(turn)
        say = Say(say) if isinstance(say, str) else say
        if isinstance(say, Exception):
            raise say
        if turn.limit is not None and say.tokens > turn.limit:
            say = Say(**{**vars(say), "tokens": turn.limit, "stop": "length"})
        asked = body.get("service_tier", "auto")
        tier = (
            "default" if not turn.model.startswith("gpt") else self.project_tier if asked == "auto" else asked
        )
        tier = "default" if in_batch else tier
        written = tokens_in if body.get("cache_control") and tokens_in > 1024 else 0
        input, output, write = PRICES[turn.model, tier]
        dollars = (
            (tokens_in - written) * input + written * write + (say.tokens + say.extra_reasoning) * output
        )
        self.charges.append(dollars / (2e6 if in_batch else 1e6) + say.searches * SEARCH_DOLLARS)
        self.answered.append(turn)
        id = hashlib.sha1(f"{self.url} {len(self.answered)} {threading.get_ident()}".encode()).hexdigest()[
            :12
        ]
        return say, protocol.respond(body, say, id, tier, tokens_in, written)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        protocol, stated = billing_protocols.BY_PATH.get(re.sub(r"\?.*", "", self.path)), {}
        try:
            if protocol is None:
                return self._send(200, self.server.batches.serve(self.command, self.path, headers, data))
            body, limits = json.loads(data), self.server.limits
            if limits:
                stated = limits.arrive(len(json.dumps(body)) // 4, protocol.read(body)[3])
            say, response = self.server.answer(protocol, body, headers)
            stated |= limits.leave(say.tokens) if limits else {}
        except Refuse as refusal:
            self.server.refused.append(refusal)
            return self._send(refusal.status, refusal.body, {"retry-after-ms": "1", **stated})
        except TooSoon as refusal:
            return self._send(429, refusal.body, refusal.headers)
        except Drop:
            self.close_connection = True
            return None
        if not body.get("stream"):
            return self._send(200, response, stated)
        return self._stream(say, protocol.events(body, response), stated)

    do_GET = do_DELETE = do_POST

    def _send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._begin(
            status, {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}
        )
        self.wfile.write(data)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream(self, say, events, headers):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked", **headers})
        for event in events:
            if event is billing_protocols.FIRST_WORDS:
                if say.breaks or not self._wait(say.gate):
                    self.close_connection = True
                    return
                continue
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _wait(self, gate):
        """Returns whether the client is still there. Until the gate opens, words go on trickling out."""
        while gate is not None and not gate.is_set():
            if select.select([self.connection], [], [], 0.02)[0]:
                self.server.abandoned += 1
                return False
            self.wfile.write(b"3\r\n:\n\n\r\n")
        return True

    def log_message(self, *arguments):
        pass
