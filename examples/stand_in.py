"""An offline stand-in for a model: a server with OpenAI's protocols that answers by keyword.

The other examples start it themselves when no API key is set. To use it for the tutorials, run it in
a terminal of its own, and set the two variables that it prints:

    python examples/stand_in.py
"""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "stand-in"

KEYWORDS = {
    "billing": ("invoice", "charge", "refund", "vat", "card"),
    "bug": ("error", "crash", "blank", "wrong", "stuck", "twice"),
    "account": ("password", "sign in", "login", "user", "owner"),
    "shipping": ("parcel", "deliver", "tracking", "label", "courier"),
}
PRAISE = re.compile(
    "good|great|fun|master|compel|effective|interesting|rare|fresh|worth|cute|enjoy|charm|smart"
)
BLAME = re.compile(
    r"\bnot?\b|n't|never|too|only|bad|dull|silly|mess|tedious|useless|ordinary|clich|hack|stop"
)


def sentiment(instruction: str, review: str) -> str:
    """Weigh a film review's words. If it is told to, it reads only those after "but"."""
    review = review.rpartition(" but ")[2] if '"but"' in instruction else review
    praise, blame = (len(words.findall(review)) for words in (PRAISE, BLAME))
    return "negative" if blame > praise else "mixed" if blame == praise > 0 else "positive"


def answer(prompt: str) -> str:
    """Rate a review, classify a ticket, or reply to one. The prompt is an instruction, then the text."""
    instruction, _, ticket = prompt.partition("\n")
    if "review" in instruction:
        return sentiment(instruction, ticket)
    found = (topic for topic, words in KEYWORDS.items() if any(word in ticket.lower() for word in words))
    topic = next(found, "question")
    if "one word" in instruction:
        return topic
    return f"Thank you for writing in. We have passed your {topic} ticket on, and will answer within a day."


def support(messages: list[dict], tools: list[dict]) -> dict:
    """Play the support agent of refunds.py: look the order up, refund it, then repeat the result."""
    asked = next(each["content"] for each in reversed(messages) if each["role"] == "user")
    if not (number := re.search(r"\d+", asked)):
        return {"content": "Which order is this about?"}
    latest, arguments = messages[-1], {"order": int(number[0])}
    if latest["role"] == "user":
        names = {each.get("function", each)["name"] for each in tools}  # The two APIs nest it differently.
        name = "find_order" if "find_order" in names else "refund"
    elif latest["content"].startswith("{"):
        name, arguments["dollars"] = "refund", json.loads(latest["content"])["paid"]
    else:
        return {"content": latest["content"].replace("error:", "Sorry,")}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": f"call_{len(messages)}", "type": "function", "function": function}]}


def complete(request: dict) -> dict:
    """Answer a request for a chat completion."""
    prompt, limit = request["messages"][-1]["content"], request.get("max_completion_tokens", 1000)
    tools = request.get("tools")
    said = support(request["messages"], tools) if tools else {"content": answer(prompt)}
    words = said.get("content", "").split()
    message = {"role": "assistant", **said, "content": " ".join(words[:limit])}
    choice = {"index": 0, "message": message, "finish_reason": "length" if len(words) > limit else "stop"}
    usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(words[:limit])}
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def respond(request: dict) -> dict:
    """Answer a request to the Responses API, which today's models need for tools."""
    messages = [
        {"role": item.get("role", "tool"), "content": item.get("content") or item.get("output")}
        for item in request["input"]
    ]
    completion = complete({**request, "messages": messages})
    message, (tokens_in, tokens_out) = completion["choices"][0]["message"], completion["usage"].values()
    calls = [
        {"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", ())
    ]
    text = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": message["content"]}],
    }
    usage = {"input_tokens": tokens_in, "output_tokens": tokens_out}
    return {"object": "response", "status": "completed", "output": calls or [text], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = respond(request) if self.path.endswith("/responses") else complete(request)
        reply = {"id": "stand-in", "model": request["model"], **reply}
        time.sleep(0.2)  # Imitate a real model's latency.
        self.send_response(200)
        if request.get("stream") and "choices" in reply:
            return self.stream(reply)
        body = json.dumps(reply).encode()
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None

    def stream(self, reply: dict) -> None:
        """Send a chat completion a word at a time, slowly enough to reload a page in the middle."""
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        [choice] = reply["choices"]
        calls = [{**call, "index": 0} for call in choice["message"].get("tool_calls", ())]
        for word in re.findall(r"\S+\s*", choice["message"]["content"]):
            self.send_chunk({**reply, "usage": None, "choices": [{"index": 0, "delta": {"content": word}}]})
            time.sleep(0.3)
        last = {"index": 0, "delta": {"tool_calls": calls}, "finish_reason": choice["finish_reason"]}
        self.send_chunk({**reply, "choices": [last]})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_chunk(self, chunk: dict) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *arguments: object) -> None:
        """Do not log each request."""


def start() -> str:
    """Start the server on a background thread, and return its base URL."""
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


if __name__ == "__main__":
    print(f"export OPENAI_BASE_URL={start()} OPENAI_API_KEY=none", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
