"""Lets go of this process's items when it exits or is told to stop."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TYPE_CHECKING

from papayya._util.processes import clean_up
from papayya._util.threads import in_thread, shared_loop
from papayya.durable._attempt.backend import Ending
from papayya.errors import SetupError

if TYPE_CHECKING:
    from papayya.worker.host import Host

_EXIT_SECONDS = 15
HAND_OVER_SECONDS = 30

_hosts: dict[int, list[Host]] = {}
"""By process id, so that a forked child never touches its parent's."""


class HostFailed(SetupError):
    """A background task that this process needs in order to run items has ended."""


def stop_at_exit(host: Host) -> None:
    _hosts.setdefault(os.getpid(), []).append(host)


def _on_every_host(action: Callable[[Host], Awaitable[None]], seconds: float) -> None:
    hosts = list(_hosts.get(os.getpid(), ()))

    async def act() -> None:
        await asyncio.gather(*map(action, hosts))

    if hosts:
        with contextlib.suppress(TimeoutError, KeyboardInterrupt):
            shared_loop("papayya").submit(act()).result(seconds)


@atexit.register
def stop_hosts() -> None:
    """Detach this process's unfinished items, and stop polling."""
    _on_every_host(lambda host: host.stop(), _EXIT_SECONDS)


def hand_over_hosts(raises: Callable[[], BaseException] | None = None) -> None:
    """Take no more items, and let go of each, for a worker, once its steps in flight are recorded."""
    _on_every_host(lambda host: host.hand_over(Ending(status="released", raises=raises)), HAND_OVER_SECONDS)


def hand_over_on_sigterm() -> None:
    """Where SIGTERM would end the process at once, have it record the steps in flight first."""
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def hand_over_and_die() -> None:
        hand_over_hosts(lambda: SystemExit(128 + number))
        stop_hosts()
        clean_up()
        os.kill(os.getpid(), signal.SIGTERM)

    in_thread(hand_over_and_die, name="papayya-sigterm")
