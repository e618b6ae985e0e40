"""`RunStream`, which gives a run as a stream of events."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

from papayya._util.introspection import Generic
from papayya._util.threads import post, resolve
from papayya.agents._run.runner import Runner
from papayya.agents.run_result import Run, TOutput
from papayya.agents.stream_events import EventChannel, StreamEvent


class RunStream(Generic[TOutput]):
    """The events of a run, as `Agent.run_streamed` returns them. Iterate it with `async for`.

    The run starts with the iteration, and leaving the loop early cancels it.
    """

    def __init__(self, running: Callable[[], Runner]) -> None:
        """`running` is called to start the run when the first event is asked for."""
        self.run: Run[TOutput] | None = None
        """How the run ended. It is `None` until the last event has been read."""
        self._start: Callable[[], Runner] | None = running
        self._reader: weakref.ref[_Reader] | None = None

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        # Only the `async for` holds the reader. So a `break` drops it, and its finalizer cancels the run.
        if (reader := self._reader() if self._reader else None) is None:
            reader = _Reader(self)
            self._reader = weakref.ref(reader)
        return reader

    async def aclose(self) -> None:
        """Cancel the run unless it has ended, and wait until it has."""
        self._start = None
        if self._reader and (reader := self._reader()):
            await reader.aclose()


class _Reader(AsyncIterator[StreamEvent]):
    """Starts a stream's run, reads its events, and cancels the run if it is dropped before the end."""

    def __init__(self, stream: RunStream[Any]) -> None:
        self._stream, self._channel = stream, EventChannel()
        self._running: tuple[Runner, asyncio.Task[Run]] | None = None
        self._last_read: asyncio.Future[None] | None = None

    async def __anext__(self) -> StreamEvent:
        if (start := self._stream._start) is not None:
            self._stream._start, channel = None, self._channel  # The callbacks must not refer to `self`.
            runner = start()
            task = asyncio.create_task(runner.finish(channel))
            task.add_done_callback(lambda _: channel.put_nowait(None))
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._running = runner, task
        if self._running is None:
            raise StopAsyncIteration
        if self._last_read is not None:
            resolve(self._last_read, None)
        try:
            received = await self._channel.get()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if received is None:
            running, self._running = self._running, None
            self._stream.run = running[1].result() if running else None
            raise StopAsyncIteration
        event, self._last_read = received
        return event

    async def aclose(self) -> None:
        if task := self._cancel():
            with contextlib.suppress(Exception):
                await asyncio.wait([task])

    def _cancel(self) -> asyncio.Task[Run] | None:
        if self._running is None:
            return None
        (runner, task), self._running = self._running, None
        runner.release_agent()
        post(task.get_loop(), task.cancel)
        return task

    def __del__(self) -> None:
        self._cancel()
