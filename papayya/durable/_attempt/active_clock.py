"""Measures how long an item has been running, for `max_duration_seconds`."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator


class ActiveClock:
    """A stopwatch that is paused while any part of the body sleeps."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._earlier_ms: int | None = None
        self._since = self._paused_since = time.monotonic()
        self._wake_times: list[float] = []

    def start(self, earlier_ms: int) -> None:
        """Count from now, on top of the time that earlier attempts took."""
        self._earlier_ms, self._since = earlier_ms, time.monotonic()

    @property
    def attempt_ms(self) -> int:
        """How long this attempt has run."""
        until = self._paused_since if self._wake_times else time.monotonic()
        return round((until - self._since) * 1000)

    @property
    def item_ms(self) -> int:
        """How long the item has run over all its attempts. It is 0 until the clock is started."""
        return 0 if self._earlier_ms is None else self._earlier_ms + self.attempt_ms

    @property
    def next_wake(self) -> float | None:
        """When the first of the current pauses ends, in epoch seconds, or `None` if there is none."""
        return min(self._wake_times, default=None)

    @contextlib.contextmanager
    def paused(self, until: float = math.inf) -> Iterator[None]:
        """Do not count the time in this block. Pauses may overlap."""
        with self._lock:
            if not self._wake_times:
                self._paused_since = time.monotonic()
            self._wake_times.append(until)
        try:
            yield
        finally:
            with self._lock:
                self._wake_times.remove(until)
                if not self._wake_times:
                    self._since += time.monotonic() - self._paused_since
