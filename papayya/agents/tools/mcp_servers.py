"""`MCPServer`, which gives an agent the tools of a Model Context Protocol server."""

import json
import os
import re
import shutil
from collections.abc import AsyncIterator, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any
from urllib.parse import urlsplit

from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._util.options import MustBe, check_value
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.guardrails import BoundGuardrail, Guardrail, bind
from papayya.agents.tools.function_tool import MAX_NAME_LENGTH, FunctionTool, check_tool_options
from papayya.agents.tools.mcp_connection import Connection
from papayya.agents.tools.mcp_headers import Headers, HeaderSource
from papayya.agents.tools.mcp_results import RemoteError, read_result, without_secrets
from papayya.agents.tools.mcp_tool_choice import NeedsApproval, ToolChoice
from papayya.errors import UserError

__all__ = ["MCPServer"]

DEFAULT_CALL_SECONDS = 600

_Name = Annotated[str | None, MustBe("a non-empty string, or None", pattern=r"\S")]


class MCPServer:
    """The options of an MCP server. Call `stdio` or `http` on it, and list the result in an agent's `mcp`.

    An option that names a tool takes the server's own name for it. If the server has no such tool, a run
    that uses the server ends with an error.

    Args:
        name: If it is given, the server's tools are called `<name>__<tool>`.
        allowed_tools: The only tools that the agent gets. By default it gets them all.
        blocked_tools: Tools that the agent does not get.
        needs_approval: `True`, or a function under `@approval`, makes each tool's calls wait for a person.
            A list of names does so for those tools. A dict gives a value for each name, and under `"*"` for
            the other tools.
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
        allowed_tools: Collection[str] | None = None,
        blocked_tools: Collection[str] | None = None,
        needs_approval: NeedsApproval = False,
        guardrails: Sequence[Guardrail | BoundGuardrail] | None = None,
        approval_timeout: float | None = None,
        retries: int = 0,
        timeout: float | None = DEFAULT_CALL_SECONDS,
    ) -> None:
        check_value("MCPServer: name", name, _Name, UserError)
        self.name = name
        self._choice = ToolChoice(allowed_tools, blocked_tools, needs_approval)
        self._options: dict[str, Any] = {
            "guardrails": bind(guardrails, "MCPServer", on_tool=True),
            "approval_timeout": approval_timeout,
            "retries": retries,
            "timeout": timeout,
        }
        check_tool_options("MCPServer", self._options)

    def http(self, url: str, *, headers: Headers | None = None) -> "MCPServerStreamableHttp":
        """Declare a server that speaks streamable HTTP. It is connected to when a run first needs it.

        Args:
            url: The endpoint, starting with `http://` or `https://`.
            headers: Sent with every request, such as `{"Authorization": "Bearer ..."}`. For credentials
                that expire, give a sync or async function in place of a value, or of the whole dict. It is
                called when a connection opens, and again when the server answers 401 or 403.
        """
        if not (isinstance(url, str) and url.lower().startswith(("http://", "https://"))):
            raise UserError("MCPServer.http takes an address that starts with http:// or https://.")
        return MCPServerStreamableHttp(self, url, HeaderSource(headers))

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
        return MCPServerStdio(self, [os.fspath(word) for word in words], _environment(env), folder)

    def __repr__(self) -> str:
        return f"MCPServer(name={self.name!r})"


def _environment(given: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise UserError(f"MCPServer: env[{name!r}] must be a string, not a {type(value).__name__}.")
    return dict(given or {})


class ServerBase:
    """A declared server. Those with one name and address share a connection across agents and threads."""

    _functions: tuple[Hashable, ...] = ()
    """Identifies the functions that renew its headers. Others may give another user's credentials."""

    def __init__(self, declared: MCPServer, shown: str, address: object) -> None:
        self.name, self._options, self._choice = declared.name, declared._options, declared._choice
        self.title = declared.name or shown
        self._key = digests.digest([self.name, address])
        self._made: tuple[object, list[FunctionTool]] = (None, [])

    def _transport(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    @property
    def _connection(self) -> Connection:
        # A program may make a new function for each run, and its connections must not pile up.
        key, expires = (self._key, self._functions), bool(self._functions)
        return Connection.shared(key, self.title, self._transport, expires=expires)

    async def list_tools(self) -> list[FunctionTool]:
        """Return the tools that the agent gets, connecting first if need be.

        Raises:
            ServiceUnavailable: The server cannot be reached, or it refused the credentials.
            UserError: An option names a tool that the server does not have.
        """
        listed = await self._connection.list_tools()
        if self._made[0] is not listed:
            self._choice.check_against(self.title, [remote.name for remote in listed])
            self._made = listed, [self._tool(remote) for remote in listed if self._choice.offers(remote.name)]
        return list(self._made[1])

    async def close(self) -> None:
        """End the connection, and its subprocess. The next use opens another."""
        await self._connection.close()

    async def _call(self, tool: str, arguments: dict[str, Any], *, may_repeat: bool) -> Any:
        return read_result(await self._connection.call(tool, arguments, may_repeat=may_repeat))

    def _tool(self, remote: Any) -> FunctionTool:
        hints = remote.annotations
        is_harmless = bool(hints and (hints.read_only_hint or hints.idempotent_hint))

        async def invoke(ctx: RunContext[Any], handle: object, arguments: str, call_id: str) -> Any:
            given = json.loads(arguments.strip() or "{}")
            return await self._call(remote.name, given, may_repeat=is_harmless)

        name = re.sub("[^a-zA-Z0-9_-]", "_", f"{self.name}__{remote.name}" if self.name else remote.name)
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            name = f"{name[: MAX_NAME_LENGTH - 9]}_{digests.digest(name)[:8]}"
        schema = {"type": "object", "properties": {}, **remote.input_schema}
        options = {**self._options, "needs_approval": self._choice.approval_of(remote.name)}
        return FunctionTool(name, remote.description or "", schema, invoke, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.title!r})"


class MCPServerStdio(ServerBase):
    """A server that runs as a subprocess, as `MCPServer.stdio` returns it."""

    def __init__(self, declared: MCPServer, command: list[str], env: dict[str, str], cwd: str | None) -> None:
        super().__init__(declared, command[0], [command, env, cwd])
        self._command, self._env, self._cwd = command, env, cwd
        credentials.hide_named(env, lasting=True)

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

    def __init__(self, declared: MCPServer, url: str, headers: HeaderSource) -> None:
        super().__init__(declared, urlsplit(url).netloc.rpartition("@")[2], [url, headers.fixed])
        self._url, self._headers, self._functions = url, headers, headers.functions

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        from mcp.client.streamable_http import streamable_http_client

        from papayya.agents.tools.mcp_http_client import ServerClient

        client = ServerClient(self._headers, self.title)
        async with client, streamable_http_client(self._url, http_client=client) as streams:
            yield streams

    async def _call(self, tool: str, arguments: dict[str, Any], *, may_repeat: bool) -> Any:
        """Call a tool. A server may quote a renewed header, so redact that before anything records it."""
        if not self._functions:
            return await super()._call(tool, arguments, may_repeat=may_repeat)
        try:
            return without_secrets(await super()._call(tool, arguments, may_repeat=may_repeat))
        except Exception as error:
            if (message := credentials.without_secrets(str(error))) == str(error):
                raise
        raise RemoteError(message)  # Out here, it has no link to the exception that quotes the header.


def missing_program(server: ServerBase) -> str | None:
    """Return the program that a subprocess server needs, if it cannot be found.

    A server with its own working directory is not checked, since its program may be relative to that.
    """
    if isinstance(server, MCPServerStdio) and not (server._cwd or shutil.which(server._command[0])):
        return server._command[0]
    return None
