"""How a step waits for a provider, and how its run is shown to be waiting."""

import math
import time
from collections.abc import Callable
from typing import NoReturn

from papayya._fences import Fence, FenceViolation
from papayya._ledger.limits import parent_limits
from papayya._ledger.rows import endpoint_rows, run_rows
from papayya._ledger.rows.endpoint_rows import Delay
from papayya._util.log import logger
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._steps.step_call import Call, Scope
from papayya.durable._steps.waiter import Waiter
from papayya.durable._waits.parking import wait_until

_SHOWN_AFTER_SECONDS = 2
_RENEW_SECONDS = 3
_LOG_SECONDS = 600
_MAX_REMEMBERED = 1000

_noted: dict[tuple[str, str], tuple[float, float]] = {}
"""By run and reason, when this process last wrote the reason to the ledger, and when it last logged it."""


class ProviderWait:
    """One wait of a running step. It counts towards no time limit."""

    def __init__(self, attempt: ItemAttempt, call: Call, waiter: Waiter) -> None:
        self._attempt, self._waiter = attempt, waiter
        self._wait = OpenWait(reason="", scope=Scope(call), for_provider=True, in_place=True, is_quiet=True)
        self._began = time.time()
        self.wake = self._wait.wake
        """Any thread may call it, to have the wait look again."""

    async def until(
        self, is_over: Callable[[], bool], reason: Callable[[], tuple[str, float | None]]
    ) -> None:
        """Wait in place. `reason` gives what to show and, if the item may park instead, until when."""
        wait = self._wait

        async def look_up() -> bool | None:
            if is_over():
                return True
            wait.reason, parks_until = reason()
            wait.in_place = parks_until is None or not self._attempt.on_worker
            wait.deadline = time.time() + _SHOWN_AFTER_SECONDS if wait.in_place else parks_until
            if parks_until or time.time() - self._began >= _SHOWN_AFTER_SECONDS:
                _note_delay(self._attempt, wait.reason, None if wait.in_place else parks_until)
            return None

        await wait_until(self._attempt, wait, look_up, self._waiter)

    async def sleep(self, seconds: float, reason: str) -> None:
        end = time.time() + seconds

        async def look_up() -> bool | None:
            self._wait.reason, self._wait.deadline = reason, min(end, time.time() + _SHOWN_AFTER_SECONDS)
            if reason and seconds >= _SHOWN_AFTER_SECONDS:
                _note_delay(self._attempt, reason, None)
            return time.time() >= end or None

        await wait_until(self._attempt, self._wait, look_up, self._waiter)


async def pause_run(
    attempt: ItemAttempt, call: Call, fence: Fence, reason: str, waiter: Waiter, *, run_id: str | None = None
) -> NoReturn:
    """Pause a run for a person, and the item with it. By default that is the item's own run."""
    if (ledger := attempt.backend.ledger) is not None:
        await waiter.result(ledger.write_with_retry(run_rows.pause, run_id or attempt.run_id, fence, reason))
    violation = FenceViolation(fence, reason, shared=True)
    is_child = (link := attempt.backend.link) is not None and link.row.parent_id is not None
    attempt.park(parent_limits.held(violation) if is_child else violation, during=call)
    await attempt.calls.halt(Scope(call), waiter)


def _note_delay(attempt: ItemAttempt, reason: str, parks_until: float | None) -> None:
    """Log what the run waits for, and store it for `status`. Each is done only now and then."""
    key, now = (attempt.run_id if attempt.is_row else "", reason), time.time()
    written, logged = _noted.get(key, (-math.inf, -math.inf))
    if now - written < _RENEW_SECONDS:
        return
    if len(_noted) > _MAX_REMEMBERED:
        _noted.clear()
    _noted[key] = now, now if now - logged > _LOG_SECONDS else logged
    if now - logged > _LOG_SECONDS:
        logger.warning(
            "%s is %s.", f"Run {attempt.run_id}" if attempt.is_row else f"Item {attempt.id}", reason
        )
    if attempt.is_row and (ledger := attempt.backend.ledger) is not None:
        seconds = 3 * _RENEW_SECONDS if parks_until is None else parks_until - now
        delay = Delay(reason, stops_admission=parks_until is not None)
        ledger.write(endpoint_rows.note_delay, attempt.run_id, delay, seconds)
