"""Steps, marks and timers of whichever item is active."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from papayya._util.clock import timestamp
from papayya.durable import active_context
from papayya.durable._attempt.backend import Ending
from papayya.durable._outcomes.inspectors import SEVERITY, Verdict
from papayya.durable._records import entries
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Step
from papayya.durable._steps.waiter import Waiter, run_async, run_sync
from papayya.durable.item import Item, LLMStepOptions, StepOptions, make_step

F = TypeVar("F", bound=Callable[..., Any])

logger = logging.getLogger("papayya")

PARK_AFTER_SECONDS = 5
MAX_SLEEP_SECONDS = 100 * 365 * 86400


def active_item() -> Item | None:
    """The item that the running code belongs to. It follows context variables."""
    frame = active_context.current()
    return frame.item if frame else None


def active_run_id() -> str | None:
    """The id of the active item."""
    frame = active_context.current()
    return frame.attempt.id if frame else None


@overload
def step(fn: F, *, label: str | None = None, **options: Unpack[StepOptions]) -> F: ...
@overload
def step(
    fn: str | None = None, *, label: str | None = None, **options: Unpack[StepOptions]
) -> Callable[[F], F]: ...
def step(fn: Any = None, *, label: str | None = None, **options: Unpack[StepOptions]) -> Any:
    """Make each call of a function a step of the active item. Without one it is a plain call."""
    if fn is None or isinstance(fn, str):
        return partial(step, label=label if fn is None else fn, **options)
    return step_runner.wrap(make_step(label, fn, options), active_item)


@overload
def llm(fn: F, *, label: str | None = None, **options: Unpack[LLMStepOptions]) -> F: ...
@overload
def llm(
    fn: str | None = None, *, label: str | None = None, **options: Unpack[LLMStepOptions]
) -> Callable[[F], F]: ...
def llm(fn: Any = None, *, label: str | None = None, **options: Unpack[LLMStepOptions]) -> Any:
    """Like `step`, for a function that returns a provider's response. Records usage and cost."""
    return step(fn, label=label, kind="llm", **options)


def idempotency_key() -> str:
    """The running step's key, for a service that deduplicates requests. Retries and crashes keep it."""
    frame = active_context.current()
    if frame is None or (call := frame.scope.call) is None:
        raise RuntimeError(
            "idempotency_key() works inside a running step. Before a step, use item.idempotency_key(label)."
        )
    step_runner.pin(frame.attempt, call).result()
    return f"{frame.attempt.id}:{call.name}:{call.attempt}"


def mark_outcome(status: str, reason: str | None = None) -> None:
    """Say whether the work worked: sets the running step's outcome, or adds a mark between steps."""
    if status not in SEVERITY:
        raise ValueError(f"An outcome is 'ok', 'degraded' or 'failed', not {status!r}.")
    reason = None if reason is None else str(reason)
    frame = active_context.current()
    if frame is None:
        logger.warning("mark_outcome(%r, %r) was ignored: no item is active.", status, reason)
    elif frame.scope.call is not None:
        frame.scope.call.verdict = Verdict(status, reason)
    else:
        _mark(status, reason)


def mark_degraded(reason: str) -> None:
    """`mark_outcome("degraded", reason)`."""
    mark_outcome("degraded", reason)


def _deadline(seconds: float) -> float:
    return time.time() + seconds


_mark = step_runner.wrap(Step(label=entries.MARK, fn=mark_outcome, inline=True, note=True), active_item)
_TIMER = Step(label=entries.SLEEP, fn=_deadline, inline=True, note=True, any_record=True)


class _Sleep:
    """A durable timer: a restart does not reset it. In async code, `await sleep.aio(seconds)`.

    On a worker, a sleep of over five seconds parks the item, which then holds no thread or slot; the
    body is driven again when it ends. A caller waits in place, since it is owed a return value, and
    so does a body with other work going on.
    """

    def __call__(self, seconds: float) -> None:
        run_sync(partial(_sleep, seconds))

    async def aio(self, seconds: float) -> None:
        await run_async(partial(_sleep, seconds))


sleep = _Sleep()


async def _sleep(seconds: float, waiter: Waiter) -> Any:
    if not (math.isfinite(seconds) and seconds <= MAX_SLEEP_SECONDS):
        raise ValueError(f"sleep() takes a number of seconds, up to 100 years; got {seconds!r}.")
    frame = active_context.current()
    if frame is None or frame.item is None:
        if waiter.is_async:
            await asyncio.sleep(seconds)
        else:
            time.sleep(max(seconds, 0))  # noqa: ASYNC251
        return None
    attempt, scope = frame.attempt, frame.scope
    deadline = await step_runner.execute(frame.item, _TIMER, (seconds,), {}, waiter)
    if not isinstance(deadline, float):
        return deadline
    if deadline <= time.time():
        return None
    with attempt.lock:
        in_branch = scope.in_branch()
    with attempt.asleep(deadline):
        attempt.backend.show_waiting(_sleeping(min(attempt.deadlines)))
        while (left := deadline - time.time()) > 0 and not attempt.refuses(scope):
            may_park = (
                attempt.on_worker and scope.call is None and left > PARK_AFTER_SECONDS and not in_branch
            )
            # Parking unwinds the whole body, so it waits until nothing else in it is going on.
            if may_park and not attempt.calls and all(task.done() for task in list(attempt.tasks)):
                attempt.stop(Ending(status="sleeping", reason=_sleeping(deadline), wake_at=deadline))
            news = attempt.released if attempt.stopped.done() else attempt.stopped
            await waiter.sleep(min(left, 1 if may_park else 3600), unless=news)
    if attempt.refuses(scope):
        await attempt.halt(scope, waiter)
    attempt.backend.show_waiting(_sleeping(min(attempt.deadlines)) if attempt.deadlines else None)
    return None


def _sleeping(until: float) -> str:
    return f"sleeping until {timestamp(until)[:19]}Z"
