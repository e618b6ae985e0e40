"""Decides whether a call that has no record may run, or must stop its item."""

import functools
import time
from collections.abc import Callable

from papayya.durable._attempt.attempt import Drive
from papayya.durable._attempt.backend import Ending
from papayya.durable._matching.matcher import Doubt
from papayya.durable._records.entries import noted
from papayya.durable._steps.step_call import Call, Step
from papayya.durable._steps.waiter import Waiter
from papayya.errors import StepLimitExceeded

Objection = Callable[[], object]
"""Calling it stops the drive."""

_GRACE_SECONDS = 2
_MAX_MEET_SECONDS = 60


def to_call(drive: Drive, call: Call, step: Step) -> Objection | None:
    """What stops the drive, if this new call may not run."""
    if doubt := drive.history.doubt(call, step):
        return _stopping_for(drive, doubt)
    if step.kind != "llm":
        return None
    counted = [("", drive.limits, drive.history.llm_steps)]
    for join in call.joins:
        counted.append((f" of agent {join.agent!r}", join.limits, drive.history.joins[join.id].llm_steps))
    for whose, limits, made in counted:
        made.add(call.name)
        if (limit := limits.max_steps) is not None and len(made) > limit:
            message = f"Step {call.name!r} would be more LLM calls than max_steps={limit}{whose} allows."
            return functools.partial(drive.exceed, StepLimitExceeded, message)
    return None


async def to_repeat(drive: Drive, call: Call, waiter: Waiter) -> Objection | None:
    """What stops the drive, if this new call of an unrepeatable step may already have been made.

    Other tasks and threads are first given time to reach their own recorded calls.
    """
    can_wait = (call.concurrent or call.part is not None) and not call.blocks_loop
    with drive.lock:
        made_at = [noted(entry, "made_at") or 0 for entry in drive.history.side_effects.unmet(call.label)]
    overdue_in = min(drive.history.order.seconds_until(max(made_at, default=0)), _MAX_MEET_SECONDS)
    deadline = time.monotonic() + overdue_in + _GRACE_SECONDS
    while not drive.refuses(call.scope):
        with drive.lock:
            doubt = drive.history.repeat_doubt(call)
        if doubt is None:
            break
        if not can_wait or (time.monotonic() > deadline and not drive.history.order.is_holding):
            return _stopping_for(drive, doubt)
        await waiter.sleep(0.02, unless=drive.released)
    return None


def _stopping_for(drive: Drive, doubt: Doubt) -> Objection:
    ending = Ending(
        status="quarantine" if doubt.unknown_outcome else "paused",
        pause_reason=None if doubt.unknown_outcome else "diverged",
        reason=doubt.reason,
        amended=doubt.disputed,
    )
    return functools.partial(drive.stop, ending)
