"""Knows the objects that pass between other frameworks and their tools.

A context object holds the whole run, with its random ids and times, so no later attempt would recognise a
call that was given one. What identifies the call is the model's id for it, which comes from a recorded reply.
"""

from collections.abc import Iterable
from typing import Any

from papayya._serialization.arrays import is_instance
from papayya._serialization.identities import describe

_CONTEXTS = {
    "pydantic_ai": ("RunContext", "deps"),
    "agents": ("RunContextWrapper", "context"),
    "langgraph.prebuilt.tool_node": ("ToolRuntime", "context"),
    "langgraph.runtime": ("Runtime", "context"),
}
"""By module, the class and its attribute that holds the user's own data."""
_CONTEXT_NAMES = {name for name, _ in _CONTEXTS.values()}
_UNIQUE_ID_CHARACTERS = 12
_RETRY = "pydantic_ai.exceptions", "ModelRetry"
_FAILURES = ("pydantic_ai.exceptions", "ToolFailed"), ("langchain_core.tools.base", "ToolException")


def is_context(value: Any) -> bool:
    return _own_data(value) is not None


def essentials(value: Any) -> Any:
    """What counts of an argument: all of it, except for the parts that a framework makes up in each run."""
    if (own_data := _own_data(value)) is None:
        return _without_message_ids(value)
    id = str(getattr(value, "tool_call_id", None) or "")
    # Some servers number their calls from 0 in each reply, and Pydantic AI makes up ids for others.
    is_unique = len(id) >= _UNIQUE_ID_CHARACTERS and not id.startswith("pyd_ai_")
    return {"tool_call_id": id} if is_unique else own_data


def state_of(contexts: Iterable[Any]) -> list[Any]:
    """A description of the user's data in these context objects, which differs once that has changed."""
    return [describe(_own_data(context)) for context in contexts]


def is_for_model(error: BaseException) -> bool:
    """Whether a tool raised this exception for its model to read, so that trying again is not wanted."""
    return any(is_instance(error, *named) for named in (_RETRY, *_FAILURES))


def asks_model_again(error: BaseException) -> bool:
    """Whether the exception only asks the model for other arguments, and reports no failure."""
    return is_instance(error, *_RETRY)


def _own_data(value: Any) -> dict[str, Any] | None:
    if not _CONTEXT_NAMES.isdisjoint(base.__name__ for base in type(value).__mro__):
        for module, (name, attribute) in _CONTEXTS.items():
            if is_instance(value, module, name):
                return {attribute: getattr(value, attribute, None)}
    return None


def _without_message_ids(state: Any) -> Any:
    """LangGraph gives a random id to each message in a graph's state."""
    messages = state.get("messages") if type(state) is dict else None
    if not isinstance(messages, list) or not all(
        is_instance(m, "langchain_core.messages", "BaseMessage") for m in messages
    ):
        return state
    return {**state, "messages": [message.model_copy(update={"id": None}) for message in messages]}
