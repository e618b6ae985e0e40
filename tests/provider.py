"""A scripted model provider, as an HTTP server for the real SDKs to call."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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


class Provider(ThreadingHTTPServer):
    """Gives the replies in `script` in order, and then repeats the last. Or `answer(prompt)` gives each."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = [chat()]
        self.answer = None
        self.requests, self.asked = [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A killed caller does not wait for its reply.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        if server.answer is not None:
            server.asked.append(prompt := request["messages"][-1]["content"])
            reply = server.answer(prompt)
        else:
            reply = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
