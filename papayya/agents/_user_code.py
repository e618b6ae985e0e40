"""Calls the user's functions, sync or async, without blocking the event loop.

A sync function runs in a thread. A timeout or a cancellation ends only the wait for that thread, which
keeps running, so this module also keeps a second try from running beside the first.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any

from papayya import errors
from papayya._util.introspection import is_async
from papayya._util.log import logger
from papayya._util.threads import AwaitableFuture, in_thread, set_within
from papayya.errors import CreditExhausted, ItemCancelled, OperatorError, StepLimitExceeded, WorkloadPaused

ITEM_ERRORS = (OperatorError, WorkloadPaused, CreditExhausted, ItemCancelled, StepLimitExceeded)
"""The exceptions that concern the whole item. They are never wrapped, or shown to a model as a result."""

_current_call: contextvars.ContextVar[Hashable] = contextvars.ContextVar("papayya_call", default=None)
_threads: dict[AwaitableFuture[Any], Hashable] = {}
"""The threads that are running, each with the tool call that started it."""


@contextlib.asynccontextmanager
async def after_earlier_threads(tool_call: Hashable) -> AsyncIterator[None]:
    """Wait for any thread that this tool call left running, in an earlier try or attempt. Then enter."""
    for thread in [thread for thread, owner in _threads.copy().items() if owner == tool_call]:
        with contextlib.suppress(Exception):
            await thread
    with set_within(_current_call, tool_call):
        yield


async def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one in a thread of its own."""
    if is_async(fn):
        return await fn(*args, **kwargs)
    return await _awaited(await _start(functools.partial(fn, *args, **kwargs)))


class ToolTries:
    """The tries of one tool call. A sync function that timed out may yet succeed, and must not run again."""

    def __init__(self) -> None:
        self._left_running: dict[Hashable, AwaitableFuture[Any]] = {}

    async def call(self, key: Hashable, fn: functools.partial[Any]) -> Any:
        """Call `fn`, unless the thread of an earlier try goes on to return a result.

        `key` identifies the function and its arguments.
        """
        if is_async(fn.func):
            return await fn()
        if (thread := self._left_running.get(key)) is not None:
            with contextlib.suppress(Exception):
                await thread
        if thread is None or thread.exception() is not None:
            thread = self._left_running[key] = _start(fn)
        result = await thread
        self._left_running.pop(key, None)
        return await _awaited(result)


def _start(fn: Callable[[], Any]) -> AwaitableFuture[Any]:
    thread = in_thread(fn, name="papayya-call")
    _threads[thread] = _current_call.get()
    thread.add_done_callback(lambda _: _threads.pop(thread))
    return thread


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@contextlib.contextmanager
def wrap_errors() -> Iterator[None]:
    """Log any exception that is not papayya's own, and raise it as an `UnexpectedError`."""
    try:
        yield
    except (errors.RunaError, *ITEM_ERRORS):
        raise
    except Exception as error:
        logger.error("An agent's run met an unexpected error", exc_info=error)
        raise errors.UnexpectedError(error) from error
