"""Runs ledger operations on Postgres, through asyncpg on a loop of its own."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from papayya.threads import BackgroundLoop

T = TypeVar("T")

POOL_SIZE = 8
_DEADLOCK = "40P01"
_CONNECT_SECONDS = 5
_STATEMENT_SECONDS = 60
# Connection, authorisation, unknown database, deadlock, out of resources, shutting down, internal, read-only.
_FAULT_STATES = ("08", "28", "3D", "40", "53", "57", "58", "XX", "25006", "42501")


class Postgres:
    def __init__(self, url: str) -> None:
        self._url = url
        self.location = "postgresql://" + url.partition("://")[2].rpartition("@")[2].partition("?")[0]
        self._background = BackgroundLoop("papayya-postgres")
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self._connect,
            pool_size=POOL_SIZE,
            max_overflow=0,
            pool_timeout=_STATEMENT_SECONDS,
        )
        self._reader = self._engine.execution_options(isolation_level="AUTOCOMMIT")

    def run(self, operation: Callable[[sa.Connection], T], *, writes: bool) -> Future[T]:
        return self._background.submit(self._run(operation, writes))

    def fault(self, error: BaseException) -> str | None:
        cause = error
        while isinstance(cause, sa.exc.DBAPIError | sa.exc.EmulatedDBAPIException) and cause.__cause__:
            cause = cause.__cause__
        if (
            isinstance(cause, OSError | asyncpg.InterfaceError | sa.exc.TimeoutError)
            or str(getattr(cause, "sqlstate", "")).startswith(_FAULT_STATES)
            or getattr(error, "connection_invalidated", False)
        ):
            return str(cause).partition("\n")[0] or "it did not answer in time"
        return None

    def close(self) -> Future[None]:
        return self._background.submit(self._engine.dispose())

    async def _connect(self) -> Any:
        try:
            return await asyncpg.connect(
                self._url,
                timeout=_CONNECT_SECONDS,
                command_timeout=_STATEMENT_SECONDS,
                # A frozen host must not keep its row locks past its lease.
                server_settings={"application_name": "papayya", "idle_in_transaction_session_timeout": "10s"},
            )
        except ValueError:
            # The parser's own message may quote the password.
            raise OSError("the address is malformed (percent-encode any symbols in the password)") from None

    async def _run(self, operation: Callable[[sa.Connection], T], writes: bool, *, again: bool = True) -> T:
        async with (self._engine if writes else self._reader).connect() as db:
            try:
                result = await db.run_sync(operation)
            except sa.exc.DBAPIError as error:
                deadlocked = getattr(error.orig, "sqlstate", None) == _DEADLOCK
                if not (again and (error.connection_invalidated or deadlocked)):
                    raise
            else:
                await db.commit()
                return result
        # It lost a deadlock, or its connection outlived a restart of the server. Nothing was committed.
        return await self._run(operation, writes, again=False)
