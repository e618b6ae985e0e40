"""Runs ledger operations on Postgres, through asyncpg on an event loop of its own."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from papayya._ledger.backends.exit_guard import guard_at_exit
from papayya._util.threads import BackgroundLoop

T = TypeVar("T")

POOL_SIZE = 8
_DEADLOCK, _IDLE_TOO_LONG = "40P01", "25P03"
_UNSENT = (asyncpg.InterfaceError, asyncpg.InternalClientError)
_CONNECT_SECONDS = 5
_STATEMENT_SECONDS = 60
# The SQLSTATE prefixes that mean an outage: connection, authorisation, unknown database, deadlock,
# out of resources, shutting down, system or internal error, read-only, and no privilege.
_FAULT_STATES = ("08", "28", "3D", "40", "53", "57", "58", "XX", "25006", "42501")


class Postgres:
    """A `DatabaseBackend` with a pool of connections, and one more connection for renewing leases."""

    def __init__(self, url: str) -> None:
        self.postgres_url: str | None = url
        self.location = "postgresql://" + url.partition("://")[2].rpartition("@")[2].partition("?")[0]
        self._background = BackgroundLoop("papayya-postgres")
        guard_at_exit(self._background.loop)
        shared = self._pool(POOL_SIZE)
        self._engines = {
            "write": shared,
            "read": shared.execution_options(isolation_level="AUTOCOMMIT"),
            "lease": self._pool(1, isolation_level="AUTOCOMMIT"),
        }

    def run(self, operation: Callable[[sa.Connection], T], access: str) -> Future[T]:
        return self._background.submit(self._run(operation, self._engines[access]))

    def fault(self, error: BaseException) -> str | None:
        cause = error
        while isinstance(cause, sa.exc.DBAPIError | sa.exc.EmulatedDBAPIException) and cause.__cause__:
            cause = cause.__cause__
        if (
            isinstance(cause, (OSError, sa.exc.TimeoutError, *_UNSENT))
            or str(getattr(cause, "sqlstate", "")).startswith(_FAULT_STATES)
            or getattr(error, "connection_invalidated", False)
        ):
            return str(cause).partition("\n")[0] or "it did not answer in time"
        return None

    def close(self) -> Future[None]:
        async def dispose() -> None:
            for access in ("write", "lease"):
                await self._engines[access].dispose()

        return self._background.submit(dispose())

    def _pool(self, size: int, **options: Any) -> AsyncEngine:
        return create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self._connect,
            pool_size=size,
            max_overflow=0,
            pool_timeout=_STATEMENT_SECONDS,
            **options,
        )

    async def _connect(self) -> Any:
        try:
            return await asyncpg.connect(
                self.postgres_url,
                timeout=_CONNECT_SECONDS,
                command_timeout=_STATEMENT_SECONDS,
                # A frozen host must not keep its row locks past its lease.
                server_settings={"application_name": "papayya", "idle_in_transaction_session_timeout": "10s"},
            )
        except ValueError:
            # The parser's own message may quote the password.
            raise OSError("the address is malformed (percent-encode any symbols in the password)") from None

    async def _run(
        self, operation: Callable[[sa.Connection], T], engine: AsyncEngine, *, again: bool = True
    ) -> T:
        async with engine.connect() as db:
            is_committing = False
            try:
                result = await db.run_sync(operation)
                is_committing = True
                await db.commit()
                return result
            except Exception as error:
                # A connection that is lost during a commit may have committed, unless its error says not.
                is_lost = getattr(error, "connection_invalidated", False) and not is_committing
                if not (again and (is_lost or _is_uncommitted(error))):
                    raise
        # Nothing was committed, so it is safe to run again.
        return await self._run(operation, engine, again=False)


def _is_uncommitted(error: BaseException | None) -> bool:
    """Whether the server ended the transaction, or the driver refused to send more of it.

    The server ends a transaction that loses a deadlock, or that is left idle while a step holds the GIL.
    """
    while error is not None:
        if getattr(error, "sqlstate", None) in (_DEADLOCK, _IDLE_TOO_LONG) or isinstance(error, _UNSENT):
            return True
        error = error.__cause__
    return False
