"""Notes which agent gave a turn's answer, and starts the next turn with that agent.

The name is a key of the answer's message. So it goes wherever the conversation goes, whether that is a
session of any class, an instance's history or an item's input, and it is deleted with the messages.
"""

from collections.abc import Sequence

from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, returning
from papayya.agents.stream_events import AgentUpdatedStreamEvent
from papayya.agents.subagents import find_agent, find_by_handoffs
from papayya.models.interface import ConversationItem

KEY = "last_agent"


async def choose_starting_agent(conversation: Conversation, *, records_only: bool) -> None:
    """Give the run's own conversation to the agent that is to continue it.

    The choice is recorded, because another turn may be saved before a later attempt reads the session.
    """
    journal, first = conversation.journal, conversation.first_agent
    if entry := journal.find(key := key_for(conversation.key, "starting agent")):
        conversation.switch_to(find_agent(first, journal.result(entry)), conversation.key)
    elif first.continue_with_last_agent and not records_only:
        agent = find_by_handoffs(first, named_in(conversation.items[: conversation.start])) or first
        conversation.switch_to(agent, conversation.key)
        await journal.internal_step(key, conversation.place, "starting_agent", returning(agent.name))
        if agent is not first and conversation.channel is not None:
            await conversation.channel.send_and_wait(AgentUpdatedStreamEvent(agent))


def name_in_answer(conversation: Conversation) -> None:
    """Put the current agent's name on the answer, and on the last message that compaction has kept."""
    if conversation.first_agent.continue_with_last_agent:
        for items in filter(None, (conversation.items, conversation.compacted_history)):
            items[-1] = {**items[-1], KEY: conversation.agent.name}


def named_in(items: Sequence[ConversationItem]) -> object:
    """Return the name on the latest answer. If that answer has none, an earlier name no longer counts."""
    answers = (item for item in reversed(items) if KEY in item or item.get("role") == "assistant")
    return next(answers, {}).get(KEY)


def without_names(items: Sequence[ConversationItem]) -> list[ConversationItem]:
    """Return the messages as a model gets them, since providers refuse a key that they do not know."""
    return [{key: item[key] for key in item if key != KEY} if KEY in item else item for item in items]
