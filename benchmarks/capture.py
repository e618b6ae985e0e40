"""The CPU that capturing requests adds. Exits 1 if it is over either limit.

Batches with the capture on and off take turns, and the figures are the medians of the batches' differences.
The model's server is another process, and its CPU is not counted.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import psutil

import papayya

OTHER_REQUEST_LIMIT_MS = 1
STEP_LIMIT_PERCENT = 10
ROUNDS, CALLS = 16, 100
REPLY = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "gpt-6-luna",
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "word " * 100}}
    ],
    "usage": {"prompt_tokens": 500, "completion_tokens": 100, "total_tokens": 600},
}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        usage = {**REPLY["usage"], "prompt_tokens": 400 + time.monotonic_ns() % 199}
        body = json.dumps({**REPLY, "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        """Do not log each request."""


def temporal_seconds() -> float:
    """The CPU time of this project's embedded server."""
    home = os.environ["PAPAYYA_HOME"]
    found = psutil.process_iter(["name", "cmdline"])
    servers = [
        p for p in found if p.info["name"].startswith("temporal") and home in " ".join(p.info["cmdline"])
    ]
    return sum(sum(server.cpu_times()[:2]) for server in servers)


def batch(work: Callable[[int], object], *, capture: bool) -> tuple[float, float]:
    """The milliseconds of CPU for one call: in this process, and in Temporal's server."""
    os.environ["PAPAYYA_CAPTURE"] = str(int(capture))
    with papayya.Papayya().item("capture"):
        server, own = temporal_seconds(), time.process_time()
        for number in range(CALLS):
            work(number)
        own = time.process_time() - own
        return own / CALLS * 1000, (temporal_seconds() - server) / CALLS * 1000


def compare(name: str, on: Callable[[int], object], off: Callable[[int], object]) -> tuple[float, float]:
    """Print and return what the capture adds, in milliseconds and as a percentage of all the CPU."""
    pairs = [(batch(on, capture=True), batch(off, capture=False)) for _ in range(ROUNDS)][1:]
    added = statistics.median(captured[0] - plain[0] for captured, plain in pairs)
    own, server = (statistics.median(plain[part] for _, plain in pairs) for part in (0, 1))
    percent = 100 * added / (own + server)
    print(f"{name}: {added:+.2f} ms on {own:.2f} ms here and {server:.2f} ms in Temporal, {percent:+.1f}%")
    return added, percent


def main(url: str) -> None:
    http, model = httpx2.Client(base_url=url), openai.OpenAI(base_url=url, api_key="none")

    def ask(number: int) -> object:
        messages = [{"role": "user", "content": f"{number} " + "word " * 400}]
        return model.chat.completions.create(model="gpt-6-luna", messages=messages)

    def other(number: int) -> object:
        return http.post("/orders", json={"text": "word " * 400})

    def lookalike(number: int) -> object:
        return http.post("/channels/7/messages", json={"text": "word " * 400})

    step = papayya.llm(ask)
    added = [
        compare("another request", other, other)[0],
        compare("one to /messages", lookalike, lookalike)[0],
    ]
    percents = [compare("an @llm step", step, step)[1], compare("a request between steps", ask, step)[1]]
    sys.exit(max(added) >= OTHER_REQUEST_LIMIT_MS or max(percents) >= STEP_LIMIT_PERCENT)


if __name__ == "__main__":
    provider = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    multiprocessing.get_context("fork").Process(target=provider.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["PAPAYYA_HOME"] = folder
        main(f"http://127.0.0.1:{provider.server_port}")
