"""The timeouts of the `Agent` runs in an attempt, which stand still while it waits for a provider."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Iterator

from papayya._util.threads import post
from papayya.durable._attempt.active_clock import ActiveClock


class TimeLimits:
    """A later attempt sets these limits up again, so they need not keep the item from parking."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._clock = ActiveClock(lock)
        self._loops: weakref.WeakKeyDictionary[asyncio.Timeout, asyncio.AbstractEventLoop] = (
            weakref.WeakKeyDictionary()
        )
        self._seconds_left: weakref.WeakKeyDictionary[asyncio.Timeout, float] = weakref.WeakKeyDictionary()
        self._waits = 0

    def __contains__(self, limit: object) -> bool:
        return isinstance(limit, asyncio.Timeout) and limit in self._loops

    def now(self) -> float:
        """The seconds that have counted so far in this attempt."""
        return self._clock.attempt_seconds

    def timeout(self, seconds: float | None) -> asyncio.Timeout:
        """Make a limit for code on the running loop."""
        limit = asyncio.timeout(seconds)
        with self._lock:
            self._loops[limit] = asyncio.get_running_loop()
        return limit

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop every limit until the block ends. Any thread may use it, and pauses may overlap."""
        self._count_wait(1)
        try:
            with self._clock.paused():
                yield
        finally:
            self._count_wait(-1)

    def _count_wait(self, change: int) -> None:
        with self._lock:
            self._waits += change
            for limit, loop in self._loops.items():
                post(loop, self._update, limit, loop)

    def _update(self, limit: asyncio.Timeout, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(RuntimeError):  # Its block has not begun, or has ended.
            if self._waits and (when := limit.when()) is not None:
                limit.reschedule(None)
                self._seconds_left[limit] = when - loop.time()
            elif not self._waits and (left := self._seconds_left.pop(limit, None)) is not None:
                limit.reschedule(loop.time() + left)
