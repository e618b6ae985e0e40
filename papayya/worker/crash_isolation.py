"""Decides when each claimed item may start, so that an item that kills its process is found cheaply.

A *suspect* is an item whose host died while running it, and that has recorded no step since. After one
such death, suspects start a few at a time, so that a second death cuts off few calls. After two, each
suspect runs alone, so that a third death is blamed on the right item. Every wait has a time limit.
"""

import asyncio
import functools
from dataclasses import dataclass

from papayya import _runtime
from papayya._ledger.ownership.leases import ALONE_AFTER_CRASHES
from papayya._util.threads import resolve, spawn
from papayya.activities._bridge.temporal_backend import TemporalBackend

GROUP_SIZE = 10
"""How many suspects with one crash are retried together."""
OVERLAP_SECONDS = 60
"""Once an item has run this long, a lone suspect may start beside it. The reverse holds too."""
ALONE_SECONDS = 1800
"""The longest that one lone suspect keeps the next one waiting."""
_CHECK_SECONDS = 0.02


@dataclass(eq=False)
class _Entry:
    item: TemporalBackend
    since: float
    """When the item began to wait, and later when it started."""

    @property
    def crashes(self) -> int:
        """The current count, which the ledger resets when the item records a step."""
        return self.item.row.crashes

    @property
    def is_lone(self) -> bool:
        return self.crashes >= ALONE_AFTER_CRASHES


class CrashIsolator:
    """The items that this process has claimed, waiting or running. It runs on the hosts' loop.

    The groups delay an item by at most `group_seconds`, which is all that an ordinary crash costs.
    """

    def __init__(self, group_seconds: float) -> None:
        self._group_seconds = group_seconds
        self._running: dict[TemporalBackend, _Entry] = {}
        self._suspects: list[_Entry] = []
        """The running items that were still suspects at the last check."""
        self._waiting: dict[_Entry, asyncio.Future[None]] = {}
        self._checker: asyncio.Task[None] | None = None

    def add(self, item: TemporalBackend) -> asyncio.Future[None] | None:
        """Add an item. Returns `None` if it may start now, or else a future that resolves when it may."""
        loop = asyncio.get_running_loop()
        entry = _Entry(item, loop.time())
        if not (entry.crashes or self._waiting or self._suspects):
            self._running[item] = entry
            return None
        permit = self._waiting[entry] = loop.create_future()
        self._start_due_items()
        if (self._waiting or self._suspects) and (self._checker is None or self._checker.done()):
            self._checker = spawn(self._keep_checking())
        return None if permit.done() else permit

    def remove(self, item: TemporalBackend) -> None:
        self._running.pop(item, None)

    async def _keep_checking(self) -> None:
        while self._waiting or self._suspects:
            await asyncio.sleep(_CHECK_SECONDS)
            self._start_due_items()

    def _start_due_items(self) -> None:
        """Start the waiting items that may start: lone suspects, then other suspects, then the rest."""
        now = asyncio.get_running_loop().time()
        self._suspects = [each for each in self._suspects if each.crashes and each.item in self._running]
        ahead: _Entry | None = None  # The first item that is left waiting. The rest queue behind it.
        for entry in sorted(self._waiting, key=lambda each: -each.crashes):
            if entry.item.is_stopped:
                resolve(self._waiting.pop(entry), None)
            elif self._may_start(entry, ahead, now):
                entry.since, self._running[entry.item] = now, entry
                if entry.crashes:
                    self._suspects.append(entry)
                resolve(self._waiting.pop(entry), None)
            elif ahead is None and not (entry.is_lone and self._lone_started(entry, now - ALONE_SECONDS)):
                ahead = entry

    def _may_start(self, entry: _Entry, ahead: _Entry | None, now: float) -> bool:
        if entry.is_lone:
            if ahead is not None or self._lone_started(entry, now - ALONE_SECONDS):
                return False
            ancestors = self._ancestor_runs(entry)
            others = (each for each in self._running.values() if each.item.row.run_id not in ancestors)
            return all(now - each.since > OVERLAP_SECONDS for each in others)
        if (ahead is not None and ahead.is_lone) or self._lone_started(entry, now - OVERLAP_SECONDS):
            entry.since = now  # Its wait for a place in a group has not begun.
            return False
        has_place = not entry.crashes or len(self._suspects) < GROUP_SIZE
        return (ahead is None and has_place) or now - entry.since > self._group_seconds

    def _lone_started(self, entry: _Entry, since: float) -> bool:
        """Whether a lone suspect, other than an ancestor of this item, has started since this time."""
        lone = [each for each in self._suspects if each.is_lone and each.since >= since]
        return any(each.item.row.run_id not in self._ancestor_runs(entry) for each in lone)

    def _ancestor_runs(self, entry: _Entry) -> set[str]:
        """The runs of the item's parent and further ancestors in this process, which must run beside it."""
        ancestors, parent = set[str](), entry.item.row.parent_run_id
        while parent is not None and parent not in ancestors:
            ancestors.add(parent)
            rows = (item.row for item in self._running)
            parent = next((row.parent_run_id for row in rows if row.run_id == parent), None)
        return ancestors


@functools.cache
def isolator_of(pid: int) -> CrashIsolator:
    """A process's isolator. Its hosts share one, because they die together."""
    return CrashIsolator(_runtime.current().timings.crash_group_seconds)
