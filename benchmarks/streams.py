"""Milliseconds from a model's sending a token until a reader in another process has it.

A worker runs the agent. The readers are this process's client, and a connection to `papayya serve`. Set
PAPAYYA_DATABASE_URL to measure Postgres. Exits 1 if a median is 250 or more.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

import papayya

TOKENS, TOKENS_A_SECOND = 200, 50
Reader = Callable[[], Iterator[dict]]


class Writer(papayya.Agent):
    name, model = "writer", "openai-chat:gpt-6-luna"


class Model(BaseHTTPRequestHandler):
    """Each token is the time at which it was sent."""

    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for _ in range(TOKENS):
            self._send({"index": 0, "delta": {"content": f"{time.time()} "}})
            time.sleep(1 / TOKENS_A_SECOND)
        self._send({"index": 0, "delta": {}, "finish_reason": "stop"})
        self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, choice: dict) -> None:
        self.wfile.write(f"data: {json.dumps({'model': 'gpt-6-luna', 'choices': [choice]})}\n\n".encode())

    def log_message(self, *arguments: object) -> None:
        pass


def by_client() -> Iterator[dict]:
    items = papayya.Papayya().items
    return items.events(items.create("writer", "Write.", stream=True)["id"])


def over_http(url: str) -> Iterator[dict]:
    with httpx2.Client(base_url=f"{url}/agents/writer", trust_env=False, timeout=60) as http:
        id = http.post("/runs", json={"message": "Write.", "background": True}).json()["run_id"]
        with http.stream("GET", f"/runs/{id}/events") as response:
            yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def delays(read: Reader) -> list[float]:
    tokens = (event["text"].split() for event in read() if event["type"] == "token")
    found = [1000 * (time.time() - float(sent)) for times in tokens for sent in times]
    assert len(found) == TOKENS
    return found


def start(*arguments: str) -> tuple[subprocess.Popen[str], str]:
    """Start a command, and return it with what it printed until it was ready."""
    command = [sys.executable, "-u", "-m", "papayya", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    printed = ""
    while "Ready" not in printed and (line := process.stdout.readline()):
        printed += line
    threading.Thread(target=process.stdout.read, daemon=True).start()
    return process, printed


def main() -> None:
    ThreadingHTTPServer.request_queue_size = 128
    model, too_slow = ThreadingHTTPServer(("127.0.0.1", 0), Model), False
    threading.Thread(target=model.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ.update(PAPAYYA_HOME=home, OPENAI_API_KEY="none")
        os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{model.server_port}"
        (worker, _), (server, printed) = (
            start("worker", __file__),
            start("serve", __file__, "--no-auth", "--port", "0"),
        )
        url = re.search(r"API: +(http\S+)", printed)[1]
        try:
            delays(by_client)  # A warm-up.
            for name, read in (("client", by_client), ("HTTP", lambda: over_http(url))):
                for at_once in (1, 20):
                    with ThreadPoolExecutor(at_once) as pool:
                        found = [each for some in pool.map(delays, [read] * at_once) for each in some]
                    median, slow = statistics.median(found), statistics.quantiles(found, n=20)[-1]
                    print(f"{name}, {at_once} at once: median {median:.0f} ms, 95th percentile {slow:.0f} ms")
                    too_slow |= median >= 250
        finally:
            for process in (server, worker):
                process.terminate()
                process.wait()
    sys.exit(too_slow)


if __name__ == "__main__":
    main()
