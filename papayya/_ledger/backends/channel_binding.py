"""Signs in with SCRAM-SHA-256-PLUS, which `channel_binding=require` asks for and asyncpg lacks.

The exchange proves that the server knows the password and holds the other end of this TLS connection.
"""

import asyncio
import struct
from collections.abc import Callable
from ssl import SSLContext
from typing import Any

from papayya.errors import SetupError

try:
    import scramp  # type: ignore[import-untyped]
except ModuleNotFoundError:
    raise SetupError("channel_binding=require needs a package. Run `pip install scramp`.") from None

_MECHANISM = "SCRAM-SHA-256-PLUS"
_ASK_FOR_TLS = struct.pack("!ii", 8, 80877103)
_OFFER, _CHALLENGE, _PROOF = 10, 11, 12
_LONGEST_MESSAGE = 65536
_NOT_OFFERED = (
    "channel_binding=require, but the server does not offer it. That takes TLS and a SCRAM password, and "
    "a pooler may not support it. Use sslmode=verify-full instead"
)


class BindingLoop:
    """An event loop for `asyncpg.connect(direct_tls=True)`, whose TLS connections come already signed in.

    asyncpg has no hook for authentication, but it asks the loop that it is given for each connection.
    """

    def __init__(self, password: str) -> None:
        self._loop, self._password = asyncio.get_running_loop(), password

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    async def create_connection(
        self, make_driver: Callable[[], asyncio.Protocol], host: str, port: int, ssl: SSLContext | None = None
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        if ssl is None:  # This one only carries a request to cancel a query.
            return await self._loop.create_connection(make_driver, host, port)
        transport, inbox = await self._loop.create_connection(_Inbox, host, port)
        try:
            transport.write(_ASK_FOR_TLS)
            if await inbox.take(1) != b"S" or inbox.unread:
                raise ConnectionError(_NOT_OFFERED)
            secure = await self._loop.start_tls(transport, inbox, ssl, server_hostname=host)
            assert secure is not None
            driver = make_driver()
            driver.connection_made(secure)  # The driver sends the user's and the database's names.
            try:
                await self._sign_in(secure, inbox)
            except _Refused as refusal:
                inbox.unread[:] = refusal.args[0]  # The driver raises it as it would any other.
        except BaseException:
            transport.abort()
            raise
        secure.set_protocol(driver)
        driver.data_received(bytes(inbox.unread))
        if inbox.is_closed:
            driver.connection_lost(None)
        return secure, driver

    async def _sign_in(self, transport: asyncio.Transport, inbox: "_Inbox") -> None:
        def send(body: bytes) -> None:
            transport.write(struct.pack("!ci", b"p", 4 + len(body)) + body)

        if _MECHANISM not in (await inbox.request(_OFFER)).split("\0"):
            raise ConnectionError(_NOT_OFFERED)
        try:
            binding = "tls-server-end-point", transport.get_extra_info("ssl_object")
            # Postgres already has the user's name, and ignores this one.
            client = scramp.ScramClient([_MECHANISM], "papayya", self._password, binding)
            first = client.get_client_first().encode()
            send(_MECHANISM.encode() + struct.pack("!xi", len(first)) + first)
            client.set_server_first(await inbox.request(_CHALLENGE))
            send(client.get_client_final().encode())
            client.set_server_final(await inbox.request(_PROOF))
        except scramp.ScramException:  # Its message may quote the password.
            raise ConnectionError(
                "channel_binding=require, but the exchange with the server failed"
            ) from None


class _Refused(Exception):
    """The server sent an error, whose bytes are the argument."""


class _Inbox(asyncio.Protocol):
    """Holds what the server sends until the driver takes the connection over."""

    def __init__(self) -> None:
        self.unread, self.is_closed = bytearray(), False
        self._changed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.unread += data
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        self._changed.set()

    async def take(self, size: int) -> bytes:
        while len(self.unread) < size:
            if self.is_closed:
                raise ConnectionError("the server closed the connection")
            self._changed.clear()
            await self._changed.wait()
        taken = bytes(self.unread[:size])
        del self.unread[:size]
        return taken

    async def request(self, step: int) -> str:
        """The text of the server's next message, which must be this step of the exchange."""
        kind, size = struct.unpack("!ci", header := await self.take(5))
        body = await self.take(size - 4) if 4 <= size <= _LONGEST_MESSAGE else b""
        if kind == b"E" and body:
            raise _Refused(header + body)
        if kind != b"R" or body[:4] != struct.pack("!i", step):
            raise ConnectionError(_NOT_OFFERED)
        return body[4:].decode(errors="replace")
