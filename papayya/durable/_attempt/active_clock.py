"""Measures how long an item or a step has been running, for its time limit."""

import contextlib
import threading
import time
from collections.abc import Iterator


class ActiveClock:
    """A stopwatch that is paused while any part of the body waits."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._earlier_ms: int | None = None
        self._since = self._paused_since = time.monotonic()
        self._pauses = 0

    def start(self, earlier_ms: int) -> None:
        """Count from now, on top of the time that earlier attempts took."""
        self._earlier_ms, self._since = earlier_ms, time.monotonic()

    @property
    def attempt_seconds(self) -> float:
        """How long this attempt has run."""
        return (self._paused_since if self._pauses else time.monotonic()) - self._since

    @property
    def attempt_ms(self) -> int:
        return round(self.attempt_seconds * 1000)

    @property
    def item_ms(self) -> int:
        """How long the item has run over all its attempts. It is 0 until the clock is started."""
        return 0 if self._earlier_ms is None else self._earlier_ms + self.attempt_ms

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Do not count the time in this block. Pauses may overlap."""
        with self._lock:
            if not self._pauses:
                self._paused_since = time.monotonic()
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if not self._pauses:
                    self._since += time.monotonic() - self._paused_since
