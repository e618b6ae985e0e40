"""Shows Temporal that the host is alive for as long as an activity waits."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from papayya._timings import Timings


@contextlib.contextmanager
def heartbeating(note: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    """`note` says what the body is waiting for. It goes into each heartbeat, at once if there is one."""
    loop = asyncio.get_running_loop()
    timeout = activity.info().heartbeat_timeout  # A local activity has none.
    interval = (timeout.total_seconds() if timeout else Timings.heartbeat_seconds) / 2
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat(*filter(None, [note()]))
        timer = loop.call_later(interval, beat)

    timer = loop.call_later(0 if note() else interval, beat)
    try:
        yield
    except asyncio.CancelledError:
        # Routine: the workflow has moved on, and the body is not affected. The SDK would log a traceback.
        message = "The activity was withdrawn; its step belongs to the host and goes on."
        raise ApplicationError(message, type="Withdrawn", category=ApplicationErrorCategory.BENIGN) from None
    finally:
        timer.cancel()
