"""Sends heartbeats while an activity waits, to show Temporal that the host is alive."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from temporalio import activity

from papayya._timings import Timings
from papayya.activities.expected_errors import expected_error


@contextlib.contextmanager
def heartbeating(wait_reason: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    """Heartbeat twice in each of the activity's timeouts, until the block ends.

    Each heartbeat carries `wait_reason()`, for the Web UI. If there is a reason, the first is sent at once.
    """
    loop = asyncio.get_running_loop()
    timeout = activity.info().heartbeat_timeout  # A local activity has none.
    interval = (timeout.total_seconds() if timeout else Timings.heartbeat_seconds) / 2
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat(*filter(None, [wait_reason()]))
        timer = loop.call_later(interval, beat)

    timer = loop.call_later(0 if wait_reason() else interval, beat)
    try:
        yield
    except asyncio.CancelledError:
        # This is routine: the workflow has moved on, and the body is not affected.
        message = "The activity was withdrawn; its step belongs to the host and goes on."
        raise expected_error(message, type="Withdrawn") from None
    finally:
        timer.cancel()
