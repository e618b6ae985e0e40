"""Calls the user's functions, sync or async, without blocking the event loop."""

import contextlib
import contextvars
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

from papayya._util.introspection import is_async
from papayya._util.threads import in_thread, result_of
from papayya.errors import (
    CreditExhausted,
    ItemCancelled,
    OperatorError,
    RunaError,
    StepLimitExceeded,
    UnexpectedError,
    WorkloadPaused,
)

logger = logging.getLogger("papayya")

PASS_THROUGH = (OperatorError, WorkloadPaused, CreditExhausted, ItemCancelled, StepLimitExceeded)
"""These are about the item, and no run turns them into a result of its own."""

_work: contextvars.ContextVar[Hashable] = contextvars.ContextVar("papayya_work", default=None)
_threads: dict[Future[Any], Hashable] = {}
"""What each running thread is for. It goes on when the wait for it is cut off."""


@contextlib.asynccontextmanager
async def alone(work: Hashable) -> AsyncIterator[None]:
    """Wait for any thread that an earlier attempt of this work left running."""
    for thread in [thread for thread, purpose in _threads.copy().items() if purpose == work]:
        with contextlib.suppress(Exception):
            await result_of(thread)
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


async def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_async(fn):
        return await fn(*args, **kwargs)
    return await _awaited(await result_of(_start(functools.partial(fn, *args, **kwargs))))


class Attempts:
    """The attempts of one tool call. A sync function goes on after its timeout, and may yet succeed."""

    def __init__(self) -> None:
        self._left_running: dict[Hashable, Future[Any]] = {}

    async def call(self, key: Hashable, fn: "functools.partial[Any]") -> Any:
        """Like `call`, but the result of a thread that an earlier attempt left running is used if it has one.

        `key` stands for the function and its arguments.
        """
        if is_async(fn.func):
            return await fn()
        if (thread := self._left_running.get(key)) is not None:
            with contextlib.suppress(Exception):
                await result_of(thread)
        if thread is None or thread.exception() is not None:
            thread = self._left_running[key] = _start(fn)
        result = await result_of(thread)
        self._left_running.pop(key, None)
        return await _awaited(result)


def _start(fn: Callable[[], Any]) -> Future[Any]:
    thread = in_thread(fn, name="papayya-call")
    _threads[thread] = _work.get()
    thread.add_done_callback(_threads.pop)
    return thread


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@contextlib.contextmanager
def named_errors() -> Iterator[None]:
    """Turn any foreign exception into an `UnexpectedError`."""
    try:
        yield
    except (RunaError, *PASS_THROUGH):
        raise
    except Exception as error:
        logger.error("An agent's run met an unexpected error", exc_info=error)
        raise UnexpectedError(error) from error
