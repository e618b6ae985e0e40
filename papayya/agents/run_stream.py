"""A run as a stream of events."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from papayya._util.threads import post, resolve
from papayya.models.interface import ConversationItem, StreamDelta

if TYPE_CHECKING:
    from papayya.agents._run.runner import Running
    from papayya.agents.agent import Agent
    from papayya.agents.run_result import Run


@dataclass(frozen=True)
class RawResponsesStreamEvent:
    """A piece of the model's response, as it came."""

    data: StreamDelta
    type: Literal["raw_response_event"] = field(default="raw_response_event")


@dataclass(frozen=True)
class RunItemStreamEvent:
    """`name` is `message_output_created`, `tool_called`, `tool_output` or `message_output_reset`.

    After the last, drop the text since the previous `message_output_created`: that attempt has failed.
    """

    name: str
    item: ConversationItem
    type: Literal["run_item_stream_event"] = field(default="run_item_stream_event")


@dataclass(frozen=True)
class AgentUpdatedStreamEvent:
    """A handoff has switched the agent."""

    new_agent: "Agent"
    type: Literal["agent_updated_stream_event"] = field(default="agent_updated_stream_event")


StreamEvent = RawResponsesStreamEvent | RunItemStreamEvent | AgentUpdatedStreamEvent


class Channel:
    """From the turn loop to the reader."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[tuple[StreamEvent, asyncio.Future[None] | None] | None] = asyncio.Queue()

    def put(self, event: StreamEvent) -> None:
        self.queue.put_nowait((event, None))

    async def hand_over(self, event: StreamEvent) -> None:
        """Wait until the reader has asked for more, so that one who leaves here stops what comes next."""
        read = asyncio.get_running_loop().create_future()
        self.queue.put_nowait((event, read))
        await read


class RunStream:
    """Iterate it with `async for`. Leaving the loop early cancels the run."""

    def __init__(self, running: "Running") -> None:
        self.run: Run | None = None
        """Set once the events are exhausted."""
        self._running: Running | None = running
        self._reader: weakref.ref[_Reader] | None = None

    def __aiter__(self) -> AsyncIterator[StreamEvent]:
        # Only the loop holds the reader, so a `break` drops it, and that cancels the run at once.
        if (reader := self._reader() if self._reader else None) is None:
            reader = _Reader(self)
            self._reader = weakref.ref(reader)
        return reader

    async def aclose(self) -> None:
        """Cancel the run, if it has not ended, and wait until it has."""
        self._running = None
        if self._reader and (reader := self._reader()):
            await reader.aclose()


class _Reader:
    def __init__(self, stream: RunStream) -> None:
        self._stream, self._channel = stream, Channel()
        self._task: asyncio.Task[Run] | None = None
        self._read: asyncio.Future[None] | None = None

    def __aiter__(self) -> "_Reader":
        return self

    async def __anext__(self) -> StreamEvent:
        if (running := self._stream._running) is not None:
            self._stream._running, self._running, queue = None, running, self._channel.queue
            running.begin()
            self._task = asyncio.create_task(running.finish(self._channel))
            self._task.add_done_callback(lambda _: queue.put_nowait(None))
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if self._task is None:
            raise StopAsyncIteration
        if self._read is not None:
            resolve(self._read, None)
        try:
            taken = await self._channel.queue.get()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if taken is None:
            task, self._task = self._task, None
            self._stream.run = task.result() if task else None
            raise StopAsyncIteration
        event, self._read = taken
        return event

    async def aclose(self) -> None:
        if task := self._cancel():
            with contextlib.suppress(Exception):
                await asyncio.wait([task])

    def _cancel(self) -> "asyncio.Task[Run] | None":
        task, self._task = self._task, None
        if task is not None:
            self._running.disown()
            post(task.get_loop(), task.cancel)
        return task

    def __del__(self) -> None:
        self._cancel()
