"""Shares this process's successes and failures at one endpoint, and holds its calls while that is down."""

import asyncio
import collections
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from papayya import _runtime
from papayya._util.threads import post, spawn
from papayya.durable._pacing.health import Finding, Health, Success, Trouble
from papayya.durable._pacing.shared_state import SharedState

T = TypeVar("T")

REPORT_SECONDS = 1


@dataclass(eq=False)
class HeldCall:
    """A call that waits for the end of an outage."""

    since: float
    on_release: Callable[[], None]
    is_released: bool = False
    is_probe: bool = False
    """It was let go alone, to find out whether the endpoint is back."""
    was_given_up: bool = False


class OutageWatch:
    """Its coroutines run on `loop`. Any thread may call the other methods."""

    def __init__(self, shared: SharedState[Health], loop: asyncio.AbstractEventLoop) -> None:
        self._shared, self._loop, self.now = shared, loop, shared.now
        self._lock = threading.Lock()
        self._successes: list[Success] = []
        self._held: collections.deque[HeldCall] = collections.deque()
        self._is_watching = self._has_just_failed = False

    @property
    def health(self) -> Health:
        return self._shared.latest

    def note_success(self, sent_at: float, *, is_recovery: bool) -> None:
        with self._lock:
            self._successes.append(Success(sent_at, self.now(), is_recovery))
            self._has_just_failed = False
            self._watch()
        if is_recovery and self.health.down_since is not None:
            post(self._loop, lambda: spawn(self._look()))

    def note_drop(self) -> bool:
        """Note a dropped connection. Returns whether the request before it had failed too."""
        with self._lock:
            had_failed, self._has_just_failed = self._has_just_failed, True
            return had_failed or (bool(self.health.failing) and not self._successes)

    async def note_failure(self, trouble: Trouble, problem: str) -> tuple[Trouble, Finding]:
        def note(health: Health) -> tuple[Trouble, Finding]:
            if trouble.has_waited and health.given_up_at > (trouble.failed_at or 0):
                return trouble, Finding.GIVEN_UP
            noted = health.note_failure(trouble, problem)
            return noted, health.finding(noted)

        return await self._change(note)

    async def look_again(self, trouble: Trouble) -> Finding:
        return await self._change(lambda health: health.finding(trouble))

    async def forget(self, trouble: Trouble) -> None:
        await self._change(functools.partial(Health.forget, trouble=trouble))

    def hold(self, call: HeldCall) -> None:
        """Release the call once the endpoint is back, or it is the call's turn to probe."""
        with self._lock:
            self._held.append(call)
            self._watch()

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            post(self._loop, lambda: spawn(self._keep_looking()))

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await self._look()
            with self._lock:
                if not (self._held or self._successes):
                    self._is_watching = False
                    return

    async def _look(self) -> None:
        with self._lock:
            waiting = [each for each in self._held if not each.is_released]
        patience = _runtime.current().timings.outage_seconds
        may_probe = await self._change(lambda health: bool(waiting) and health.take_probe(patience))
        health = self.health
        for call in waiting:
            call.was_given_up = health.given_up_at >= call.since
            if not call.is_released and (may_probe or call.was_given_up or health.down_since is None):
                call.is_probe, call.is_released, may_probe = may_probe, True, False
                call.on_release()
        with self._lock:
            self._held = collections.deque(each for each in self._held if not each.is_released)

    async def _change(self, then: Callable[[Health], T]) -> T:
        with self._lock:
            successes, self._successes = self._successes, []

        def apply(health: Health, now: float) -> T:
            health.advance(now, successes)
            return then(health)

        return await self._shared.change(apply)
