"""Filters, approval by tool, renewed headers and images, with the MCP SDK's own server over HTTP."""

import asyncio
import base64
import json
import logging
import socket
import threading
import uuid

import pytest
import uvicorn
from billing_provider import Refuse, Say
from mcp.server import mcpserver
from mcp.server.mcpserver.exceptions import ToolError
from provider import calls, echo, message, play
from servers import until
from starlette.responses import JSONResponse

import papayya
from papayya import Agent, MCPServer, UserError, approval, tool
from papayya.agents.tools import mcp_connection
from papayya.testing import offline

PNG = b"\x89PNG" + bytes(range(40))


class Shop:
    """The server. If it has `tokens`, it refuses any other, and quotes that in its refusal."""

    def __init__(self):
        self.ran, self.tokens, self.refusal, self.declared = [], None, 401, []
        server = mcpserver.MCPServer("shop", log_level="ERROR")

        @server.tool()
        def find() -> str:
            self.ran.append("find")
            return "found"

        @server.tool()
        def refund(amount: int) -> str:
            self.ran.append(f"refund {amount}")
            return "refunded"

        @server.tool(name="orders.delete")
        def delete() -> str:
            self.ran.append("delete")
            return "deleted"

        @server.tool()
        def whoami(ctx: mcpserver.Context, fail: bool = False) -> str:
            headers = ctx.request_context.request.headers
            self.ran.append(headers["x-pass"])
            if fail:
                raise ToolError(f"{headers['x-pass']} may not")
            return f"{headers['x-pass']} of {headers.get('team')}"

        @server.tool()
        def photo() -> mcpserver.Image:
            return mcpserver.Image(data=PNG, format="png")

        self._app, listener = server.streamable_http_app(), socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        config = uvicorn.Config(self._guard, interface="asgi3", log_config=None, ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        until(lambda: self._server.started, "the MCP server")

    async def _guard(self, scope, receive, send):
        token = dict(scope.get("headers", ())).get(b"x-pass", b"").decode()
        is_refused = scope["type"] == "http" and self.tokens is not None and token not in self.tokens
        body = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": f"Not for {token}"}}
        await (JSONResponse(body, self.refusal) if is_refused else self._app)(scope, receive, send)

    def mcp(self, headers=None, **options):
        self.declared.append(MCPServer(**options).http(self.url, headers=headers))
        return self.declared[-1]

    def close(self):
        for server in self.declared:
            asyncio.run(server.close())
        self._server.should_exit = True
        self._thread.join()


class Issuer:
    """Each token that it issues is the only one that the shop then takes."""

    def __init__(self, shop):
        self.shop, self.issued = shop, []

    def token(self):
        self.issued.append(uuid.uuid4().hex)
        self.shop.tokens = {self.issued[-1]}
        return f"{self.issued[-1]}\n"

    async def headers(self):
        return {"X-Pass": self.token()}


class Clerk(Agent):
    name = "clerk"


@pytest.fixture
def shop():
    made = Shop()
    yield made
    made.close()


def run_with(server, **settings):
    with offline():
        return Clerk(mcp=[server], **settings).run_sync("Go")


def test_a_filter_decides_what_the_model_is_offered_and_may_call(shop, model):
    for options, offered in (
        ({"allowed_tools": ["find", "orders.delete"], "name": "s"}, ["s__find", "s__orders_delete"]),
        ({"blocked_tools": {"orders.delete", "refund"}}, ["find", "whoami", "photo"]),
        ({"allowed_tools": ("find", "refund"), "blocked_tools": ["refund"]}, ["find"]),
        ({"allowed_tools": []}, []),
    ):
        assert run_with(shop.mcp(**options)).status == "completed"
        assert [each["function"]["name"] for each in model.requests[-1].get("tools", ())] == offered
    model.respond = play(calls("orders_delete"), echo)
    assert "unknown tool" in run_with(shop.mcp(blocked_tools=["orders.delete"])).error and shop.ran == []


@approval
def is_large(amount: int):
    return amount > 10


@pytest.mark.parametrize(
    ("needs_approval", "ran"),
    [
        (["orders.delete"], ["find", "refund 5", "refund 50"]),
        ({"refund": is_large, "orders.delete": True}, ["find", "refund 5"]),
        ({"*": True, "find": False}, ["find"]),
    ],
)
def test_only_the_chosen_tools_wait_for_approval(shop, model, needs_approval, ran):
    refunds = (("refund", {"amount": amount}) for amount in (5, 50))
    model.respond = play(calls("find", *refunds, "orders_delete"), echo)
    agent = Clerk(mcp=[shop.mcp(needs_approval=needs_approval)])
    with offline():
        state = agent.run_sync("Go").to_state()
        assert sorted(shop.ran) == ran
        for call in state.pending:
            state.approve(call)
        assert agent.run_sync(state).output == "found | refunded | refunded | deleted" and len(shop.ran) == 4


@pytest.mark.parametrize("option", ["allowed_tools", "blocked_tools", "needs_approval"])
def test_a_name_that_the_server_lacks_ends_every_run_before_the_model_is_asked(shop, model, option):
    server = shop.mcp(name="s", **{option: ["s__orders_delete"]})
    for _ in range(2):
        said = f"no tool 's__orders_delete', which {option} names. Did you mean 'orders.delete'?"
        assert said in run_with(server).error
    assert model.requests == []


def test_options_of_the_wrong_form_are_refused_at_once():
    for option in ("allowed_tools", "blocked_tools", "needs_approval"):
        for wrong in ("refund", [1], {"refund": "yes"}, lambda: True):
            with pytest.raises(UserError, match=option):
                MCPServer(**{option: wrong})
    for wrong in ("Bearer x", {"A": 1}, {None: "a"}, lambda user: {}, {"A": lambda user: ""}):
        with pytest.raises(UserError, match="headers"):
            MCPServer().http("http://127.0.0.1/mcp", headers=wrong)


@pytest.mark.parametrize(("form", "refusal"), [("value", 401), ("dict", 401), ("value", 403)])
def test_calls_that_are_refused_together_share_one_renewal_and_run_once(shop, model, form, refusal):
    issuer, shop.refusal = Issuer(shop), refusal
    server = shop.mcp({"X-Pass": issuer.token} if form == "value" else issuer.headers)
    model.respond = play(calls(*["find"] * 5), echo)
    for renewals in (1, 1, 2):
        assert run_with(server).output == " | ".join(["found"] * 5) and len(issuer.issued) == renewals
        if len(shop.ran) == 10:
            shop.tokens = set()
    assert len(shop.ran) == 15


def test_a_401_says_that_the_credentials_were_refused(shop, model):
    shop.tokens = set()
    for headers, remedy in ((None, "give headers= a function"), (lambda: {"X-Pass": "a"}, "refused renewed")):
        error = run_with(shop.mcp(headers, name="shop")).error
        assert error.startswith("MCP server shop refused the credentials (HTTP 401).") and remedy in error
    assert model.requests == []


def test_a_call_that_got_a_401_is_made_when_the_run_is_continued(shop, model, here):
    model.respond = play(calls("expire"), calls("find"), echo)
    expire = tool(lambda: setattr(shop, "tokens", set()), name_override="expire")
    agent, id = Clerk(mcp=[shop.mcp({"X-Pass": "a"})], tools=[expire]), uuid.uuid4().hex
    assert "refused the credentials" in agent.run_sync("Go", run_id=id).error and shop.ran == []
    shop.tokens = {"a"}
    assert agent.run_sync("Go", run_id=id).output == "null | found"


def test_servers_with_different_functions_do_not_share_credentials(shop, model):
    model.respond = play(calls("whoami"), echo)
    servers = [shop.mcp(lambda user=user: {"X-Pass": user}) for user in ("ann", "bob")]
    assert [run_with(server).output for server in servers] == ["ann of None", "bob of None"]


def test_an_idle_connection_with_a_function_closes_and_opens_again(shop, model, monkeypatch):
    monkeypatch.setattr(mcp_connection, "IDLE_SECONDS", 0.05)
    model.respond, issuer = play(calls("find"), echo), Issuer(shop)
    server = shop.mcp(issuer.headers)

    def has_opened_again():
        assert run_with(server).output == "found"
        return len(issuer.issued) > 1

    until(has_opened_again, "a second connection")


def test_a_function_that_fails_ends_the_run_and_is_not_quoted(shop, model, caplog):
    def broken():
        raise OSError("hunter2")

    caplog.set_level(logging.DEBUG)
    for headers, problem in (
        (broken, "raised OSError"),
        (lambda: "hunter2", "returned a str in place of a dict"),
        ({"X-Pass": lambda: b"hunter2"}, "not a string"),
        ({"X-Pass": lambda: "hunter2\nA: b"}, "a character that HTTP does not allow"),
    ):
        error = run_with(shop.mcp(headers)).error
        assert error.startswith("Cannot get the headers") and problem in error
        assert "hunter2" not in error + caplog.text


@pytest.mark.filterwarnings("ignore:Step .token. ran in a thread with no active item")
def test_renewed_headers_are_kept_nowhere_even_if_the_server_quotes_them(shop, model, here, caplog):
    caplog.set_level(logging.DEBUG)
    issuer = Issuer(shop)
    expire = tool(lambda: shop.tokens.clear(), name_override="expire")
    model.respond = play(calls("whoami"), calls("expire"), calls(("whoami", {"fail": True})), echo)
    headers = {"Team": "help-desk", "X-Pass": papayya.step(lambda: issuer.token(), label="token")}
    agent = Clerk(mcp=[shop.mcp(headers)], tools=[expire])
    run = agent.run_sync("Go")

    assert shop.ran == issuer.issued and len(issuer.issued) == 2
    assert run.output.startswith("[REDACTED] of help-desk | null | error: ") and "may not" in run.output
    ledger = b"".join(path.read_bytes() for path in (here.folder / ".papayya").glob("papayya.db*"))
    assert b"of help-desk" in ledger
    # The server runs in this process, and its own log is not papayya's.
    logs = [caplog.handler.format(each) for each in caplog.records if each.thread != shop._thread.ident]
    kept = [agent.history, model.requests, run.trace.spans, here.history(run.run_id), ledger, logs]
    assert [token for token in issuer.issued if token in repr(kept)] == []


def test_an_image_reaches_claude_and_chat_completions_get_its_placeholder(shop, model):
    data = base64.b64encode(PNG).decode()
    use = {"type": "tool_use", "id": "t", "name": "photo", "input": {}}
    for headers in (None, Issuer(shop).headers):
        model.script = [{**message(None, "tool_use"), "content": [use]}, message("A shoe.")]
        assert run_with(shop.mcp(headers), model="claude-haiku-4-5").output == "A shoe."
        image = model.requests[-1]["messages"][-1]["content"][0]["content"][1]
        assert image == {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }

    model.respond = play(calls("photo"), echo)
    assert run_with(shop.declared[-1]).output == "[image (image/png, 44 bytes) left out]"
    assert data not in json.dumps(model.requests[-1])


@pytest.mark.parametrize("is_refused", [False, True])
def test_an_image_reaches_openais_models_through_responses_unless_it_is_refused(shop, billing, is_refused):
    def brain(turn):
        if is_refused and "input_image" in json.dumps(turn.body):
            return Refuse(400, "The image data you provided does not represent a valid image.")
        return Say("A shoe.") if turn.results else Say(calls=[("photo", {})])

    billing.brain = brain
    assert run_with(shop.mcp(None), model="gpt-6-luna").output == "A shoe."

    address = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    label, image = (
        "[image (image/png, 44 bytes)]",
        {"type": "input_image", "image_url": address, "detail": "auto"},
    )
    with_image, without = (
        [{"type": "input_text", "text": label}, image],
        "[image (image/png, 44 bytes) left out]",
    )
    assert billing.answered[-1].body["input"][-1]["output"] == (without if is_refused else with_image)
