"""Notices connections that were dropped in silence, as by a firewall, a proxy or a failover.

A dropped connection and a slow query look the same to the client. So when a connection in use falls silent,
the watchdog asks the server, over a new connection, whether it is working on that connection's query.

Time is counted in ticks of the event loop, so that a stall of this process is not taken for silence.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from papayya._ledger.backends.postgres_connector import DRIVER_ERRORS, Connection, Connector
from papayya._util.log import logger
from papayya._util.threads import spawn

TICK_SECONDS = 0.25
_ASK_AFTER = 12
"""The ticks of silence after which the server is asked."""
_ANSWER_TICKS = 16
"""How long the server has to let a new connection in, and then to answer it."""
_GRACE_TICKS = 8
"""How long a reply that the server has already sent may take to arrive."""

# The tags of the connections that the server is working for. If it tracks no activity, that may be any.
_WORKING = """
    SELECT tag FROM regexp_split_to_table($1, ' ') tag, pg_stat_activity
    WHERE (starts_with(query, tag) AND state NOT LIKE 'idle%' OR state = 'disabled' AND usename = user)
        AND wait_event_type IS DISTINCT FROM 'Client' AND pid <> pg_backend_pid()
"""
# A pooler's idle session holds no lock, and may be about to serve another client.
_END = """
    SELECT pg_terminate_backend(pid) FROM regexp_split_to_table($1, ' ') tag, pg_stat_activity
    WHERE starts_with(query, tag) AND NOT ($2 AND state = 'idle')
"""


@dataclass
class _Silence:
    progress: object = None
    ticks: int = 0


class Watchdog:
    """Closes the connections in use that are dead, which fails their queries. Use it on their loop."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._watched: dict[Connection, _Silence] = {}
        self._has_warned = False
        self._ticker: asyncio.Task[None] | None = None
        self._inquiry: asyncio.Task[None] | None = None

    def watch(self, db: Connection) -> None:
        db.is_in_use = True
        self._watched[db] = _Silence()
        if self._ticker is None or self._ticker.done():
            self._ticker = spawn(self._tick())

    def release(self, db: Connection) -> None:
        db.is_in_use = False
        self._watched.pop(db, None)

    async def _tick(self) -> None:
        while self._watched:
            await asyncio.sleep(TICK_SECONDS)
            for db, silence in list(self._watched.items()):
                if db.is_closed():
                    self.release(db)
                elif db.progress != silence.progress:
                    self._watched[db] = _Silence(db.progress)
                else:
                    silence.ticks += 1
            is_due = any(silence.ticks >= _ASK_AFTER for silence in self._watched.values())
            if is_due and (self._inquiry is None or self._inquiry.done()):
                self._inquiry = spawn(self._inquire())

    async def _inquire(self) -> None:
        # Connections are often dropped together, so this also asks about those that fell silent later.
        suspects = {db: silence for db, silence in self._watched.items() if silence.ticks >= _ASK_AFTER / 2}
        login = asyncio.ensure_future(self._connector.log_in())
        try:
            if await self._is_in_time(login):
                await self._ask(login.result(), suspects)
            else:
                self._drop_all(suspects)
        except OSError:
            self._drop_all(suspects)
        except DRIVER_ERRORS:
            _wait_longer(suspects)  # The server is there, but will not say. It may have no place to spare.
        finally:
            if login.done() and not login.cancelled() and not login.exception():
                login.result().terminate()

    async def _ask(self, server: Connection, suspects: dict[Connection, _Silence]) -> None:
        asking = asyncio.ensure_future(server.fetch(_WORKING, " ".join(db.tag for db in suspects)))
        if not await self._is_in_time(asking):
            self._warn_of_queue()
            return
        _wait_longer(suspects)
        working = {tag for (tag,) in asking.result()}
        if abandoned := {db: silence for db, silence in suspects.items() if db.tag not in working}:
            for _ in range(_GRACE_TICKS):
                await asyncio.sleep(TICK_SECONDS)
            if dropped := self._drop(abandoned):
                # Otherwise their sessions would keep their locks and their places on the server.
                ending = server.fetch(_END, " ".join(dropped), server.is_pooled)
                with contextlib.suppress(OSError):
                    await self._is_in_time(asyncio.ensure_future(ending))

    def _warn_of_queue(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Queries to the ledger at %s are waiting, as when its pooler is full. Enlarge the pool.",
                self._connector.address.location,
            )

    async def _is_in_time(self, task: asyncio.Future[Any]) -> bool:
        """Wait for the task, and cancel it if it is late. A server that is always slow gets longer."""
        usual = min(self._connector.quickest_login, 60)
        for _ in range(max(_ANSWER_TICKS, round(3 * usual / TICK_SECONDS))):
            if (await asyncio.wait([task], timeout=TICK_SECONDS))[0]:
                task.result()
                return True
        task.cancel()
        return False

    def _drop_all(self, suspects: dict[Connection, _Silence]) -> None:
        """Give up on the silent connections to a server that cannot be reached."""
        if self._drop(suspects):
            self._connector.note_outage()

    def _drop(self, suspects: dict[Connection, _Silence]) -> list[str]:
        """Close those of the connections that have stayed silent, and return their tags."""
        dead = [
            db
            for db, silence in suspects.items()
            if self._watched.get(db) is silence and not db.is_closed() and db.progress == silence.progress
        ]
        for db in dead:
            db.terminate()
        if dead:
            logger.warning(
                "A connection to the ledger at %s stopped answering.", self._connector.address.location
            )
        return [db.tag for db in dead]


def _wait_longer(suspects: dict[Connection, _Silence]) -> None:
    for silence in suspects.values():
        silence.ticks = 0
