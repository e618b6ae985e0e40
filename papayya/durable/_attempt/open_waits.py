"""Tracks what the body of an attempt is waiting for, and what else it has under way."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from papayya._fences import Fence
from papayya._util.threads import resolve
from papayya.durable._attempt.time_limits import TimeLimits
from papayya.durable._steps.step_call import Call, Scope


@dataclass(eq=False, kw_only=True)
class OpenWait:
    """One place where the body waits for a timer, an event, an approval, its children or a provider."""

    reason: str
    """What people are shown."""
    scope: Scope
    """Where the waiting code is."""
    call: Call | None = None
    """The call that the wait belongs to: the step that records an event, or one that needs approval."""
    id: str | None = None
    """The wait's id in the ledger. A sleep has none, because nothing can answer it."""
    fence: Fence = Fence.WAIT
    """`APPROVAL` or `QUESTION` if a person has to act."""
    deadline: float | None = None
    """When the wait ends by itself, in epoch seconds."""
    in_place: bool = False
    """Whether the item must not park here."""
    for_provider: bool = False
    """It waits for a rate limit, an outage or a batch. That counts towards no time limit."""
    is_quiet: bool = False
    """Only heartbeats carry the reason, so that a short wait adds nothing to the workflow's history."""
    is_alone: bool = False
    """Whether the steps around it are known to have nothing else under way."""

    # These are set while the code waits.
    task: asyncio.Task[Any] | None = None
    in_branch: bool = False
    has_news: bool = False
    """Whether the wait must be looked up again."""
    is_looking: bool = True
    """Whether it is being looked up, and so may be over."""
    is_dormant: bool = False
    """Whether it only blocks until the body cancels it, as an earlier attempt did. See `stay_dormant`."""
    is_shown: bool = False
    woken: Future[None] = field(default_factory=Future)

    @property
    def enclosing(self) -> list[Call]:
        """The running steps that must start again from their tops if the item parks here."""
        return self.scope.call.lineage if self.scope.call else []

    def wake(self, *, has_news: bool = True) -> None:
        """Have the wait look at its attempt again and, with `has_news`, look its answer up."""
        self.has_news |= has_news
        resolve(self.woken, None)


class OpenWaits:
    """The waits of one attempt. `_waits/parking.py` decides from this whether the item can park."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._waits: list[OpenWait] = []
        self.activity = 0
        """It rises whenever a step is called, or a wait begins or ends."""
        self.hosted_maps = 0
        """How many calls of `map` are running children in this process."""
        self.tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        """The tasks that the body has started between steps. Only a worker can see them."""
        self.loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        """The event loops that the body has called steps on."""
        self.time_limits = TimeLimits(lock)

    def snapshot(self) -> list[OpenWait]:
        with self._lock:
            return list(self._waits)

    @contextlib.contextmanager
    def open(self, wait: OpenWait) -> Iterator[None]:
        with self._lock:
            self._waits.append(wait)
            self.activity += 1
        try:
            yield
        finally:
            with self._lock:
                self._waits.remove(wait)
                self.activity += 1

    @contextlib.contextmanager
    def hosting_children(self, change: int = 1) -> Iterator[None]:
        """Count a call of `map` that runs children here. With -1, leave one out while it only waits."""
        with self._lock:
            self.hosted_maps += change
        try:
            yield
        finally:
            with self._lock:
                self.hosted_maps -= change

    def wake(self, *, has_news: bool = False) -> None:
        """Have each wait look at the attempt again and, with `has_news`, at the ledger too."""
        for wait in self.snapshot():
            wait.wake(has_news=has_news)
