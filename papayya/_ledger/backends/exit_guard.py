"""Keeps the thread that runs Postgres queries from upsetting an interpreter that is exiting."""

import asyncio
import atexit
import functools
import os
import threading

from papayya._util.processes import clean_ups

_PAUSE_SECONDS = 1
_REACH_SECONDS = 2


@functools.cache
def guard_at_exit(loop: asyncio.AbstractEventLoop) -> None:
    """Block the loop, between two of its callbacks, at the two moments of an exit when it must not run.

    The first is while `weakref` looks for the finalizers that are due. That fails if one is added or removed,
    which SQLAlchemy does for each query. This pause ends by itself, so that an exit function that runs after
    papayya's can still use the ledger.

    The second is when the interpreter ends each daemon thread where it stands. That crashes the process if
    the thread is in a greenlet, which is how SQLAlchemy runs a query.
    """
    gate = _Gate(loop)
    clean_ups.append(functools.partial(gate.close, _PAUSE_SECONDS))
    # The call does nothing. `atexit` drops its functions' arguments after it has called them all.
    atexit.register(id, _ClosesWhenDropped(gate))


class _Gate:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._pid = loop, os.getpid()
        self._opened = threading.Event()

    def close(self, seconds: float | None) -> None:
        """Block the loop for this long from now, or for good, and wait until it is blocked."""

        def block() -> None:
            is_blocked.set()
            opened.wait(seconds)

        if os.getpid() == self._pid:
            is_blocked, opened = threading.Event(), threading.Event()
            self._loop.call_soon_threadsafe(block)
            self._opened.set()
            self._opened = opened
            is_blocked.wait(_REACH_SECONDS)


class _ClosesWhenDropped:
    def __init__(self, gate: _Gate) -> None:
        self._gate = gate

    def __del__(self) -> None:
        self._gate.close(None)
