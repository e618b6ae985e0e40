"""`MCPServer`, which gives an agent the tools of a Model Context Protocol server."""

import functools
import json
import os
import re
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any
from urllib.parse import urlsplit

from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._util.options import MustBe, check_value
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.guardrails import BoundGuardrail, Guardrail, bind
from papayya.agents.tools.approval_rules import ApprovalRule
from papayya.agents.tools.function_tool import MAX_NAME_LENGTH, FunctionTool, check_tool_options
from papayya.agents.tools.mcp_connection import Connection
from papayya.agents.tools.mcp_results import read_result
from papayya.errors import UserError

__all__ = ["MCPServer"]

DEFAULT_CALL_SECONDS = 600

_Name = Annotated[str | None, MustBe("a non-empty string, or None", pattern=r"\S")]


class MCPServer:
    """The options of an MCP server. Call `stdio` or `http` on it, and list the result in an agent's `mcp`.

    Args:
        name: If it is given, the server's tools are called `<name>__<tool>`.
        needs_approval: `True`, or a function under `@approval`, makes each tool's calls wait for a person.
        guardrails: Checks of each tool's arguments (`check.input`), result (`check.output`), or both.
        approval_timeout: Seconds after which an undecided call is rejected. By default it waits for ever.
        retries: How many more times a call that fails is tried. The default is 0.
        timeout: The most seconds that one try may take, or `None` for no limit. The default is 600.

    Raises:
        UserError: An option cannot work.

    Example:
        class Reader(Agent):
            name = "reader"
            mcp = [MCPServer(name="files").stdio("python", ["file_server.py"])]
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        needs_approval: bool | ApprovalRule = False,
        guardrails: Sequence[Guardrail | BoundGuardrail] | None = None,
        approval_timeout: float | None = None,
        retries: int = 0,
        timeout: float | None = DEFAULT_CALL_SECONDS,
    ) -> None:
        check_value("MCPServer: name", name, _Name, UserError)
        self.name = name
        self._options: dict[str, Any] = {
            "needs_approval": needs_approval,
            "guardrails": bind(guardrails, "MCPServer", on_tool=True),
            "approval_timeout": approval_timeout,
            "retries": retries,
            "timeout": timeout,
        }
        check_tool_options("MCPServer", self._options)

    def http(self, url: str, *, headers: Mapping[str, str] | None = None) -> "MCPServerStreamableHttp":
        """Declare a server that speaks streamable HTTP. It is connected to when a run first needs it.

        Args:
            url: The endpoint, starting with `http://` or `https://`.
            headers: Sent with every request, such as `{"Authorization": "Bearer ..."}`.
        """
        if not (isinstance(url, str) and url.lower().startswith(("http://", "https://"))):
            raise UserError("MCPServer.http takes an address that starts with http:// or https://.")
        return MCPServerStreamableHttp(self, url, _texts("headers", headers))

    def stdio(
        self,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> "MCPServerStdio":
        """Declare a server that runs as a subprocess. It is started when a run first needs it.

        Args:
            command: The program, without arguments.
            args: The program's arguments.
            env: Its environment variables. Of this process's own, it inherits only basic ones such as PATH.
            cwd: Its working directory. The default is this process's.
        """
        words = [command, *args] if isinstance(args, list | tuple) else [command]
        are_strings = all(isinstance(word, str | os.PathLike) for word in words)
        if not (are_strings and isinstance(args, list | tuple | None)):
            raise UserError(
                'MCPServer.stdio takes a program and a list of strings: stdio("npx", ["-y", "server"]).'
            )
        folder = os.fspath(cwd) if cwd else None
        return MCPServerStdio(self, [os.fspath(word) for word in words], _texts("env", env), folder)

    def __repr__(self) -> str:
        return f"MCPServer(name={self.name!r})"


def _texts(what: str, given: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise UserError(f"MCPServer: {what}[{name!r}] must be a string, not a {type(value).__name__}.")
    return dict(given or {})


class ServerBase:
    """A declared server. Those with one name and address share a connection across agents and threads."""

    def __init__(self, declared: MCPServer, shown: str, address: object) -> None:
        self.name, self._options = declared.name, declared._options
        self.title = declared.name or shown
        self._key = digests.digest([self.name, address])
        self._made: tuple[object, list[FunctionTool]] = (None, [])

    def _transport(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    @property
    def _connection(self) -> Connection:
        return Connection.shared(self._key, self.title, self._transport)

    async def list_tools(self) -> list[FunctionTool]:
        """Return the server's tools, connecting first if need be. Raises `ServiceUnavailable`."""
        listed = await self._connection.list_tools()
        if self._made[0] is not listed:
            self._made = listed, [self._tool(remote) for remote in listed]
        return list(self._made[1])

    async def close(self) -> None:
        """End the connection, and its subprocess. The next use opens another."""
        await self._connection.close()

    def _tool(self, remote: Any) -> FunctionTool:
        hints = remote.annotations
        is_harmless = bool(hints and (hints.read_only_hint or hints.idempotent_hint))

        async def invoke(ctx: RunContext[Any], handle: object, arguments: str, call_id: str) -> Any:
            given = json.loads(arguments.strip() or "{}")
            return read_result(await self._connection.call(remote.name, given, may_repeat=is_harmless))

        name = re.sub("[^a-zA-Z0-9_-]", "_", f"{self.name}__{remote.name}" if self.name else remote.name)
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            name = f"{name[: MAX_NAME_LENGTH - 9]}_{digests.digest(name)[:8]}"
        schema = {"type": "object", "properties": {}, **remote.input_schema}
        return FunctionTool(name, remote.description or "", schema, invoke, **self._options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.title!r})"


class MCPServerStdio(ServerBase):
    """A server that runs as a subprocess, as `MCPServer.stdio` returns it."""

    def __init__(self, declared: MCPServer, command: list[str], env: dict[str, str], cwd: str | None) -> None:
        super().__init__(declared, command[0], [command, env, cwd])
        self._command, self._env, self._cwd = command, env, cwd
        credentials.hide_named(env)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        program, *args = self._command
        server = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._cwd)
        # A notebook's `sys.stderr` has no descriptor to hand to a subprocess.
        with open(2, "w", closefd=False) as errors:  # noqa: ASYNC230
            async with stdio_client(server, errlog=errors) as streams:
                yield streams


class MCPServerStreamableHttp(ServerBase):
    """A server that is reached over HTTP, as `MCPServer.http` returns it."""

    def __init__(self, declared: MCPServer, url: str, headers: dict[str, str]) -> None:
        super().__init__(declared, urlsplit(url).netloc.rpartition("@")[2], [url, headers])
        self._url, self._headers = url, headers
        credentials.hide_named(headers)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        from papayya.agents.tools.mcp_lost_sessions import notice_lost_session

        timeout, limits = httpx2.Timeout(30, read=None, pool=None), httpx2.Limits(max_connections=None)
        client = httpx2.AsyncClient(
            headers=self._headers, timeout=timeout, limits=limits, follow_redirects=True
        )
        client.event_hooks["response"].append(functools.partial(notice_lost_session, client))
        async with client, streamable_http_client(self._url, http_client=client) as streams:
            yield streams


def missing_program(server: ServerBase) -> str | None:
    """Return the program that a subprocess server needs, if it cannot be found.

    A server with its own working directory is not checked, since its program may be relative to that.
    """
    if isinstance(server, MCPServerStdio) and not (server._cwd or shutil.which(server._command[0])):
        return server._command[0]
    return None
