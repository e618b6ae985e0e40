"""Shares a pooler's few places with other processes.

In session mode, a connection holds one of the pooler's places until it closes, and a connection that has no
place waits for one. So idle connections are closed, but for the last, and more are opened in the background.
Meanwhile, operations take turns on the connections that already work, and so do not wait for a sign-in.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from papayya._ledger.backends.postgres_connector import DRIVER_ERRORS, Connection
from papayya._util.threads import spawn

IDLE_SECONDS = 2
_PLACE_SECONDS = 5
_RETRY_SECONDS = 1


class PoolerPlaces:
    """Opens the connections of one pool. Use it on their loop. It leaves direct connections alone."""

    def __init__(self, connect: Callable[[], Awaitable[Connection]], size: int, wait_seconds: float) -> None:
        self._connect, self._size, self._wait_seconds = connect, size, wait_seconds
        self._open: list[Connection] = []
        self._spare: Connection | None = None
        """A connection that has a place, and that the pool has not asked for yet."""
        self._closings: dict[Connection, asyncio.TimerHandle] = {}
        self._running = 0
        self._queue, self._changed = asyncio.Lock(), asyncio.Event()
        self._growth: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until an open connection is free. If none is open, one operation at a time may connect."""
        async with asyncio.timeout(self._wait_seconds), self._queue:
            while self._running >= max(places := self._count(), 1):
                if 0 < places < self._size and self._growth is None:
                    self._growth = spawn(self._grow())
                self._changed.clear()
                await self._changed.wait()
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._changed.set()

    async def connect(self) -> Connection:
        db, self._spare = self._spare, None
        if db is None or db.is_closed():
            db = await self._connect()
            if db.is_pooled:
                self._add(db)
        self.note_busy(db)
        return db

    def note_busy(self, db: Connection) -> None:
        if closing := self._closings.pop(db, None):
            closing.cancel()

    def note_idle(self, db: Connection) -> None:
        if db in self._open:
            self.note_busy(db)
            self._closings[db] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._give_up, db)

    def close(self) -> None:
        if self._growth is not None:
            self._growth.cancel()
        for db in self._open:
            self.note_busy(db)
        if self._spare is not None:
            self._spare.terminate()

    def _count(self) -> int:
        self._open = [db for db in self._open if not db.is_closed()]
        return len(self._open)

    def _add(self, db: Connection) -> None:
        self._open.append(db)
        self._changed.set()

    def _give_up(self, db: Connection) -> None:
        self.note_busy(db)
        if self._count() > 1:
            db.terminate()

    async def _grow(self) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                db = await self._connect()
                on_failure.callback(db.terminate)
                await db.execute("SELECT 1", timeout=_PLACE_SECONDS)  # A pooler gives a place to a query.
                on_failure.pop_all()
            self._spare = db
            self._add(db)
            self.note_idle(db)
        except (OSError, *DRIVER_ERRORS):  # An operation that has to connect reports the fault.
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._growth = None
            self._changed.set()
