"""Opens connections to Postgres, directly or through a pooler such as PgBouncer.

A pooler may give each transaction another of the server's sessions, which other programs also use. So a
pooled connection keeps nothing in its session: its statements have no names, and its settings are sent in the
same message as each `BEGIN`.
"""

import asyncio
import contextlib
import math
import secrets
import socket
import ssl
import time
from typing import Any

import asyncpg

from papayya._ledger.backends.postgres_address import Address

DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

# These also keep a firewall from forgetting an idle connection. macOS calls the first `TCP_KEEPALIVE`.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4}
_OUTAGE_SECONDS = 0.5
_BAD_SETTING = (asyncpg.DataError, asyncpg.SyntaxOrAccessError, asyncpg.CantChangeRuntimeParamError)
_NEXT_HOST = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)


class Connection(asyncpg.Connection):  # type: ignore[misc]
    """A connection that can work through a pooler, and that shows whether its bytes are moving."""

    def __init__(self, protocol: Any, transport: asyncio.Transport, *args: Any, **kwargs: Any) -> None:
        super().__init__(protocol, transport, *args, **kwargs)
        self.tag = f"/*{secrets.token_hex(6)}*/"
        """Starts each statement, so that `pg_stat_activity` shows who sent it, even through a pooler."""
        self.is_pooled = self.is_in_use = False
        self.after_begin = ""
        self._counter = _ReceiptCounter(protocol)
        transport.set_protocol(self._counter)
        # With TLS, unsent bytes wait in the transport underneath.
        self._wire = getattr(getattr(transport, "_ssl_protocol", None), "_transport", None) or transport
        with contextlib.suppress(OSError, AttributeError):  # A Unix socket has no such options.
            wire = transport.get_extra_info("socket")
            wire.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                wire.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    @property
    def progress(self) -> tuple[int, int]:
        """A value that changes whenever bytes arrive, or a long message goes on being sent."""
        return self._counter.receipts, self._wire.get_write_buffer_size()

    async def execute(self, query: str, *args: Any, **kwargs: Any) -> Any:
        settings = self.after_begin if query.startswith("BEGIN") else ""
        return await super().execute(self.tag + query + settings, *args, **kwargs)

    async def executemany(self, command: str, *args: Any, **kwargs: Any) -> Any:
        return await super().executemany(self.tag + command, *args, **kwargs)

    async def prepare(self, query: str, *, name: str | None = None, **kwargs: Any) -> Any:
        # asyncpg sends a statement that has no name again with each use, in the same round trip.
        return await super().prepare(self.tag + query, name="" if self.is_pooled else name, **kwargs)

    async def close(self, *, timeout: float | None = None) -> None:
        if self.is_in_use:
            await super().close(timeout=timeout)  # This cancels the query.
        else:
            self.terminate()  # This says goodbye, without waiting for an answer that may never come.


class _ReceiptCounter(asyncio.Protocol):
    def __init__(self, driver: asyncio.Protocol) -> None:
        self._driver, self.receipts = driver, 0

    def data_received(self, data: bytes) -> None:
        self.receipts += 1
        self._driver.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._driver.connection_lost(exc)

    def pause_writing(self) -> None:
        self._driver.pause_writing()

    def resume_writing(self) -> None:
        self._driver.resume_writing()


class Connector:
    """Connects to one address, and finds out whether a pooler is behind it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_pooled = address.is_pooled
        self.quickest_login = math.inf
        """The fewest seconds that signing in has taken."""
        self._urls = list(address.urls)
        self._outage_until = 0.0
        self._are_settings_checked = False

    @property
    def needs_transactions(self) -> bool:
        """Whether even a single statement needs a transaction, for the address's settings to hold."""
        return self.is_pooled and bool(self.address.settings)

    async def connect(self, idle_limit: str) -> Connection:
        """Connect, with the address's settings. The server ends a transaction that idles for `idle_limit`."""
        if time.monotonic() < self._outage_until:
            raise TimeoutError
        try:
            db = await self._log_in_anywhere()
        except TimeoutError:
            self.note_outage()
            raise
        settings = self.address.settings | {"idle_in_transaction_session_timeout": idle_limit}
        try:
            if db.is_pooled:
                db.after_begin = _set(settings, is_local=True)
                if not self._are_settings_checked:
                    await self._apply(db, db.after_begin)
                return db
            # A pooler makes up the process id that it gives to its client.
            is_direct = f"pg_backend_pid() = {db.get_server_pid():d}"
            if await self._apply(db, f"{_set(settings, is_local=False)} WHERE {is_direct}"):
                return db
        except BaseException:
            db.terminate()
            raise
        db.terminate()  # Its cache of named statements cannot be switched off now.
        self.is_pooled = True
        return await self.connect(idle_limit)

    async def _apply(self, db: Connection, statement: str) -> bool:
        """Run a statement of `_set`'s, and say whether its condition held."""
        try:
            async with asyncio.timeout(self.address.connect_seconds):
                is_applied: bool = await db.execute(statement) == "SELECT 1"
        except TimeoutError:
            self.note_outage()
            raise TimeoutError("it let papayya in but ran no query, as when a pooler is full") from None
        except _BAD_SETTING as error:
            raise OSError(f"it refuses a setting in the address ({error.message})") from None
        self._are_settings_checked |= is_applied
        return is_applied

    def note_outage(self) -> None:
        """Refuse to connect for a moment, so that queued operations do not each wait out a timeout."""
        self._outage_until = time.monotonic() + _OUTAGE_SECONDS

    async def log_in(self) -> Connection:
        """Sign in to the host that last answered, with no settings and no time limit."""
        return await self._log_in(self._urls[0], None)

    async def _log_in_anywhere(self) -> Connection:
        *earlier, last = self._urls
        for url in earlier:
            with contextlib.suppress(*_NEXT_HOST):
                return await self._log_in(url, self.address.connect_seconds)
        return await self._log_in(last, self.address.connect_seconds)

    async def _log_in(self, url: str, seconds: float | None) -> Connection:
        address, is_pooled, began = self.address, self.is_pooled, time.monotonic()
        options: dict[str, Any] = {"password": address.password}
        if address.binds_channel:
            from papayya._ledger.backends.channel_binding import BindingLoop  # It needs another package.

            options = {"password": "", "loop": BindingLoop(address.password or ""), "direct_tls": True}
        if is_pooled:
            options["statement_cache_size"] = 0
        # A pooler refuses all but a few of the parameters that can be sent at the start.
        startup = {"application_name": address.application_name, "options": address.routing}
        try:
            db: Connection = await asyncpg.connect(
                url,
                timeout=seconds,
                command_timeout=address.statement_seconds,
                connection_class=Connection,
                server_settings={name: value for name, value in startup.items() if value},
                **options,
            )
        except ssl.SSLCertVerificationError as error:
            remedy = "give its authority's file as sslrootcert, and use the host name that it has"
            raise OSError(f"its certificate is not trusted ({error.verify_message}); {remedy}") from None
        except ssl.SSLError as error:
            remedy = "sslrootcert is the authority's file, and sslcert and sslkey are the client's"
            raise OSError(f"TLS failed ({error.reason or error}); {remedy}") from None
        except asyncpg.ClientConfigurationError as error:
            raise OSError(str(error)) from None
        except ValueError:  # Its message may quote the password.
            raise OSError("its address, or a PG* variable, is malformed") from None
        except asyncpg.SyntaxOrAccessError as error:
            raise OSError(str(error)) from None
        db.is_pooled = is_pooled
        self.quickest_login = min(self.quickest_login, time.monotonic() - began)
        self._urls.sort(key=lambda each: each != url)
        return db


def _set(settings: dict[str, str], *, is_local: bool) -> str:
    """A statement that applies the settings. It has no parameters, so it can share a message."""
    calls = (f"set_config({_quoted(name)}, {_quoted(value)}, {is_local})" for name, value in settings.items())
    return f"SELECT {', '.join(calls)}"


def _quoted(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
