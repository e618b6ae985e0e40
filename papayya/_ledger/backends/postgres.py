"""Runs ledger operations on Postgres, through asyncpg on an event loop of its own."""

import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import quote

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from papayya._ledger.backends import postgres_address
from papayya._ledger.backends.exit_guard import guard_at_exit
from papayya._ledger.backends.pooler_places import PoolerPlaces
from papayya._ledger.backends.postgres_connector import Connection, Connector
from papayya._ledger.backends.postgres_watchdog import Watchdog
from papayya._redaction import credentials
from papayya._util.threads import shared_loop

T = TypeVar("T")

POOL_SIZE = 8
_DEADLOCK, _IDLE_TOO_LONG = "40P01", "25P03"
_UNSENT = (asyncpg.InterfaceError, asyncpg.InternalClientError)
_NO_SCHEMA = "3F000"
_POOL_SECONDS = 60
_IDLE_LIMIT = "10s"
"""A frozen host must not keep its row locks past its lease."""
_RENEWAL_IDLE_LIMIT = "1s"
"""If a renewal needs a transaction, a host that freezes in it must free its row for its standby."""
_LONG_SECONDS = 5
"""A transaction that has lasted longer may have been ended for idling."""
_UNCERTAIN = "the connection was lost during a commit, so the change may or may not have been saved"
# The SQLSTATE prefixes that mean an outage: connection, authorisation, unknown database, deadlock,
# out of resources, shutting down, system or internal error, read-only, and no privilege.
_FAULT_STATES = ("08", "28", "3D", "40", "53", "57", "58", "XX", "25006", "42501")


class Postgres:
    """A `DatabaseBackend` with a pool of connections, and one more connection for renewing leases."""

    def __init__(self, url: str) -> None:
        self.postgres_url: str | None = url
        address = postgres_address.parse(url)
        credentials.hide(address.password, quote(address.password or "", safe=""), lasting=True)
        self.location = address.location
        self._connector = Connector(address)
        self._watchdog = Watchdog(self._connector)
        # A loop runs for ever, so an open that fails and is tried again must get the same one.
        self._background = shared_loop(f"papayya-postgres {self.location}")
        guard_at_exit(self._background.loop)
        size = address.connection_limit or POOL_SIZE
        self._places = PoolerPlaces(lambda: self._connector.connect(_IDLE_LIMIT), size, _POOL_SECONDS)
        shared = self._pool(size, self._places.connect)
        lease = self._pool(1, self._connect_for_lease)
        self._engines = {"write": shared, "statements": shared, "read": shared, "lease": lease}

    def run(self, operation: Callable[[sa.Connection], T], access: str) -> Future[T]:
        takes_turns = self._connector.is_pooled and access != "lease"
        return self._background.submit((self._run_in_turn if takes_turns else self._run)(operation, access))

    def fault(self, error: BaseException) -> str | None:
        cause = error
        while isinstance(cause, sa.exc.DBAPIError | sa.exc.EmulatedDBAPIException) and cause.__cause__:
            cause = cause.__cause__
        if getattr(cause, "sqlstate", None) == _NO_SCHEMA:
            return "no schema on its search path exists and may be used by this role; run CREATE SCHEMA"
        if (
            isinstance(cause, (OSError, sa.exc.TimeoutError, *_UNSENT))
            or str(getattr(cause, "sqlstate", "")).startswith(_FAULT_STATES)
            or getattr(error, "connection_invalidated", False)
        ):
            return str(cause).partition("\n")[0] or "it did not answer in time"
        return None

    def close(self) -> Future[None]:
        async def dispose() -> None:
            self._places.close()
            for access in ("write", "lease"):
                await self._engines[access].dispose()

        return self._background.submit(dispose())

    async def _connect_for_lease(self) -> Connection:
        idle_limit = _RENEWAL_IDLE_LIMIT if self._connector.needs_transactions else _IDLE_LIMIT
        return await self._connector.connect(idle_limit)

    def _pool(self, size: int, open_connection: Callable[[], Awaitable[Connection]]) -> AsyncEngine:
        async def connect() -> Connection:
            db = await open_connection()
            self._watchdog.watch(db)  # SQLAlchemy sends some queries of its own before the first checkout.
            return db

        def on_checkout(db: Any, *_: object) -> None:
            if db.driver_connection.is_closed():
                raise sa.exc.DisconnectionError  # The pool opens another in its place.
            self._places.note_busy(db.driver_connection)
            self._watchdog.watch(db.driver_connection)

        def on_checkin(db: Any, *_: object) -> None:
            if db is not None:
                self._watchdog.release(db.driver_connection)
                self._places.note_idle(db.driver_connection)

        engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=connect,
            pool_size=size,
            max_overflow=0,
            pool_timeout=_POOL_SECONDS,
            pool_use_lifo=True,  # The connections that are not needed then stay idle, and can be closed.
            isolation_level="READ COMMITTED",  # The ledger's locking needs it, whatever the server's default.
        )
        sa.event.listen(engine.sync_engine, "checkout", on_checkout)
        sa.event.listen(engine.sync_engine, "checkin", on_checkin)
        return engine

    async def _run_in_turn(self, operation: Callable[[sa.Connection], T], access: str) -> T:
        async with self._places.turn():
            return await self._run(operation, access)

    async def _run(self, operation: Callable[[sa.Connection], T], access: str, *, again: bool = True) -> T:
        async with self._engines[access].connect() as db:
            is_committing, began = False, time.monotonic()
            try:
                if access != "write" and not self._connector.needs_transactions:
                    await db.execution_options(isolation_level="AUTOCOMMIT")
                result = await db.run_sync(operation)
                if (
                    access == "write"
                    and self._connector.is_pooled
                    and time.monotonic() - began > _LONG_SECONDS
                ):
                    # A pooler hides why the server hung up, so the failure of a commit would prove nothing.
                    await db.exec_driver_sql("SELECT 1")
                is_committing = access == "write"
                await db.commit()
                return result
            except Exception as error:
                # A connection that is lost during a commit may have committed, unless its error says not.
                is_lost = getattr(error, "connection_invalidated", False)
                is_uncommitted = _is_uncommitted(error) or (is_lost and not is_committing)
                if is_committing and not is_uncommitted and (is_lost or isinstance(error, TimeoutError)):
                    raise ConnectionError(_UNCERTAIN) from error
                if not (again and is_uncommitted):
                    raise
        # Nothing was committed, so it is safe to run again.
        return await self._run(operation, access, again=False)


def _is_uncommitted(error: BaseException | None) -> bool:
    """Whether the server ended the transaction, or the driver refused to send more of it.

    The server ends a transaction that loses a deadlock, or that is left idle while a step holds the GIL.
    """
    while error is not None:
        if getattr(error, "sqlstate", None) in (_DEADLOCK, _IDLE_TOO_LONG) or isinstance(error, _UNSENT):
            return True
        error = error.__cause__
    return False
