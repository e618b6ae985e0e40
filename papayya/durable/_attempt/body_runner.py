"""Finishes an item when its body returns or raises."""

import asyncio
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from papayya._fences import CREDIT, FenceViolation, find_violation
from papayya._util.threads import running_loop
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending
from papayya.durable._records import failures
from papayya.durable._steps.waiter import Raised, Waiter
from papayya.errors import CreditExhausted, Suspended, WorkloadPaused

if TYPE_CHECKING:
    from papayya.durable.item import Item


def pause_for(error: BaseException) -> Ending | None:
    """The ending that a pause exception asks for."""
    if isinstance(error, CreditExhausted):
        return Ending.paused_by(FenceViolation(CREDIT, CREDIT))
    if isinstance(error, WorkloadPaused):
        return Ending(status="paused", reason=str(error.reason), pause_reason=str(error.reason))
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(pause_for, error.exceptions)), None)
    return None


async def complete(attempt: ItemAttempt, output: Any, waiter: Waiter) -> None:
    """Complete the item, or raise the reason that it cannot be completed."""
    await attempt.open(waiter)
    attempt.check_duration()
    packed = None if attempt.ending else attempt.backend.encode_output(output)
    with attempt.lock:
        amended = [] if attempt.ending else attempt.history.supersede()
    trip = find_violation(attempt.fence_inputs())
    ending = Ending(
        status="completed", output=packed, amended=amended, pause_reason=trip.reason if trip else None
    )
    first = await _end(attempt, ending, waiter)
    assert attempt.ending is not None
    if not first or attempt.ending.status != "completed":
        raise attempt.ending.error(attempt.id)


async def fail(attempt: ItemAttempt, error: object, cause: BaseException | None, waiter: Waiter) -> None:
    """Fail the item, unless it has ended. The steps that `cause` came from run again on a resume."""
    if attempt.ending is None:
        await attempt.open(waiter)
    with attempt.lock:
        blamed = None if cause is None else failures.blamed_steps(cause, attempt.id)
        amended = [] if attempt.ending else attempt.history.reopen(attempt.root, blamed)
    await _end(attempt, Ending(status="failed", failure=failures.Failure.of(error), amended=amended), waiter)


async def body_returned(attempt: ItemAttempt, output: Any, waiter: Waiter) -> None:
    """The body has returned."""
    ending = attempt.ending
    if ending is not None and ending.status in ("completed", "failed") and ending.raises is None:
        return  # The body finished the item itself.
    try:
        await complete(attempt, output, waiter)
    except Exception as error:
        await body_raised(attempt, error, waiter)
        raise


async def body_raised(attempt: ItemAttempt, error: BaseException, waiter: Waiter) -> None:
    """An exception has left the body."""
    if ending := pause_for(error):
        await _end(attempt, ending, waiter)
    elif isinstance(error, Exception) or attempt.on_worker:
        await fail(attempt, error, error, waiter)
    elif isinstance(error, GeneratorExit):
        attempt.stop(Ending(status="released"))
    else:
        # A worker must not go on with what the user has interrupted or cancelled.
        interrupted = not isinstance(error, Suspended | SystemExit)
        await _end(attempt, Ending(status="released", keep_from_workers=interrupted), waiter)


async def _end(attempt: ItemAttempt, ending: Ending, waiter: Waiter) -> bool:
    # Steps in flight are given time to be recorded, except where waiting here would block them.
    with attempt.lock:
        blocks_loop = (
            not waiter.is_async and running_loop() and any(c.awaited or not c.blocking for c in attempt.calls)
        )
    first = attempt.stop(ending, now=bool(blocks_loop or active_context.scope_in(attempt).call))
    await waiter.result(attempt.released)
    return first


async def run_body(
    item: "Item", body: Callable[[], Any], waiter: Waiter, *, if_cancelled: Ending | None = None
) -> Any:
    """Run a function as the item's body. Gives its result, or `Raised`.

    If the caller's task is cancelled, even while the item is being opened, the item ends as `if_cancelled`
    says. By default it is left for its caller to continue.
    """
    attempt = item._attempt
    attempt.has_body = True

    def notice_cancellation(error: BaseException) -> None:
        if if_cancelled is not None and isinstance(error, asyncio.CancelledError) and attempt.ending is None:
            attempt.stop(if_cancelled)

    try:
        await attempt.open(waiter)
    except Exception:
        raise
    except BaseException as error:
        notice_cancellation(error)
        attempt.stop(Ending(status="released", keep_from_workers=True))
        raise
    try:
        with active_context.entered(item, attempt, attempt.root):
            output = body()
        if inspect.isawaitable(output):
            await waiter.become_async()
            with active_context.entered(item, attempt, attempt.root):
                output = await output
    except BaseException as error:
        notice_cancellation(error)
        await body_raised(attempt, error, waiter)
        return Raised(error)
    await body_returned(attempt, output, waiter)
    return output
