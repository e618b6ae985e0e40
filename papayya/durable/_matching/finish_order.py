"""Has a resumed body see its concurrent steps finish in the order that they first did.

Recorded steps return at once, and so would finish in the order that they are called. Code that uses
`asyncio.as_completed`, `asyncio.wait` or a shared list would then take another path than it first did.
"""

import asyncio
import bisect
import collections
import itertools
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from papayya._util.clock import timestamp
from papayya._util.threads import resolve
from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable._steps.waiter import Waiter
from papayya.durable.types import TaskEntry

_GRACE_SECONDS = 1.0
_MAX_HOLD_SECONDS = 10.0
_SLOWDOWN = 1.5
_MAX_MISSES = 3
"""After this many waits for calls that never came, the code has evidently changed, and nothing is held."""
_LOOP_PASSES = 10
_THREAD_SECONDS = 0.002


@dataclass
class _Place:
    """The place of one recorded result among those of its scope."""

    made_at: float
    """When it was called, in seconds into its drive."""
    turn: Future[None] = field(default_factory=Future)
    asked_for: bool = False


class FinishOrder:
    """Orders the results in each scope. A result is a step's, by name, or an agent run's, by group."""

    def __init__(self, recorded: Iterable[TaskEntry] = ()) -> None:
        """`recorded` are the entries that answer their calls, in the order that they ended."""
        self._lock = threading.Lock()
        self._queues: dict[str, collections.OrderedDict[str, _Place]] = {}
        self._holding: collections.Counter[str] = collections.Counter()
        self._began = time.monotonic()
        self._misses = 0
        self._progress = 0
        recorded = list(recorded)
        concurrent = {_name_of(entry) for entry in recorded if noted(entry, "concurrent")}
        for entry in _as_finished([entry for entry in recorded if _name_of(entry) in concurrent]):
            queue = self._queues.setdefault(noted(entry, "scope"), collections.OrderedDict())
            name = _name_of(entry)
            earlier = queue.pop(name, None)
            queue[name] = earlier or _Place(noted(entry, "made_at") or 0)
        for queue in self._queues.values():
            _advance(queue)

    @property
    def seconds(self) -> float:
        """How long the drive has been going."""
        return time.monotonic() - self._began

    def seconds_until(self, made_at: float) -> float:
        """How much longer the body may take to come to a call, if it is somewhat slower this time."""
        return max(made_at * _SLOWDOWN - self.seconds, 0)

    @property
    def is_holding(self) -> bool:
        return self._holding.total() > 0

    async def wait(self, scope: str, name: str, waiter: Waiter) -> None:
        """Hold a result until those that finished before it have been returned.

        A call that the code no longer makes is given up on once it is overdue.
        A result that has no place is new, and so follows all those that are being held.
        """
        if not (queue := self._queues.get(scope)):
            return
        if (place := queue.get(name)) is None:
            while self._holding[scope]:
                await waiter.sleep(_THREAD_SECONDS, unless=Future())
            return
        with self._lock:
            place.asked_for = True
            self._holding[scope] += 1
        try:
            await self._wait_for_turn(queue, place, waiter)
            await _let_others_run(waiter)
        finally:
            with self._lock:
                self._holding[scope] -= 1
            self.drop(scope, name)

    def drop(self, scope: str, name: str) -> None:
        """Have no other result wait for this one."""
        with self._lock:
            if (queue := self._queues.get(scope)) and queue.pop(name, None):
                self._progress += 1
                _advance(queue)

    async def _wait_for_turn(
        self, queue: collections.OrderedDict[str, _Place], place: _Place, waiter: Waiter
    ) -> None:
        while not place.turn.done() and self._misses < _MAX_MISSES:
            with self._lock:
                progress, first = self._progress, next(iter(queue.values()), place)
            seconds = min(self.seconds_until(first.made_at), _MAX_HOLD_SECONDS) + _GRACE_SECONDS
            await waiter.sleep(seconds, unless=place.turn)
            with self._lock:
                if place.turn.done() or progress != self._progress:
                    continue
                self._misses += 1
                self._progress += 1
                while queue and self._is_missing(next(iter(queue.values())), first):
                    queue.popitem(last=False)
                _advance(queue)

    def _is_missing(self, place: _Place, waited_for: _Place) -> bool:
        return not place.asked_for and (place is waited_for or not self.seconds_until(place.made_at))


def _advance(queue: collections.OrderedDict[str, _Place]) -> None:
    if first := next(iter(queue.values()), None):
        resolve(first.turn, None)


async def _let_others_run(waiter: Waiter) -> None:
    """Give the previous result time to travel up through the tasks or threads that wait for it."""
    if waiter.is_async:
        for _ in range(_LOOP_PASSES):
            await asyncio.sleep(0)
    else:
        time.sleep(_THREAD_SECONDS)  # noqa: ASYNC251


def _name_of(entry: TaskEntry) -> str:
    return str(noted(entry, "group") or entry.label)


def _is_sleep(entry: TaskEntry) -> bool:
    return bool(noted(entry, "label") == entries.SLEEP)


def _as_finished(recorded: list[TaskEntry]) -> list[TaskEntry]:
    """A sleep is recorded when it begins, but finishes at its deadline. One that is not over has no place."""
    ordered = [entry for entry in recorded if not _is_sleep(entry)]
    moments = list(itertools.accumulate((entry.completed_at for entry in ordered), max))
    for sleep in filter(_is_sleep, recorded):
        if isinstance(sleep.result, float) and sleep.result <= time.time():
            deadline = max(timestamp(sleep.result), sleep.completed_at)
            position = bisect.bisect(moments, deadline)
            moments.insert(position, deadline)
            ordered.insert(position, sleep)
    return ordered
