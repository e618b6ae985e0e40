"""Decides whether a call that has no record may run, or must stop its item."""

import functools
import time
from collections.abc import Callable

from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending
from papayya.durable._matching.matcher import Mismatch
from papayya.durable._records.entries import noted
from papayya.durable._steps.step_call import Call, Step
from papayya.durable._steps.waiter import Waiter
from papayya.errors import StepLimitExceeded

Objection = Callable[[], object]
"""Calling it stops the drive."""

_GRACE_SECONDS = 2
_MAX_MEET_SECONDS = 60


def to_call(attempt: ItemAttempt, call: Call, step: Step) -> Objection | None:
    """What stops the drive, if this new call may not run."""
    if doubt := attempt.history.doubt(call, step):
        return _stopping_for(attempt, doubt)
    if step.kind != "llm":
        return None
    counted = [("", attempt.limits, attempt.history.llm_steps)]
    for join in call.joins:
        counted.append((f" of agent {join.agent!r}", join.limits, attempt.history.joins[join.id].llm_steps))
    for whose, limits, made in counted:
        made.add(call.name)
        if (limit := limits.max_steps) is not None and len(made) > limit:
            message = f"Step {call.name!r} would be more LLM calls than max_steps={limit}{whose} allows."
            return functools.partial(attempt.exceed, StepLimitExceeded, message)
    return None


async def to_repeat(attempt: ItemAttempt, call: Call, waiter: Waiter) -> Objection | None:
    """What stops the drive, if this new call of an unrepeatable step may already have been made.

    Other tasks and threads are first given time to reach their own recorded calls.
    """
    can_wait = (call.concurrent or call.part is not None) and not call.blocks_loop
    with attempt.lock:
        made_at = [noted(entry, "made_at") or 0 for entry in attempt.history.side_effects.unmet(call.label)]
    overdue_in = min(attempt.history.order.seconds_until(max(made_at, default=0)), _MAX_MEET_SECONDS)
    deadline = time.monotonic() + overdue_in + _GRACE_SECONDS
    while not attempt.refuses(call.scope):
        with attempt.lock:
            doubt = attempt.history.repeat_doubt(call)
        if doubt is None:
            break
        if not can_wait or (time.monotonic() > deadline and not attempt.history.order.is_holding):
            return _stopping_for(attempt, doubt)
        await waiter.sleep(0.02, unless=attempt.released)
    return None


def _stopping_for(attempt: ItemAttempt, doubt: Mismatch) -> Objection:
    ending = Ending(
        status="quarantine" if doubt.unknown_outcome else "paused",
        pause_reason=None if doubt.unknown_outcome else "diverged",
        reason=doubt.reason,
        amended=doubt.disputed,
    )
    return functools.partial(attempt.stop, ending)
