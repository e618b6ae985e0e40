"""Tells whether another process on this machine is still alive, and tidies up when this one ends."""

import atexit
import functools
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

clean_ups: list[Callable[[], None]] = []


@atexit.register
def clean_up() -> None:
    """Called at exit, and before a SIGTERM ends the process."""
    for action in clean_ups:
        action()


@functools.cache
def machine() -> str:
    """Equal for processes that can see each other's ids. Containers may share a host name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def process_mark(pid: int) -> str | None:
    """What tells a live process from an earlier one with its id; `None` if there is none."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # There `create_time` moves when the clock is set, and the tick count does not.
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
    pid = int(mark.partition("-")[0])
    try:
        return process_mark(pid) == mark
    except (psutil.AccessDenied, PermissionError):
        return True
