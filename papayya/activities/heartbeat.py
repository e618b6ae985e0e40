"""Waiting inside an activity."""

import asyncio
import math
from typing import Any

from temporalio import activity

from papayya.workflows.messages import HEARTBEAT_SECONDS

BEAT_SECONDS = HEARTBEAT_SECONDS / 2


async def beat_until(future: asyncio.Future[Any], seconds: float = math.inf) -> None:
    """Wait for the future, or for this long, while showing Temporal that the host is alive."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not future.done() and (left := deadline - loop.time()) > 0:
        await asyncio.wait([future], timeout=min(left, BEAT_SECONDS))
        if not future.done() and left > BEAT_SECONDS:
            activity.heartbeat()
