"""Releases this process's items when it exits or gets SIGTERM."""

import asyncio
import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Protocol

from papayya._util.processes import clean_up
from papayya._util.threads import in_thread, shared_loop
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.errors import SetupError

STOP_SECONDS = 15
HAND_OVER_SECONDS = 30


class _Host(Protocol):
    async def hand_over(self, ending: Ending) -> None: ...
    async def stop(self) -> None: ...


_hosts_by_pid: dict[int, list[_Host]] = {}
"""The hosts to stop at exit. A forked child must never touch its parent's."""


class HostFailed(SetupError):
    """A background task that this process needs in order to run items has ended."""


def stop_at_exit(host: _Host) -> None:
    _hosts_by_pid.setdefault(os.getpid(), []).append(host)


def _on_every_host(action: Callable[[_Host], Awaitable[None]], seconds: float) -> None:
    hosts = list(_hosts_by_pid.get(os.getpid(), ()))

    async def act() -> None:
        await asyncio.gather(*map(action, hosts))

    if hosts:
        with contextlib.suppress(TimeoutError, KeyboardInterrupt):
            shared_loop("papayya").submit(act()).result(seconds)


@atexit.register
def stop_hosts() -> None:
    """Detach this process's unfinished items, and stop polling."""
    _on_every_host(lambda host: host.stop(), STOP_SECONDS)


def hand_over_hosts(raises: Callable[[], BaseException] | None = None) -> None:
    """Take no more items, and release each to the next host once its steps in flight are recorded."""
    ending = Ending(status=AttemptStatus.RELEASED, raises=raises)
    _on_every_host(lambda host: host.hand_over(ending), HAND_OVER_SECONDS)


def hand_over_on_sigterm() -> None:
    """Where SIGTERM would end the process at once, have it record the steps in flight first."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def hand_over_and_die() -> None:
        hand_over_hosts(lambda: SystemExit(128 + number))
        stop_hosts()
        clean_up()
        os.kill(os.getpid(), signal.SIGTERM)

    in_thread(hand_over_and_die, name="papayya-sigterm")
