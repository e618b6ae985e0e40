"""The event loops on which `map` runs async functions for a sync caller.

A loop is kept for the next call. An async client, such as a framework's, holds connections that belong to a
loop. On another loop it would send a request, pay for it, and then fail to read the reply.
"""

import asyncio
import atexit
import collections
import contextlib
import contextvars
import os
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from papayya._util.threads import in_thread, running_loop

_idle: dict[int, list[asyncio.Runner]] = collections.defaultdict(list)
"""By process id, since a forked child cannot use its parent's loops."""


@contextlib.contextmanager
def borrowed_loop(stop: Callable[[], None]) -> Iterator[Callable[[Coroutine[Any, Any, Any]], Any]]:
    """Give a function that runs a coroutine to its end. The block's end cancels any task that is left.

    If a loop is already running, as in a notebook, the coroutine gets a thread. An interruption cannot reach
    it there, so `stop` is called, and must make the coroutine end.
    """
    idle, runner = _idle[os.getpid()], None

    def run(work: Coroutine[Any, Any, Any]) -> Any:
        nonlocal runner
        if runner is None:
            try:
                runner = idle.pop()
            except IndexError:
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        own, context = runner, contextvars.copy_context()
        if running_loop() is None:
            return own.run(work, context=context)
        running = in_thread(lambda: own.run(work, context=context), name="papayya-map")
        try:
            return running.result()
        except KeyboardInterrupt:
            stop()
            running.exception()
            raise

    try:
        yield run
    finally:
        if runner is not None and not runner.get_loop().is_running():  # Ctrl-C can leave it to its thread.
            run(_cancel_other_tasks())
            idle.append(runner)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@atexit.register
def _close_idle_loops() -> None:
    for runner in _idle.pop(os.getpid(), ()):
        runner.get_loop().close()
