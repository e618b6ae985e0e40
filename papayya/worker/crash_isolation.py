"""Decides when each claimed item may start, so that an item that kills its process is found cheaply.

A suspect is an item whose host died while running it, and that has recorded no step since. After one
such death, suspects start a few at a time, so that a second death cuts off few calls. After two, each
suspect runs alone, so that a third death is blamed on the right item. Every wait has a time limit.
"""

import asyncio
import functools
import logging
import math
import os
import time
from dataclasses import dataclass

from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import leases
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.threads import resolve, result_of, spawn
from papayya.activities._bridge.temporal_backend import TemporalBackend

logger = logging.getLogger("papayya")

GROUP_SIZE = 10
"""How many items that were cut off once are retried together."""
GROUP_SECONDS = 10
"""The longest that the groups delay an item, which is all that an ordinary crash costs."""
COMPANY_SECONDS = 60
"""An item that has run this long no longer keeps a lone suspect waiting, or others waiting for it."""
ALONE_SECONDS = 1800
"""The longest that one lone suspect keeps the next waiting."""
_LOOK_SECONDS = 0.02


@dataclass(eq=False)
class Entry:
    """One claimed item, waiting or running."""

    link: TemporalBackend
    row: ItemRow
    since: float
    """When it began to wait, and later when it started."""

    @property
    def crashes(self) -> int:
        return self.link.reports.row.crashes

    @property
    def is_lone(self) -> bool:
        return self.crashes >= leases.ALONE_AFTER_CRASHES


class Lineup:
    """The items that this process has claimed. It runs on the hosts' loop."""

    def __init__(self) -> None:
        self._running: dict[TemporalBackend, Entry] = {}
        self._suspects: list[Entry] = []
        """Those among the running that had not been cleared when last looked at."""
        self._waiting: dict[Entry, asyncio.Future[None]] = {}
        self._looking: asyncio.Task[None] | None = None

    def join(self, link: TemporalBackend, row: ItemRow) -> asyncio.Future[None] | None:
        """Add an item. Gives `None` if it may start now, and otherwise a future for its turn."""
        entry = Entry(link, row, time.monotonic())
        if not (row.crashes or self._waiting or self._suspects):
            self._running[link] = entry
            return None
        turn = self._waiting[entry] = asyncio.get_running_loop().create_future()
        self.look()
        if (self._waiting or self._suspects) and (self._looking is None or self._looking.done()):
            self._looking = spawn(self._keep_looking())
        return None if turn.done() else turn

    def leave(self, link: TemporalBackend) -> None:
        self._running.pop(link, None)

    async def _keep_looking(self) -> None:
        while self._waiting or self._suspects:
            await asyncio.sleep(_LOOK_SECONDS)
            self.look()

    def look(self) -> None:
        """Start the waiting items whose turn has come: lone suspects, then other suspects, then the rest."""
        now = time.monotonic()
        self._suspects = [each for each in self._suspects if each.crashes and each.link in self._running]
        ahead: Entry | None = None  # The first that is left waiting, which the rest queue behind.
        for entry in sorted(self._waiting, key=lambda each: -each.crashes):
            if entry.link.attempt.ending is not None:
                resolve(self._waiting.pop(entry), None)
            elif self._may_start(entry, ahead, now):
                entry.since, self._running[entry.link] = now, entry
                if entry.crashes:
                    self._suspects.append(entry)
                resolve(self._waiting.pop(entry), None)
            elif ahead is None and not (entry.is_lone and self._lone_beside(entry, now, ALONE_SECONDS)):
                ahead = entry

    def _may_start(self, entry: Entry, ahead: Entry | None, now: float) -> bool:
        if entry.is_lone:
            if ahead is not None or self._lone_beside(entry, now, ALONE_SECONDS):
                return False
            above = self._runs_above(entry)
            others = (each for each in self._running.values() if each.row.run_id not in above)
            return all(now - each.since > COMPANY_SECONDS for each in others)
        if (ahead is not None and ahead.is_lone) or self._lone_beside(entry, now, COMPANY_SECONDS):
            entry.since = now  # Its wait for a group has not begun.
            return False
        has_room = not entry.crashes or len(self._suspects) < GROUP_SIZE
        return (ahead is None and has_room) or now - entry.since > GROUP_SECONDS

    def _lone_beside(self, entry: Entry, now: float, seconds: float) -> bool:
        """Whether a lone suspect started within these seconds, and is not an ancestor of this item."""
        lone = [each for each in self._suspects if each.is_lone and now - each.since <= seconds]
        return any(each.row.run_id not in self._runs_above(entry) for each in lone)

    def _runs_above(self, entry: Entry) -> set[str]:
        """The runs of the item's parent, and of its further ancestors in this process."""
        above, parent = set[str](), entry.row.parent_run_id
        while parent is not None and parent not in above:
            above.add(parent)
            rows = (each.row for each in self._running.values())
            parent = next((row.parent_run_id for row in rows if row.run_id == parent), None)
        return above


@functools.cache
def _lineup_of(pid: int) -> Lineup:
    return Lineup()


def lineup() -> Lineup:
    """This process's lineup. Its hosts share it, since they die together."""
    return _lineup_of(os.getpid())


async def wait_for_turn(ledger: Ledger, link: TemporalBackend, row: ItemRow) -> None:
    """Wait until the body of an item that was just claimed may start, or its drive has been stopped.

    The ledger knows which items are only waiting, and does not count a death of the host against them.
    """
    turn = lineup().join(link, row)
    if turn is not None:
        if row.crashes >= leases.ALONE_AFTER_CRASHES:
            logger.warning("Item %s is %s.", row.item_id or row.id, row.reason)
        link.reports.note(row.reason or leases.WAITING_FOR_CRASH_RETRIES)
        with link.attempt.asleep(math.inf):  # The wait does not count towards `max_duration_seconds`.
            if not row.crashes:  # A suspect's claim has already marked it.
                link.reports.update(await result_of(ledger.write_with_retry(leases.defer_start, link.lease)))
            await turn
        link.reports.note(None)
    if (turn is not None or row.crashes) and link.attempt.ending is None:
        link.reports.update(await result_of(ledger.write_with_retry(leases.start_deferred, link.lease)))
