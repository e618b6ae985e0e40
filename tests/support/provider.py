"""A scripted model provider, as an HTTP server for the real SDKs to call."""

import json
import math
import re
import select
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler

from provider_server import ProviderServer


def chat(content="Hello.", finish_reason="stop", model="gpt-4o-mini", cached=0, **message):
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [
            {
                "index": 0,
                "finish_reason": finish_reason,
                "message": {"role": "assistant", "content": content, **message},
            }
        ],
        "usage": {
            "prompt_tokens": 1000,
            "completion_tokens": 100,
            "total_tokens": 1100,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
    }


def message(text="Hello.", stop_reason="end_turn", **usage):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "content": [{"type": "text", "text": text}] if text else [],
        "stop_reason": stop_reason,
        "usage": {"input_tokens": 1000, "output_tokens": 100, **usage},
    }


def error(status, text="It went wrong.", headers=None, **fields):
    return status, {"error": {"message": text, **fields}}, headers or {}


def calls(*wanted, text=None):
    """A reply that calls tools, each given as a name, `(name, arguments)` or `(name, arguments, id)`."""
    made = []
    for number, call in enumerate(wanted, 1):
        name, arguments, id = (*([call] if isinstance(call, str) else call), None, None)[:3]
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        function = {"name": name, "arguments": arguments}
        made.append({"id": id or f"{name}_{number}", "type": "function", "function": function})
    return chat(text, "tool_calls", tool_calls=made)


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "chatcmpl-1", "model": "gpt-4o-mini", "choices": [choice]}


def chunks_of(reply):
    [choice] = reply["choices"]
    words = re.findall(r"\S+\s*", choice["message"]["content"] or "")
    made = [{**call, "index": n} for n, call in enumerate(choice["message"].get("tool_calls") or ())]
    pieces = [*(chunk(content=word) for word in words), *(chunk(tool_calls=[call]) for call in made)]
    return [*pieces, chunk(choice["finish_reason"]), {**reply, "choices": []}, "[DONE]"]


class Events(list):
    """A streamed reply. It may end with `BREAK` or `HANG`."""


def events_of(block, *deltas):
    """Anthropic's stream of a message that has one block."""
    yield {"type": "message_start", "message": {**message(None, None), "usage": {"input_tokens": 1000}}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield from ({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}}
    yield {"type": "message_stop"}


BREAK, HANG = object(), object()
"""The connection is cut; or it is held until the client closes it, which `Provider.closed` counts."""


def play(*replies, **by_prompt):
    """For `Provider.respond`: the reply for each turn, or such a list for each system prompt."""

    def respond(request):
        messages = request["messages"]
        start = max(n for n, each in enumerate(messages) if each["role"] == "user")
        turn = sum(each["role"] == "assistant" for each in messages[start:])
        script = by_prompt.get(messages[0]["content"], replies) if by_prompt else replies
        reply = script[min(turn, len(script) - 1)]
        reply = reply(request) if callable(reply) else reply
        return chat(reply) if isinstance(reply, str) else reply

    return respond


def results(request):
    return [each["content"] for each in request["messages"] if each["role"] == "tool"]


def echo(request):
    """A final answer that shows what the tools gave."""
    return " | ".join(results(request))


def embeddings(request):
    """Texts are near each other when they share words."""
    data = []
    for index, text in enumerate(request["input"]):
        vector = [0.0] * request.get("dimensions", 1536 if request["model"].endswith("small") else 64)
        for word in re.findall(r"\w+", text.lower()) or [""]:
            vector[zlib.crc32(word.encode()) % len(vector)] += 1
        length = math.hypot(*vector)
        data.append({"index": index, "embedding": [number / length for number in vector]})
    tokens = 100 * len(data)
    return {"data": data[::-1], "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


class Provider(ProviderServer):
    """Gives the replies in `script` in order, and then repeats the last.

    Or `answer(prompt)` gives each, or `respond(request)` does.
    """

    def __init__(self):
        super().__init__(_Handler)
        self.script = [chat()]
        self.answer = self.respond = None
        self.embed, self.embedded = embeddings, []
        """What answers for embeddings, and each batch of texts that it was asked for."""
        self.closed = 0
        self.has_responses = False
        """Whether it serves the Responses API. Like many gateways, by default it does not."""
        self.requests, self.asked = [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A killed caller does not wait for its reply.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/responses") and not server.has_responses:
            return self.send_error(404)
        is_embedding = self.path.endswith("/embeddings")
        (server.embedded if is_embedding else server.requests).append(
            request["input"] if is_embedding else request
        )
        if is_embedding:
            reply = server.embed(request)
        elif server.respond is not None:
            reply = server.respond(request)
        elif server.answer is not None:
            server.asked.append(prompt := request["messages"][-1]["content"])
            reply = server.answer(prompt)
        else:
            reply = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        if request.get("stream") and isinstance(reply, dict) and reply.get("choices"):
            reply = Events(chunks_of(reply))
        if reply is HANG or isinstance(reply, Events):
            return self._stream([HANG] if reply is HANG else reply)
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        return None

    def _stream(self, events):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        if BREAK in events:
            self.send_header("Content-Length", "9999999")
        self.end_headers()
        for event in events:
            if event is HANG:
                select.select([self.connection], [], [])
                self.server.closed += 1
            elif isinstance(event, bytes):
                self.wfile.write(event)
            elif event is not BREAK:
                name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
                data = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"{name}data: {data}\n\n".encode())

    def log_message(self, *arguments):
        pass
