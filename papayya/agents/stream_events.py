"""The events of a streamed run, and the channel that carries them from the turn loop to the reader."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal

from papayya.models.interface import ConversationItem, StreamDelta


@dataclass(frozen=True)
class RawResponsesStreamEvent:
    """A piece of the model's response, as it arrived. A delegate's responses are not streamed."""

    data: StreamDelta
    """Some text, part of a tool call, or the usage."""
    type: Literal["raw_response_event"] = "raw_response_event"
    """Tells this kind of event from the others."""


@dataclass(frozen=True)
class RunItemStreamEvent:
    """A whole message, tool call or tool result."""

    name: str
    """`"message_output_created"`, `"tool_called"`, `"tool_output"` or `"message_output_reset"`.

    A reset means that a try of the model call broke off. Drop the text of the unfinished message.
    """
    item: ConversationItem
    """The message, the call or the result, in the Chat Completions format."""
    type: Literal["run_item_stream_event"] = "run_item_stream_event"
    """Tells this kind of event from the others."""


@dataclass(frozen=True)
class AgentUpdatedStreamEvent:
    """A handoff has switched the agent."""

    new_agent: Any
    """The `Agent` that now has the conversation."""
    type: Literal["agent_updated_stream_event"] = "agent_updated_stream_event"
    """Tells this kind of event from the others."""


StreamEvent = RawResponsesStreamEvent | RunItemStreamEvent | AgentUpdatedStreamEvent
"""Any event of a `RunStream`. Its `type` says which kind it is."""


class EventChannel(asyncio.Queue[tuple[StreamEvent, asyncio.Future[None] | None] | None]):
    """A queue of events, which ends with `None`. The reader resolves an event's future when it wants more."""

    def send(self, event: StreamEvent) -> None:
        self.put_nowait((event, None))

    async def send_and_wait(self, event: StreamEvent) -> None:
        """Wait until the reader asks for the next event. If it leaves instead, nothing further runs."""
        read = asyncio.get_running_loop().create_future()
        self.put_nowait((event, read))
        await read
