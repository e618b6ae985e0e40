"""Writes a conversation's replies and tool calls to its item's stream, for other processes to follow.

Each attempt writes what it finds in the records too. The stream leaves out whatever it already has.
"""

from collections.abc import Sequence

from papayya._util.display_text import cut
from papayya._util.threads import result_of
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.tool_step import RequestedCall
from papayya.models._wire.request_cleanup import text_of
from papayya.models.interface import ConversationItem

MAX_OUTPUT_CHARACTERS = 10_000


async def open_stream(conversation: Conversation) -> None:
    attempt = conversation.journal.attempt
    if attempt.on_worker and conversation.span_id is None and (link := attempt.backend.link):
        conversation.stream = await result_of(link.stream())


def write_reply(conversation: Conversation, key: str, message: ConversationItem) -> None:
    if (stream := conversation.stream) is not None:
        stream.set_text(key, text_of(message["content"]))
        for call in message["tool_calls"] or ():
            stream.add_once("tool_call", call["id"], **call["function"], agent=conversation.agent.name)


def write_results(conversation: Conversation, calls: Sequence[RequestedCall]) -> None:
    for call in calls:
        if (stream := conversation.stream) is not None and call.entry is not None:
            output = cut(text_of(call.result_message["content"]), MAX_OUTPUT_CHARACTERS)
            stream.add_once("tool_result", call.id, name=call.name, output=output)
