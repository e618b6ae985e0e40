"""Checks whether another process on this machine is alive, and cleans up when this one ends."""

import atexit
import functools
import socket
import weakref
from collections.abc import Callable
from pathlib import Path

import psutil

clean_ups: list[Callable[[], None]] = []
"""The functions that `clean_up` calls."""

# The first finalizer registers `weakref`'s exit function. That must run after ours have stopped papayya's
# threads, because it fails if another thread uses a finalizer, and `atexit` calls the earliest function last.
weakref.finalize(object, int).detach()


@atexit.register
def clean_up() -> None:
    """Run the registered clean-ups. This is called at exit, and before a SIGTERM ends the process."""
    for action in clean_ups:
        action()


@functools.cache
def machine() -> str:
    """An id that is equal for processes that can see each other's process ids.

    The host name alone would not do, since containers may share one.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def process_mark(pid: int) -> str | None:
    """A process id with its start time, since ids are reused. `None` if no such process is alive."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # `create_time` changes there when the clock is set, so use the tick count.
            return f"{pid}-{Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[19]}"
        return f"{pid}-{process.create_time():.0f}"
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return None


def is_suspended(mark: str) -> bool:
    """Whether the process has been stopped by a signal or a debugger."""
    try:
        status = psutil.Process(int(mark.partition("-")[0])).status()
    except psutil.Error:
        return False
    return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def is_running(mark: str) -> bool:
    """Whether the process that `process_mark` described is still alive."""
    pid = int(mark.partition("-")[0])
    try:
        return process_mark(pid) == mark
    except (psutil.AccessDenied, PermissionError):
        return True
