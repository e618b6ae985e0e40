"""Lets one coroutine serve sync and async callers alike.

Steps and bodies are written once, as coroutines that wait only through a `Waiter`. For a sync caller
the waiter blocks, so the coroutine never suspends and runs to its end in the caller's own thread.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from papayya._util.threads import result_of, running_loop

T = TypeVar("T")


@dataclass
class Raised:
    """A user's exception, returned as a value.

    Raising it would not do, because Python replaces a `StopIteration` that leaves a coroutine.
    """

    error: BaseException


class Waiter:
    """Waits by blocking the thread for a sync caller, and by suspending for an async one."""

    def __init__(self, *, is_async: bool) -> None:
        self.is_async = is_async
        self.thread = threading.get_ident()
        self.blocks_loop = not is_async and running_loop() is not None
        """The caller waits on a thread whose event loop is running, and so delays that loop's steps."""

    async def result(self, future: Future[T]) -> T:
        return await result_of(future) if self.is_async else future.result()

    async def sleep(self, seconds: float, *, unless: Future[Any]) -> None:
        """Sleep, but wake early if the future is done. If the future has failed, this does not raise."""
        if self.is_async:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(seconds):
                    await result_of(unless)
        else:
            concurrent.futures.wait([unless], seconds)

    async def become_async(self) -> None:
        """Hand the rest of the work to the caller as an awaitable, as when a lambda returns a coroutine."""
        if not self.is_async:
            self.is_async, self.blocks_loop = True, False
            await _suspend()


Work = Callable[[Waiter], Coroutine[Any, Any, Any]]


def run_sync(work: Work) -> Any:
    """Run the work in this thread. Returns its result, or a coroutine if it calls `become_async`."""
    coroutine = work(Waiter(is_async=False))
    try:
        coroutine.send(None)
    except StopIteration as end:
        result = end.value
    else:
        return _finish(coroutine)
    return _unwrap(result)


async def run_async(work: Work) -> Any:
    """Run the work in the current task, and return its result."""
    return _unwrap(await work(Waiter(is_async=True)))


def _unwrap(result: Any) -> Any:
    if not isinstance(result, Raised):
        return result
    try:
        raise result.error
    finally:
        # The traceback refers to this frame. Breaking the cycle lets a dropped `Item` be freed at once.
        del result.error


async def _finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    return _unwrap(await _resume(coroutine))


@types.coroutine
def _suspend() -> Generator[None, None, None]:
    yield


@types.coroutine
def _resume(coroutine: Any) -> Generator[Any, Any, Any]:
    return (yield from coroutine)
