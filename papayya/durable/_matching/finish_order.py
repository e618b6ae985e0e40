"""Returns a resumed body's concurrent results in the order that they first finished.

Recorded steps return at once, so they would otherwise finish in the order that they are called. Code that
uses `asyncio.as_completed`, `asyncio.wait` or a shared list would then take another path than it first did.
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
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps.waiter import Waiter
from papayya.durable.types import TaskEntry

_GRACE_SECONDS = 1.0
_MAX_DELAY_SECONDS = 10.0
_SLOWDOWN = 1.5
_MAX_MISSES = 3
"""After this many waits for calls that never came, the code has evidently changed, and nothing is delayed."""
_LOOP_PASSES = 10
_THREAD_SECONDS = 0.002


@dataclass
class _Place:
    """The place of one recorded result in the queue of its scope."""

    made_at: float
    """When the call was made, in seconds from the start of the attempt that recorded it."""
    is_first: Future[None] = field(default_factory=Future)
    """Resolved when the place reaches the front of the queue."""
    asked_for: bool = False


_Queue = collections.OrderedDict[str, _Place]


class FinishOrder:
    """Makes each recorded result wait until those that first finished before it have been returned.

    The body has a queue of results, and so does each step that calls other steps. A step has one place in
    a queue, under its name. All the steps of one agent run share one place, under the run's group id.
    """

    def __init__(self, recorded: Iterable[TaskEntry]) -> None:
        """`recorded` holds the steps whose results will be reused, in the order that they ended."""
        self._lock = threading.Lock()
        self._queues: dict[str, _Queue] = {}
        self._delayed: collections.Counter[str] = collections.Counter()
        self._began = time.monotonic()
        self._misses = 0
        self._progress = 0
        recorded = list(recorded)
        concurrent = {_name_of(entry) for entry in recorded if call_notes(entry).concurrent}
        for entry in _as_finished([entry for entry in recorded if _name_of(entry) in concurrent]):
            queue, name = self._queues.setdefault(call_notes(entry).scope, _Queue()), _name_of(entry)
            queue.setdefault(name, _Place(call_notes(entry).made_at))
            queue.move_to_end(name)
        for queue in self._queues.values():
            _advance(queue)

    @property
    def seconds(self) -> float:
        """How long ago the attempt began."""
        return time.monotonic() - self._began

    def seconds_until(self, made_at: float) -> float:
        """How much longer the body may take to reach a call, allowing for it to be slower this time."""
        return max(made_at * _SLOWDOWN - self.seconds, 0)

    @property
    def is_delaying(self) -> bool:
        """Whether any result is waiting for its place."""
        return self._delayed.total() > 0

    async def wait(self, scope: str, name: str, waiter: Waiter) -> None:
        """Wait until the results that first finished before this one have been returned.

        An earlier call that the code no longer makes is skipped once it is overdue. A result that has no
        place is new, so it follows all those that are waiting.
        """
        if not (queue := self._queues.get(scope)):
            return
        if (place := queue.get(name)) is None:
            while self._delayed[scope]:
                await waiter.sleep(_THREAD_SECONDS, unless=Future())
            return
        with self._lock:
            place.asked_for = True
            self._delayed[scope] += 1
        try:
            await self._wait_until_first(queue, place, waiter)
            await _let_others_run(waiter)
        finally:
            with self._lock:
                self._delayed[scope] -= 1
            self.drop(scope, name)

    def drop(self, scope: str, name: str) -> None:
        """Remove a result from its queue, so that no other waits for it."""
        with self._lock:
            if (queue := self._queues.get(scope)) and queue.pop(name, None):
                self._progress += 1
                _advance(queue)

    async def _wait_until_first(self, queue: _Queue, place: _Place, waiter: Waiter) -> None:
        while not place.is_first.done() and self._misses < _MAX_MISSES:
            with self._lock:
                progress, first = self._progress, next(iter(queue.values()), place)
            seconds = min(self.seconds_until(first.made_at), _MAX_DELAY_SECONDS) + _GRACE_SECONDS
            await waiter.sleep(seconds, unless=place.is_first)
            with self._lock:
                if place.is_first.done() or progress != self._progress:
                    continue
                self._misses += 1
                self._progress += 1
                while queue and self._is_missing(next(iter(queue.values())), first):
                    queue.popitem(last=False)
                _advance(queue)

    def _is_missing(self, place: _Place, waited_for: _Place) -> bool:
        return not place.asked_for and (place is waited_for or not self.seconds_until(place.made_at))


def _advance(queue: _Queue) -> None:
    if first := next(iter(queue.values()), None):
        resolve(first.is_first, None)


async def _let_others_run(waiter: Waiter) -> None:
    """Give the previous result time to travel up through the tasks or threads that wait for it."""
    if waiter.is_async:
        for _ in range(_LOOP_PASSES):
            await asyncio.sleep(0)
    else:
        time.sleep(_THREAD_SECONDS)  # noqa: ASYNC251


def _name_of(entry: TaskEntry) -> str:
    return call_notes(entry).group or entry.label


def _as_finished(recorded: list[TaskEntry]) -> list[TaskEntry]:
    """Move each sleep from where it began, and was recorded, to its deadline. Drop it if that is to come."""
    ordered = [entry for entry in recorded if call_notes(entry).label != entries.SLEEP]
    moments = list(itertools.accumulate((entry.completed_at for entry in ordered), max))
    for sleep in (entry for entry in recorded if call_notes(entry).label == entries.SLEEP):
        if isinstance(sleep.result, float) and sleep.result <= time.time():
            deadline = max(timestamp(sleep.result), sleep.completed_at)
            position = bisect.bisect(moments, deadline)
            moments.insert(position, deadline)
            ordered.insert(position, sleep)
    return ordered
