"""Runs an item's body, and ends the attempt when the body returns or raises."""

import asyncio
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from papayya._fences import Fence, FenceViolation, find_violation
from papayya._statuses import ItemStatus
from papayya._util.threads import running_loop
from papayya.durable import active_context
from papayya.durable._attempt import budget_notice
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.durable._records import failures
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.durable._steps.waiter import Raised, Waiter
from papayya.durable.active_context import ItemHandle
from papayya.durable.types import TaskEntry
from papayya.errors import CreditExhausted, PapayyaError, Suspended, WorkloadPaused
from papayya.models import provider_errors


async def run_body(
    item: ItemHandle, body: Callable[[], Any], waiter: Waiter, *, if_cancelled: Ending | None = None
) -> Any:
    """Run a function as the item's body. Returns its result, or its exception as `Raised`.

    If the caller's task is cancelled, even while the item is being opened, the attempt ends with
    `if_cancelled`. By default the item is left for its caller to continue.
    """
    attempt = item._attempt
    attempt.begin_body()

    def notice_cancellation(error: BaseException) -> None:
        if if_cancelled is not None and isinstance(error, asyncio.CancelledError) and attempt.ending is None:
            attempt.stop(if_cancelled)

    try:
        await attempt.open(waiter)
    except Exception:
        raise
    except BaseException as error:
        notice_cancellation(error)
        attempt.stop(Ending(status=AttemptStatus.RELEASED, keep_from_workers=True))
        raise
    try:
        with active_context.in_body(item):
            output = body()
        if inspect.isawaitable(output):
            await waiter.become_async()
            with active_context.in_body(item):
                output = await output
    except BaseException as error:
        notice_cancellation(error)
        await body_raised(attempt, error, waiter)
        return Raised(undisguised(attempt, error))
    await body_returned(attempt, output, waiter)
    return output


def undisguised(attempt: ItemAttempt, error: BaseException) -> BaseException:
    """The exception that stopped a model request, if a library has since made this error of it."""
    stop = attempt.refused_request
    return error if stop is None or not isinstance(error, Exception) or type(error) is type(stop) else stop


async def body_returned(attempt: ItemAttempt, output: Any, waiter: Waiter) -> None:
    """Complete the item with the body's output, unless the body has finished the item itself."""
    if (ending := attempt.ending) is not None and ending.is_final and ending.raises is None:
        return
    try:
        await complete(attempt, output, waiter)
    except Exception as error:
        await body_raised(attempt, error, waiter)
        raise


async def body_raised(attempt: ItemAttempt, error: BaseException, waiter: Waiter) -> None:
    """Pause, fail or release the item, according to the exception that left its body."""
    if ending := pause_for(error):
        await _end(attempt, ending, waiter)
    elif isinstance(error, Exception) or attempt.on_worker:
        await fail(attempt, error, error, waiter)
    elif isinstance(error, GeneratorExit):
        attempt.stop(Ending(status=AttemptStatus.RELEASED))
    else:
        # A worker must not go on with what the user has interrupted or cancelled.
        interrupted = not isinstance(error, Suspended | SystemExit)
        await _end(attempt, Ending(status=AttemptStatus.RELEASED, keep_from_workers=interrupted), waiter)


def pause_for(error: BaseException) -> Ending | None:
    """The ending for an exception that pauses its item, or `None` for any other exception."""
    if isinstance(error, CreditExhausted):
        return Ending.paused_by(FenceViolation(Fence.CREDIT, Fence.CREDIT.value))
    if isinstance(error, WorkloadPaused):
        return Ending(status=ItemStatus.PAUSED, reason=str(error.reason), pause_reason=str(error.reason))
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(pause_for, error.exceptions)), None)
    return None


async def complete(attempt: ItemAttempt, output: Any, waiter: Waiter) -> None:
    """Complete the item, or raise the reason that it cannot be completed."""
    await attempt.open(waiter)
    attempt.check_duration()
    encoded = None if attempt.ending else attempt.backend.encode_output(output)
    await budget_notice.warn_if_nothing_was_seen(attempt, waiter)
    amended = attempt.amend_unless_stopped(attempt.matcher.supersede)
    violation = find_violation(attempt.fence_inputs())
    pause_reason = violation.reason if violation else None
    ending = Ending(status=ItemStatus.COMPLETED, output=encoded, amended=amended, pause_reason=pause_reason)
    first = await _end(attempt, ending, waiter)
    assert attempt.ending is not None
    if not first or attempt.ending.status != ItemStatus.COMPLETED:
        raise attempt.ending.error(attempt.id)


async def fail(attempt: ItemAttempt, error: object, cause: BaseException | None, waiter: Waiter) -> None:
    """Fail the item, unless it has ended. The steps that `cause` came from run again on a resume."""
    if attempt.ending is None:
        await attempt.open(waiter)
    blamed = None if cause is None else failures.blamed_steps(cause, attempt.id)
    failure = failures.Failure.of(error)
    if blamed is not None and cause is not None and (bad := _bad_reply_behind(attempt, cause)):
        failure = dataclasses.replace(failure, root_cause=(bad.label, call_notes(bad).bad_reply or ""))
        if call_notes(bad).captured:  # The library raised over this reply, and would do so on every resume.
            blamed.add(bad.label)
    amended = attempt.amend_unless_stopped(lambda: attempt.matcher.reopen(attempt.root, blamed))
    await _end(attempt, Ending(status=ItemStatus.FAILED, failure=failure, amended=amended), waiter)


def _bad_reply_behind(attempt: ItemAttempt, error: BaseException) -> TaskEntry | None:
    """The step whose bad reply led to this error. Nothing but failures may have come after it."""
    if (
        provider_errors.status_of(error)
        or provider_errors.is_transport_error(error)
        or isinstance(error, PapayyaError)
    ):
        return None
    for entry in reversed(attempt.records.ended()):
        notes = call_notes(entry)
        if notes.bad_reply and not (notes.objected or notes.superseded):
            return entry
        if not (notes.error or notes.label.startswith(RESERVED_PREFIX) or entry.kind == "guardrail"):
            break
    return None


async def _end(attempt: ItemAttempt, ending: Ending, waiter: Waiter) -> bool:
    """Stop the attempt and wait for its release. Returns `False` if it had already been stopped."""
    # Steps in flight get time to be recorded, unless waiting here would block them: they need this
    # thread's event loop, running or not, or this code is itself inside a step.
    holds_loop = not waiter.is_async and running_loop() is not None
    on_loops = [call for call in attempt.calls.snapshot() if call.awaited or not call.blocking]
    blocks_steps = not waiter.is_async and any(holds_loop or c.thread == waiter.thread for c in on_loops)
    first = attempt.stop(ending, now=blocks_steps or active_context.scope_in(attempt).call is not None)
    await waiter.result(attempt.released)
    return first
