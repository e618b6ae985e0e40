"""What reaches the model of an MCP server's result, and what happens when the server forgets a session."""

import asyncio
import base64
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from provider import calls, chat, echo, error, message, play, results

from papayya import Agent, MCPServer, content, guardrail, tool
from papayya.testing import ScriptedModel, offline, tool_call


class Server(ThreadingHTTPServer):
    """It keeps sessions, as servers do that speak the protocol of 2025. `fetch` gives its `answer`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.sessions, self.ran = set(), 0
        self.answer = {"result": {"content": [text("done")]}}
        self.refusal = "Bad Request: No valid session ID provided"
        self.status, self.forgets_in_the_call = 200, False
        self.mcp = self.declared()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def declared(self, **options):
        return MCPServer(**options).http(f"http://127.0.0.1:{self.server_port}/mcp")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, session = request["method"], self.headers["Mcp-Session-Id"]
        if method == "initialize":
            server.sessions.add(session := uuid.uuid4().hex)
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
            self.reply(200, request, {"result": {"protocolVersion": "2025-06-18", **about}}, session)
        elif session not in server.sessions:
            self.reply(400, {}, {"error": {"code": -32000, "message": server.refusal}})
        elif method == "tools/list":
            tools = [{"name": "fetch", "inputSchema": {"type": "object"}}]
            self.reply(200, request, {"result": {"tools": tools}})
        elif method == "tools/call":
            server.ran += 1
            if server.forgets_in_the_call:
                server.sessions.clear()
            self.reply(server.status, request, server.answer)
        else:
            self.reply(202, request, {})

    def do_GET(self):
        self.reply(405, {}, {})

    do_DELETE = do_GET

    def reply(self, status, request, body, session=None):
        data = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **body}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    made = Server()
    yield made
    asyncio.run(made.mcp.close())
    made.shutdown()
    made.server_close()


class Reader(Agent):
    name = "reader"


def encoded(data):
    return base64.b64encode(data).decode()


def text(value):
    return {"type": "text", "text": value}


def resource(name, media_type, **body):
    return {"type": "resource", "resource": {"uri": f"file:///{name}", "mimeType": media_type, **body}}


PNG, PDF, WAV = (encoded(start + bytes(range(40))) for start in (b"\x89PNG", b"%PDF", b"RIFF"))
IMAGE = {"type": "image", "mimeType": "image/png", "data": PNG}
MARKER = "[image (image/png, 44 bytes) left out]"
EVERYTHING = [
    text("Fetched one file."),
    resource("a.txt", "text/plain", text="The file."),
    resource("b.csv", "text/csv; charset=latin-1", blob=encoded("café,1".encode("latin-1"))),
    IMAGE,
    resource("c.pdf", "application/pdf", blob=PDF),
    {"type": "audio", "mimeType": "audio/wav", "data": WAV},
    resource("d.bin", None, blob=encoded(b"\0\1")),
    {"type": "resource_link", "name": "e", "uri": "file:///e.txt", "description": "More."},
]
AS_TEXT = f"""Fetched one file.
[resource file:///a.txt (text/plain)]
The file.
[end of resource]
[resource file:///b.csv (text/csv; charset=latin-1)]
café,1
[end of resource]
{MARKER}
[file file:///c.pdf (application/pdf, 44 bytes) left out]
[audio (audio/wav, 44 bytes) left out]
[file file:///d.bin (unknown type, 2 bytes) left out]
[resource_link {{"name": "e", "uri": "file:///e.txt", "description": "More."}}]"""
USE = {
    **message(None, "tool_use"),
    "content": [{"type": "tool_use", "id": "t", "name": "fetch", "input": {}}],
}


def read(server, count=1):
    """What a model of the user's own is given for each of `count` calls that are made together."""
    scripted = ScriptedModel([tool_call("fetch")] * count, "Done.")
    with offline(scripted):
        assert Reader(mcp=[server.mcp]).run_sync("Go").output == "Done."
    given = scripted.requests[-1].input[-count:]
    assert PNG not in json.dumps(given)
    return " | ".join(each["content"] for each in given)


def test_chat_completions_get_every_part_or_its_marker(server, model):
    server.answer, seen = {"result": {"content": EVERYTHING}}, []
    model.respond = play(calls("fetch"), echo)
    with offline():
        run = Reader(mcp=[server.declared(guardrails=[guardrail(seen.append).output])]).run_sync("Go")

    assert model.requests[-1]["messages"][-1] == {
        "role": "tool",
        "tool_call_id": "fetch_1",
        "content": AS_TEXT,
    }
    assert seen == [run.tool_calls[0].output] == [AS_TEXT] and type(seen[0]) is str


def test_claude_gets_images_and_documents_also_from_the_record(server, model, here):
    server.answer, id = {"result": {"content": EVERYTHING}}, str(uuid.uuid4())
    model.script = [USE, error(401), message("Done.")]
    for status in ("error", "completed"):
        run = Reader(mcp=[server.mcp], model="claude-haiku-4-5").run_sync("Go", run_id=id)
        assert run.status == status

    assert server.ran == 1 and model.requests[1] == model.requests[2]
    before, image, between, document, after = model.requests[2]["messages"][-1]["content"][0]["content"]
    assert image == {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    assert (document["type"], document["source"]["data"]) == ("document", PDF)
    assert before["text"] + between["text"] + after["text"] == AS_TEXT.replace(" left out", "", 2)
    assert PNG not in here.history(id)


def test_a_file_that_claude_refuses_gets_its_marker(server, model):
    server.answer = {"result": {"content": [IMAGE]}}
    model.script = [USE, error(400, "Could not process image"), message("Done.")]
    with offline():
        assert Reader(mcp=[server.mcp], model="claude-haiku-4-5").run_sync("Go").output == "Done."
    assert model.requests[-1]["messages"][-1]["content"][0]["content"] == MARKER


def test_structured_content_and_errors(server):
    marked = json.dumps({**IMAGE, "data": MARKER})
    cases = [
        ([text("Found 2.")], {"ids": [1, 2]}, False, 'Found 2.\n{"ids": [1, 2]}'),
        ([text('{"a":1}')], {"a": 1}, False, '{"a":1}'),
        ([text("a"), text("2")], {"result": ["a", 2]}, False, "a\n2"),
        ([text("3")], {"count": 3}, False, '3\n{"count": 3}'),
        ([], {"a": 1}, False, '{"a": 1}'),
        ([], None, False, "null"),
        ([IMAGE], {"picture": PNG}, False, f'{MARKER}\n{{"picture": "{MARKER}"}}'),
        ([text(json.dumps(IMAGE))], IMAGE, False, marked),
        ([text(f"See ![](data:image/png;base64,{PNG}).")], None, False, f"See ![]({MARKER})."),
        (EVERYTHING, {"code": 7}, True, f'error: {AS_TEXT}\n{{"code": 7}}'),
        ([], None, True, "error: the server gave no reason"),
    ]
    for blocks, structured, is_error, expected in cases:
        server.answer = {"result": {"content": blocks, "structuredContent": structured, "isError": is_error}}
        assert read(server) == expected
    server.answer = {"error": {"code": -32602, "message": "Invalid.", "data": {"field": "path"}}}
    assert read(server) == 'error: Invalid. {"field": "path"}'


def test_an_image_from_a_function_is_not_sent_as_text(model):
    @tool
    def fetch():
        return ["The chart:", content.image(f"data:image/png;base64,{PNG}")]

    model.script = [calls("fetch"), chat(), USE, message()]
    with offline():
        Reader(tools=[fetch]).run_sync("Go")
        Reader(tools=[fetch], model="claude-haiku-4-5").run_sync("Go")

    assert PNG not in json.dumps(model.requests[1]) and MARKER in results(model.requests[1])[0]
    assert model.requests[3]["messages"][-1]["content"][0]["content"][1]["source"]["data"] == PNG


def test_calls_that_a_restarted_server_refuses_with_400_run_once_in_a_new_session(server):
    assert read(server) == "done"
    server.sessions.clear()
    assert read(server, 8) == " | ".join(["done"] * 8)
    assert (server.ran, len(server.sessions)) == (9, 1)


def test_a_400_in_a_live_session_is_the_calls_own_error(server):
    server.status, server.answer = 400, {"error": {"code": -32602, "message": "No such session of therapy."}}
    assert read(server) == read(server) == "error: No such session of therapy."
    assert (server.ran, len(server.sessions)) == (2, 1)


def test_a_call_that_may_have_run_is_not_sent_again_but_the_next_one_reconnects(server):
    done, server.answer = server.answer, {"error": {"code": -32000, "message": "Bad Request"}}
    server.status, server.forgets_in_the_call = 400, True
    assert "may have taken effect" in read(server) and server.ran == 1
    server.status, server.forgets_in_the_call, server.answer = 200, False, done
    assert read(server) == "done"
