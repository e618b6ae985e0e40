"""The one way in which a body waits: in place at first, and then by parking its item if it can.

A parked item holds no thread and no slot. When a wait ends, the body runs again from its top, and comes
back to the same wait, which is then over. A step that encloses the wait starts again too, so a step that
may not be repeated waits in place.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from papayya._fences import Fence, FenceViolation
from papayya._ledger.commands import waits as ledger_waits
from papayya._statuses import ItemStatus
from papayya._util.threads import running_loop, set_within
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._steps.step_call import Scope, is_own_timer
from papayya.durable._steps.waiter import Waiter
from papayya.durable._waits import idleness
from papayya.errors import Suspended

T = TypeVar("T")

PARK_AFTER_SECONDS = 5
"""A wait that ends by itself within this time is not worth parking for."""
_SETTLE_SECONDS = 0.25
"""How long a body with branches must stay idle before it parks."""
_QUIET_SECONDS = 1
"""How long a body that waits for a provider must have called no step before it parks, idle or not."""
_MAX_PAUSE_SECONDS = 2
_CLOCK_SKEW_SECONDS = 0.2
_URGENCY = (Fence.APPROVAL, Fence.QUESTION, Fence.WAIT)


async def wait_until(
    attempt: ItemAttempt, wait: OpenWait, look_up: Callable[[], Awaitable[T | None]], waiter: Waiter
) -> T:
    """Return the first answer of `look_up` that is not `None`, or unwind the body if the item parks.

    `look_up` is called at once, whenever the item's row has changed, and at the wait's deadline. It may
    change the wait's reason and deadline.
    """
    _note_place(attempt, wait, waiter)
    try:
        with attempt.waits.open(wait), contextlib.ExitStack() as pauses:
            if (answer := await look_up()) is not None:
                return answer
            stops_steps = wait.id is not None or wait.for_provider
            clocks = [attempt.clock, *(call.clock for call in wait.enclosing if call.clock and stops_steps)]
            pauses.enter_context(set_within(is_own_timer, True))
            for clock in clocks:
                pauses.enter_context(clock.paused())
            if wait.for_provider:
                pauses.enter_context(attempt.waits.time_limits.paused())
            if not wait.is_quiet:
                wait.is_shown = True
                _show(attempt)
            while answer is None:
                wait.is_looking = False
                await _until_news(attempt, wait, waiter)
                wait.has_news, wait.is_looking = False, True
                answer = await look_up()
            return answer
    except asyncio.CancelledError:
        if attempt.ending is None and wait.id is not None and (link := attempt.backend.link):
            link.write(ledger_waits.withdraw, wait.id)  # The body goes on without the answer.
        raise
    finally:
        if attempt.ending is None and wait.is_shown:
            _show(attempt)


async def stay_dormant(attempt: ItemAttempt, wait: OpenWait, waiter: Waiter) -> None:
    """Block in a wait that an earlier attempt cancelled, so that the body takes the same path again.

    It returns only if the body has come to rest without cancelling the wait, and so needs its answer now.
    """
    _note_place(attempt, wait, waiter)
    idle_at, wait.is_dormant = None, True
    try:
        with attempt.waits.open(wait), set_within(is_own_timer, True):
            while True:
                wait.woken = Future()
                await _unwind_if_stopped(attempt, wait, waiter)
                waits, activity = attempt.waits.snapshot(), attempt.waits.activity
                is_settled = all(each.is_dormant or not (each.is_looking or each.has_news) for each in waits)
                is_idle = is_settled and idleness.is_idle(attempt, waits)
                if is_idle and idle_at == activity:
                    return
                idle_at = activity if is_idle else None
                await waiter.sleep(_SETTLE_SECONDS, unless=wait.woken)
    finally:
        wait.is_dormant = False


def _note_place(attempt: ItemAttempt, wait: OpenWait, waiter: Waiter) -> None:
    wait.task = asyncio.current_task() if waiter.is_async else None
    wait.in_branch = wait.scope is attempt.root and attempt.in_branch(wait.scope)
    if loop := running_loop():
        attempt.waits.loops.add(loop)


async def _unwind_if_stopped(attempt: ItemAttempt, wait: OpenWait, waiter: Waiter) -> None:
    if _must_unwind(attempt, wait):
        await attempt.calls.halt(Scope(wait.call) if wait.call and wait.call.running else wait.scope, waiter)


async def _until_news(attempt: ItemAttempt, wait: OpenWait, waiter: Waiter) -> None:
    """Return once the wait may be over. Meanwhile park the item if it can be, and unwind if it stops."""
    # The ledger's clock decides when a wait expires, and may be behind this one.
    due = max(wait.deadline or math.inf, time.time() + (_CLOCK_SKEW_SECONDS if wait.id else 0))
    pause, idle_at = _SETTLE_SECONDS, None
    quiet_at, quiet_since = attempt.waits.activity, time.monotonic()
    while True:
        wait.woken = Future()
        await _unwind_if_stopped(attempt, wait, waiter)
        if wait.has_news or (left := due - time.time()) <= 0:
            return
        if may_park := attempt.ending is None and _may_park(attempt, wait):
            waits, activity = attempt.waits.snapshot(), attempt.waits.activity
            quiet_at, quiet_since = activity, quiet_since if activity == quiet_at else time.monotonic()
            # A provider's answer cannot depend on the body's other work, and a timeout around it would fire.
            is_quiet = wait.for_provider and time.monotonic() - quiet_since > _QUIET_SECONDS
            is_idle = _may_all_park(attempt, waits) and (
                idleness.only_waits(attempt, waits) if is_quiet else idleness.is_idle(attempt, waits)
            )
            # A sync wait on an event loop keeps everything else on that loop from moving anyway.
            if waiter.blocks_loop or (
                is_idle and (idle_at == activity or idleness.is_plainly_idle(attempt, waits))
            ):
                attempt.stop(
                    _parking(attempt, waits),
                    now=waiter.blocks_loop and attempt.has_async_step_on(waiter.thread),
                )
                continue
            idle_at = activity if is_idle else None
            pause = _SETTLE_SECONDS if is_idle else min(pause * 1.2, _MAX_PAUSE_SECONDS)
        is_watchful = may_park or attempt.ending is not None
        await waiter.sleep(min(left, pause if is_watchful else 3600), unless=wait.woken)


def _is_pinned(wait: OpenWait) -> bool:
    return not all(call.repeatable for call in wait.enclosing)


def _is_short(wait: OpenWait) -> bool:
    return wait.deadline is not None and wait.deadline - time.time() <= PARK_AFTER_SECONDS


def _may_park(attempt: ItemAttempt, wait: OpenWait) -> bool:
    """A caller has nobody to hand its item to. It parks only for approval, or if its run will come back."""
    if wait.fence == Fence.APPROVAL:
        return not _is_pinned(wait)
    can_return = attempt.on_worker or (wait.for_provider and attempt.may_return is not None)
    return can_return and not (wait.in_place or _is_pinned(wait) or _is_short(wait))


def _may_all_park(attempt: ItemAttempt, waits: Sequence[OpenWait]) -> bool:
    has_approval = any(each.fence == Fence.APPROVAL for each in waits)
    return not any(
        each.has_news
        or each.is_looking
        or _is_pinned(each)
        or (not has_approval and not _may_park(attempt, each))
        for each in waits
    )


def _must_unwind(attempt: ItemAttempt, wait: OpenWait) -> bool:
    if (ending := attempt.ending) is None:
        return False
    if _is_pinned(wait):  # Unwinding would leave the step's outcome unknown.
        return attempt.calls.is_releasing or ending.status in (ItemStatus.CANCELLED, AttemptStatus.LOST)
    may_finish = wait.id is None and not wait.for_provider and (_is_short(wait) or ending.is_final)
    return attempt.calls.refuses(wait.scope) or not may_finish


def _by_urgency(waits: Sequence[OpenWait]) -> list[OpenWait]:
    return sorted(waits, key=lambda wait: (_URGENCY.index(wait.fence), wait.deadline or math.inf))


def _reason(waits: Sequence[OpenWait]) -> str:
    first, *others = _by_urgency(waits)
    return f"{first.reason} (and {len(others)} more)" if others else first.reason


def _show(attempt: ItemAttempt) -> None:
    waits = [wait for wait in attempt.waits.snapshot() if wait.is_shown]
    attempt.backend.show_waiting(_reason(waits) if waits else None)


def _parking(attempt: ItemAttempt, waits: Sequence[OpenWait]) -> Ending:
    """The ending that parks the item. It saves the enclosing steps' retry counts, or they would reset."""
    retried = {call for wait in waits for call in wait.enclosing if call.retried or wait.for_provider}
    return dataclasses.replace(_ending(waits), amended=[attempt.start_entry(call) for call in retried])


def _ending(waits: Sequence[OpenWait]) -> Ending:
    """The ending that parks the item on these waits. It is paused if a person has to act."""
    fence, reason = _by_urgency(waits)[0].fence, _reason(waits)
    ids = [wait.id for wait in waits if wait.id is not None]
    sleeps = (wait.deadline for wait in waits if wait.id is None and wait.deadline is not None)
    violation, wake_at = FenceViolation(fence, reason), min(sleeps, default=None)
    if fence == Fence.WAIT:
        return Ending(
            status=AttemptStatus.WAITING, reason=reason, violation=violation, wake_at=wake_at, waits=ids
        )
    paused = dataclasses.replace(Ending.paused_by(violation), pause_reason=fence, waits=ids)
    if fence == Fence.APPROVAL:  # A sleep beside it goes on once a person has decided.
        return paused
    return dataclasses.replace(paused, wake_at=wake_at, raises=lambda: Suspended(reason))
