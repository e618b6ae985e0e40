"""`sleep`, which waits on a durable timer."""

import asyncio
import math
import time
from functools import partial
from typing import Any

from papayya._util.clock import timestamp
from papayya.durable import active_context
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._records import entries
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Step
from papayya.durable._steps.waiter import Waiter, run_async, run_sync
from papayya.durable._waits.parking import wait_until

MAX_SECONDS = 100 * 365 * 86400


def _deadline(seconds: float) -> float:
    return time.time() + seconds


_TIMER = Step(label=entries.SLEEP, fn=_deadline, inline=True, internal=True, any_record=True)


class _Sleep:
    """Sleep on a durable timer, which a restart does not reset. In async code, `await sleep.aio(seconds)`.

    On a worker, a sleep of over five seconds parks the item, which then occupies no thread or slot, and the
    body is resumed when the timer ends. A step or a tool that sleeps then starts again from its top. The
    sleep waits in place instead if it is in a caller's process, in a step that is not repeatable, or beside
    other work of the same body. Outside an item it is an ordinary sleep.

    Raises:
        ValueError: `seconds` is not finite, or is more than 100 years.
    """

    def __call__(self, seconds: float) -> None:
        run_sync(partial(_sleep, seconds))

    async def aio(self, seconds: float) -> None:
        """Sleep on a durable timer without blocking the event loop."""
        await run_async(partial(_sleep, seconds))


sleep = _Sleep()


async def _sleep(seconds: float, waiter: Waiter) -> Any:
    if not (math.isfinite(seconds) and seconds <= MAX_SECONDS):
        raise ValueError(f"sleep() takes a number of seconds, up to 100 years; got {seconds!r}.")
    frame = active_context.current()
    if frame is None or frame.item is None:
        return await asyncio.sleep(seconds) if waiter.is_async else time.sleep(max(seconds, 0))  # noqa: ASYNC251
    deadline = await step_runner.execute(frame.item, _TIMER, (seconds,), {}, waiter)
    if not isinstance(deadline, float):  # The timer's step failed.
        return deadline

    async def is_over() -> bool | None:
        return deadline <= time.time() or None

    reason = f"sleeping until {timestamp(deadline)[:19]}Z" if seconds > 0 else ""
    await wait_until(
        frame.attempt, OpenWait(reason=reason, scope=frame.scope, deadline=deadline), is_over, waiter
    )
    return None
