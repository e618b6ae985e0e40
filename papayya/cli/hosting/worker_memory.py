"""Keeps the memory of a worker's process level, however many items pass through it."""

import ctypes
import gc
import platform
import time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2**20
_MIN_SECONDS = 10
_MAX_SHARE_OF_TIME = 0.01


def return_large_blocks() -> None:
    """Have glibc give a large block back to the system as soon as it is freed.

    By default, each of its many arenas keeps room for the largest result that a thread has ever handled.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


class Collector:
    """Frees finished items, whose parts refer to each other.

    Python counts objects and not bytes, so by itself it would let hundreds of large results pile up.
    """

    def __init__(self) -> None:
        gc.freeze()  # Everything imported lives until exit, so full collections need not walk it.
        self._due_at = time.monotonic() + _MIN_SECONDS

    def collect_if_due(self) -> None:
        if (began := time.monotonic()) >= self._due_at:
            gc.collect()
            self._due_at = began + max(_MIN_SECONDS, (time.monotonic() - began) / _MAX_SHARE_OF_TIME)
