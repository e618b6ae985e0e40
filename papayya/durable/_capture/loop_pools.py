"""Lets items in several threads share one async client, whose connections belong to a single event loop.

Pydantic AI's and OpenAI Agents' `run_sync` give each thread a loop, but keep one client. A request on another
loop's connection is sent and billed, and then fails with a `RuntimeError`.
"""

import asyncio
import copy
import weakref
from types import ModuleType
from typing import Any

_first_loops: weakref.WeakKeyDictionary[Any, weakref.ref[asyncio.AbstractEventLoop]] = (
    weakref.WeakKeyDictionary()
)


def spare_transport(library: ModuleType, transport: Any) -> Any:
    """A copy of the transport that has no connections, or `None` if the running loop may use the transport.

    The copy is for one request, and its user closes it.
    """
    pool = getattr(transport, "_pool", None) if isinstance(transport, library.AsyncHTTPTransport) else None
    if pool is None or not (hasattr(pool, "_connections") and hasattr(pool, "_requests")):
        return None
    loop = asyncio.get_running_loop()
    if _first_loops.setdefault(pool, weakref.ref(loop))() is loop:
        return None
    spare = copy.copy(transport)
    spare._pool = copy.copy(pool)
    spare._pool._connections, spare._pool._requests = [], []
    return spare
