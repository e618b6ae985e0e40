"""Background event loops, and futures that cross between threads."""

import asyncio
import contextlib
import contextvars
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from papayya._util.log import logger

T = TypeVar("T")


_tasks: set[asyncio.Task[Any]] = set()


class AwaitableFuture(Future[T]):
    """A thread's future that a coroutine can also await. Cancelling the wait leaves the future alone."""

    def __await__(self) -> Generator[Any, None, T]:
        return result_of(self).__await__()


class BackgroundLoop:
    """An event loop on a daemon thread. By default, its work sees none of the caller's context variables."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        while True:
            # These escape from the loop when a task raises them, but the other tasks must go on.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, T], *, with_context: bool = False) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop) if with_context else submit(self.loop, work)

    async def call(self, work: Coroutine[Any, Any, T], *, with_context: bool = False) -> T:
        """Await the work from any loop. Cancelling the wait cancels it."""
        future = self.submit(work, with_context=with_context)
        try:
            return await result_of(future)
        finally:
            future.cancel()

    async def relay(self, source: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        """Run the generator on this loop, in the caller's context, and yield its values on any loop."""
        reader = asyncio.get_running_loop()
        queue: asyncio.Queue[list[T]] = asyncio.Queue()

        async def pump() -> None:
            async with contextlib.aclosing(source):
                async for value in source:
                    post(reader, queue.put_nowait, [value])

        pumping = self.submit(pump(), with_context=True)
        pumping.add_done_callback(lambda _: post(reader, queue.put_nowait, []))
        try:
            while taken := await queue.get():
                yield taken[0]
            pumping.result()
        finally:
            pumping.cancel()


_shared: dict[tuple[int, str], BackgroundLoop] = {}


def shared_loop(name: str) -> BackgroundLoop:
    """This process's loop of that name. A forked child gets its own."""
    key = os.getpid(), name
    # Two threads may both build one, but only the first is ever used.
    return _shared.get(key) or _shared.setdefault(key, BackgroundLoop(name))


def io_loop() -> BackgroundLoop:
    """The loop for connections to providers and MCP servers, so that every thread can share them."""
    return shared_loop("papayya-io")


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Call back on `loop` from any thread, in an empty context. A closed loop is ignored."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())


def submit(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run the work on `loop` from any thread, in an empty context."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop)


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody awaits. Its failure is logged."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("A background task failed", exc_info=error)


def done(value: T) -> AwaitableFuture[T]:
    """A future that already has this result."""
    future: AwaitableFuture[T] = AwaitableFuture()
    future.set_result(value)
    return future


def resolve(future: Future[T] | asyncio.Future[T], value: T) -> None:
    """Give a future its result, unless it has one."""
    with contextlib.suppress(InvalidStateError, asyncio.InvalidStateError):
        future.set_result(value)


async def result_of(future: Future[T]) -> T:
    """Await a thread's future. Unlike `asyncio.wrap_future`, cancelling the wait leaves it alone."""
    if not future.done():
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        future.add_done_callback(lambda _: post(loop, resolve, woken, None))
        await woken
    return future.result()


def in_thread(fn: Callable[[], T], *, name: str) -> AwaitableFuture[T]:
    """Run `fn` on a new daemon thread, with the caller's context variables."""
    future: AwaitableFuture[T] = AwaitableFuture()

    def run() -> None:
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name=name, daemon=True).start()
    return future


def program_context() -> contextvars.Context:
    """A copy of the current context, without the variables that belong to papayya or to Temporal's SDK."""
    context = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if not (variable.name.startswith("papayya") or type(value).__module__.startswith("temporalio.")):
            context.run(variable.set, value)
    return context


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@contextlib.contextmanager
def set_within(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value until the block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
