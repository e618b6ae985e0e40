"""Stops an item for a person to look at, when running a call might repeat a side effect."""

import json
import time

from papayya._statuses import ItemStatus
from papayya.durable._attempt.backend import Ending
from papayya.durable._attempt.open_calls import OpenCalls
from papayya.durable._matching.finish_order import FinishOrder
from papayya.durable._matching.side_effects import SideEffects
from papayya.durable._records import entries
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._steps.step_call import Call
from papayya.durable._steps.waiter import Waiter
from papayya.durable.types import TaskEntry

_GRACE_SECONDS = 2
_MAX_WAIT_SECONDS = 60
_DISPUTED = CallNotes(disputed=True)


def diverged(call: Call, suspects: list[TaskEntry], remedy: str) -> Ending:
    """Pause the item, because the call may be one of the `suspects` with changed arguments."""
    before, now = json.dumps(call_notes(suspects[0]).arguments), json.dumps(call.arguments)
    reason = (
        f"diverged: step {suspects[0].label!r} was recorded with {before}, and is now called with {now}; "
        f"resume to run the new call, {remedy}"
    )
    amended = [entries.amend(entry, _DISPUTED) for entry in suspects]
    return Ending(status=ItemStatus.PAUSED, pause_reason="diverged", reason=reason, amended=amended)


def unknown_outcome(entry: TaskEntry) -> Ending:
    """Quarantine the item, because an unrepeatable step started and left no result."""
    reason = (
        f"step {entry.label!r} is not repeatable and was cut off, so its outcome is unknown; "
        "check whether it took effect, then release the item to run it again, or discard it"
    )
    return Ending(status=ItemStatus.QUARANTINE, reason=reason, amended=[entries.amend(entry, _DISPUTED)])


async def check_repeat(
    call: Call, side_effects: SideEffects, order: FinishOrder, calls: OpenCalls, waiter: Waiter
) -> Ending | None:
    """The ending for a new call of an unrepeatable step, if an earlier attempt may already have made it.

    The call is safe once every recorded call of its label has been matched. So a concurrent call first
    gives other tasks and threads time to reach theirs.
    """
    can_wait = (call.concurrent or call.part is not None) and not call.blocks_loop
    last_made_at = max((call_notes(entry).made_at for entry in side_effects.unmatched(call.label)), default=0)
    deadline = time.monotonic() + min(order.seconds_until(last_made_at), _MAX_WAIT_SECONDS) + _GRACE_SECONDS
    while not calls.refuses(call.scope) and (suspects := side_effects.unmatched(call.label)):
        if not can_wait or (time.monotonic() > deadline and not order.is_delaying):
            remedy = "or cancel the item if the two are the same work; the step is not repeatable"
            return diverged(call, suspects, remedy)
        await waiter.sleep(0.02, unless=calls.released)
    return None
