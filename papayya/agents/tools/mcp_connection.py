"""This process's connections to MCP servers."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from papayya._redaction import credentials
from papayya._util.processes import clean_ups
from papayya._util.threads import in_thread, io_loop, resolve, spawn
from papayya.agents.tools.function_tool import ToolUnreachable
from papayya.agents.tools.mcp_results import RemoteError
from papayya.durable._records import failures

T = TypeVar("T")
Transport = Callable[[], AbstractAsyncContextManager[Any]]

CONNECT_SECONDS = 60
IDLE_SECONDS = 300
NO_CREDENTIALS = -31401
"""The code of the error that papayya's HTTP client gives a request for which it had no valid credentials."""
_CLOSE_SECONDS = 10
_TRIES = 3

_connections: dict[tuple[int, Hashable], "Connection"] = {}


@dataclass
class _Session:
    """A connection from one opening to its end. One task owns it, as the SDK's client requires."""

    client: Any = None
    tools: list[Any] = field(default_factory=list)
    ready: asyncio.Future[BaseException | None] = field(default_factory=asyncio.Future)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    calls: int = 0
    """How many calls are in flight."""
    is_forgotten: bool = False
    """The server no longer knows the session. It stays open until every call in flight has its answer."""
    last_used: float = field(default_factory=time.monotonic)


class Connection:
    """A connection to one server, for use from any event loop. It opens on first use, and reopens if lost."""

    def __init__(self, key: tuple[int, Hashable], title: str, transport: Transport, expires: bool) -> None:
        self._key, self._title, self._transport, self._expires = key, title, transport, expires
        self._session: _Session | None = None
        self._owners: dict[asyncio.Task[None], _Session] = {}

    @classmethod
    def shared(cls, key: Hashable, title: str, transport: Transport, *, expires: bool) -> "Connection":
        """Return this process's connection for the key. A forked child does not use its parent's.

        A connection that `expires` is closed and forgotten once it has been idle for `IDLE_SECONDS`.
        """
        own_key = os.getpid(), key
        return _connections.setdefault(own_key, cls(own_key, title, transport, expires))

    async def list_tools(self) -> list[Any]:
        """Return the server's tools. It is the same list object for as long as the session lasts."""
        return (await io_loop().call(self._connect())).tools

    async def call(self, name: str, arguments: dict[str, Any], *, may_repeat: bool) -> Any:
        """Call a tool. If the connection is lost during the call, send it again only if it `may_repeat`."""
        return await io_loop().call(self._call(name, arguments, may_repeat))

    async def close(self) -> None:
        await io_loop().call(self._close())

    async def _call(self, name: str, arguments: dict[str, Any], may_repeat: bool) -> Any:
        for _ in range(_TRIES):
            session = await self._connect()
            from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

            if session.over.is_set():  # It ended while this call waited for it, so nothing was sent.
                continue
            session.calls += 1
            try:
                return await _unless(session.over, session.client.call_tool(name, arguments))
            except SessionNotFoundError:  # The server has restarted, and never ran the call.
                session.is_forgotten = True
            except (ConnectionClosedError, ConnectionError):
                session.over.set()
                if not may_repeat:
                    break
            except MCPError as error:
                if error.code == NO_CREDENTIALS:
                    raise ToolUnreachable(error.message) from None
                if error.data in (None, ""):
                    raise
                raise RemoteError(f"{error.message} {json.dumps(error.data, ensure_ascii=False)}") from error
            finally:
                session.calls -= 1
                session.last_used = time.monotonic()
                if session.is_forgotten and not session.calls:
                    session.over.set()
        raise ConnectionError(
            f"MCP server {self._title} went away during the call, which may have taken effect"
        )

    async def _connect(self) -> _Session:
        if (session := self._session) is None or session.over.is_set() or session.is_forgotten:
            session = self._session = _Session()
            owner = spawn(self._run_session(session))
            self._owners[owner] = session
            owner.add_done_callback(self._forget)
        session.last_used = time.monotonic()
        if (error := await asyncio.shield(session.ready)) is None:
            return session
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if getattr(error, "code", None) == NO_CREDENTIALS:
            raise ToolUnreachable(str(error))
        timed_out = type(error) is TimeoutError
        why = f"no answer in {CONNECT_SECONDS} seconds" if timed_out else failures.describe(error)
        raise ToolUnreachable(
            f"Cannot connect to MCP server {self._title} ({credentials.shorten(why)}). "
            "Check its command or address."
        )

    def _forget(self, owner: asyncio.Task[None]) -> None:
        del self._owners[owner]
        if self._expires and not self._owners and _connections.get(self._key) is self:
            del _connections[self._key]

    async def _run_session(self, session: _Session) -> None:
        """Connect, list the tools, and keep the client open until the session is over."""
        failure: BaseException = ConnectionError("it was closed")
        try:
            client_class = await in_thread(_load_sdk, name="papayya-open")
            transport = self._watched(session)
            async with asyncio.timeout(CONNECT_SECONDS) as limit, client_class(transport) as client:
                cursor = None
                while True:
                    page = await client.list_tools(cursor=cursor)
                    session.tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
                limit.reschedule(None)
                session.client, session.last_used = client, time.monotonic()
                resolve(session.ready, None)
                await (_until_idle(session) if self._expires else session.over.wait())
        except Exception as error:
            failure = error
        finally:
            session.over.set()
            resolve(session.ready, failure)

    @asynccontextmanager
    async def _watched(self, session: _Session) -> AsyncIterator[Any]:
        """Wrap the transport so that the session ends if an idle server dies, which the SDK ignores."""
        import anyio

        async with self._transport() as (incoming, outgoing), anyio.create_task_group() as tasks:
            send, receive = anyio.create_memory_object_stream[Any]()

            async def pass_on() -> None:
                with send, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    async for message in incoming:
                        await send.send(message)
                if session.ready.done():
                    session.over.set()

            tasks.start_soon(pass_on)
            with receive:
                yield receive, outgoing
            tasks.cancel_scope.cancel()

    async def _close(self) -> None:
        for owner, session in self._owners.items():
            session.over.set()
            if not session.ready.done():
                owner.cancel()
        if self._owners:
            await asyncio.wait(self._owners, timeout=_CLOSE_SECONDS)


async def _until_idle(session: _Session) -> None:
    """Wait until the session is over, and end it if it is not used for `IDLE_SECONDS`."""
    while not session.over.is_set():
        left = IDLE_SECONDS if session.calls else session.last_used + IDLE_SECONDS - time.monotonic()
        if left <= 0:
            session.over.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(session.over.wait(), left)


def _load_sdk() -> Any:
    """Import the SDK. Call it in a thread, because it would block the event loop for most of a second."""
    from mcp import Client

    return Client


async def _unless(over: asyncio.Event, work: Awaitable[T]) -> T:
    """Return the work's result, or raise `ConnectionError` if the session is over first."""
    doing, ending = asyncio.ensure_future(work), asyncio.ensure_future(over.wait())
    try:
        either: list[asyncio.Future[Any]] = [doing, ending]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not doing.done():  # An answer may have come just before the end.
            await asyncio.wait([doing], timeout=0.1)
        if not doing.done():
            raise ConnectionError
        return doing.result()
    finally:
        doing.cancel()
        ending.cancel()


def _close_all() -> None:
    own = [each for (pid, _), each in list(_connections.items()) if pid == os.getpid() and each._owners]

    async def close() -> None:
        await asyncio.gather(*(each._close() for each in own))

    if own:
        with suppress(TimeoutError, KeyboardInterrupt):
            io_loop().submit(close()).result(_CLOSE_SECONDS)


clean_ups.append(_close_all)
