"""Finishes an item when its body returns or raises."""

import asyncio
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from papayya._fences import CREDIT, Trip, tripped
from papayya._util.threads import running_loop
from papayya.durable import active_context
from papayya.durable._attempt.attempt import Drive
from papayya.durable._attempt.backend import Ending
from papayya.durable._records import failures
from papayya.durable._steps.waiter import Raised, Waiter
from papayya.errors import CreditExhausted, Suspended, WorkloadPaused

if TYPE_CHECKING:
    from papayya.durable.item import Item


def pause_for(error: BaseException) -> Ending | None:
    """The ending that a pause exception asks for."""
    if isinstance(error, CreditExhausted):
        return Ending.paused_by(Trip(CREDIT, CREDIT))
    if isinstance(error, WorkloadPaused):
        return Ending(status="paused", reason=str(error.reason), pause_reason=str(error.reason))
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(pause_for, error.exceptions)), None)
    return None


async def complete(drive: Drive, output: Any, waiter: Waiter) -> None:
    """Complete the item, or raise the reason that it cannot be completed."""
    await drive.open(waiter)
    drive.check_duration()
    packed = None if drive.ending else drive.gate.pack(output)
    with drive.lock:
        amended = [] if drive.ending else drive.history.supersede()
    trip = tripped(drive.gauges())
    ending = Ending(
        status="completed", output=packed, amended=amended, pause_reason=trip.reason if trip else None
    )
    first = await _end(drive, ending, waiter)
    assert drive.ending is not None
    if not first or drive.ending.status != "completed":
        raise drive.ending.error(drive.id)


async def fail(drive: Drive, error: object, cause: BaseException | None, waiter: Waiter) -> None:
    """Fail the item, unless it has ended. The steps that `cause` came from run again on a resume."""
    if drive.ending is None:
        await drive.open(waiter)
    with drive.lock:
        blamed = None if cause is None else failures.blamed_steps(cause, drive.id)
        amended = [] if drive.ending else drive.history.reopen(drive.root, blamed)
    await _end(drive, Ending(status="failed", failure=failures.Failure.of(error), amended=amended), waiter)


async def conclude(drive: Drive, output: Any, waiter: Waiter) -> None:
    """The body has returned."""
    ending = drive.ending
    if ending is not None and ending.status in ("completed", "failed") and ending.raises is None:
        return  # The body finished the item itself.
    try:
        await complete(drive, output, waiter)
    except Exception as error:
        await abandon(drive, error, waiter)
        raise


async def abandon(drive: Drive, error: BaseException, waiter: Waiter) -> None:
    """An exception has left the body."""
    if ending := pause_for(error):
        await _end(drive, ending, waiter)
    elif isinstance(error, Exception) or drive.on_worker:
        await fail(drive, error, error, waiter)
    elif isinstance(error, GeneratorExit):
        drive.stop(Ending(status="released"))
    else:
        # A worker must not go on with what the user has interrupted or cancelled.
        interrupted = not isinstance(error, Suspended | SystemExit)
        await _end(drive, Ending(status="released", keep_from_workers=interrupted), waiter)


async def _end(drive: Drive, ending: Ending, waiter: Waiter) -> bool:
    # Steps in flight are given time to be recorded, except where waiting here would block them.
    with drive.lock:
        blocks_loop = (
            not waiter.is_async and running_loop() and any(c.awaited or not c.blocking for c in drive.calls)
        )
    first = drive.stop(ending, now=bool(blocks_loop or active_context.scope_in(drive).call))
    await waiter.result(drive.released)
    return first


async def run_body(
    item: "Item", body: Callable[[], Any], waiter: Waiter, *, if_cancelled: Ending | None = None
) -> Any:
    """Run a function as the item's body. Gives its result, or `Raised`.

    If the caller's task is cancelled, even while the item is being opened, the item ends as `if_cancelled`
    says. By default it is left for its caller to continue.
    """
    drive = item._drive
    drive.has_body = True

    def notice_cancellation(error: BaseException) -> None:
        if if_cancelled is not None and isinstance(error, asyncio.CancelledError) and drive.ending is None:
            drive.stop(if_cancelled)

    try:
        await drive.open(waiter)
    except Exception:
        raise
    except BaseException as error:
        notice_cancellation(error)
        drive.stop(Ending(status="released", keep_from_workers=True))
        raise
    try:
        with active_context.entered(item, drive, drive.root):
            output = body()
        if inspect.isawaitable(output):
            await waiter.become_async()
            with active_context.entered(item, drive, drive.root):
                output = await output
    except BaseException as error:
        notice_cancellation(error)
        await abandon(drive, error, waiter)
        return Raised(error)
    await conclude(drive, output, waiter)
    return output
