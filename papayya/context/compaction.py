"""Shortens a conversation, and repairs what is left so that providers accept it."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

from papayya.models.interface import ConversationItem

DEFAULT_COMPACTION_TOKENS = 200_000
"""`default_compactor` shortens the conversation when a model call uses more tokens than this."""

Compactor = Callable[[list[ConversationItem], int], list[ConversationItem] | None]
"""A function that shortens a conversation, for an agent's `compact` setting.

It takes the messages and the total tokens of the latest model call. It returns the messages to keep, or
`None` to keep them all.
"""


def default_compactor(items: list[ConversationItem], usage_tokens: int) -> list[ConversationItem] | None:
    """Drop everything before the latest user message, once a call exceeds `DEFAULT_COMPACTION_TOKENS`.

    This is the compactor that `compact=True` selects. An agent also applies it sooner, once a call fills
    three quarters of its model's context window.

    Args:
        items: The conversation, oldest message first.
        usage_tokens: The total tokens of the latest model call.

    Returns:
        The messages to keep, or `None` if nothing is dropped.
    """
    if usage_tokens <= DEFAULT_COMPACTION_TOKENS:
        return None
    latest = max((n for n, item in enumerate(items) if item.get("role") == "user"), default=0)
    return items[latest:] if latest else None


def repair_tool_pairs(
    kept: Sequence[ConversationItem], whole: Sequence[ConversationItem] = ()
) -> list[ConversationItem]:
    """Pair every tool result in `kept` with its call, as providers require.

    A call whose result was removed is dropped. A result whose call was removed gets the call back from
    `whole`, the conversation before compaction.
    """
    callers: dict[object, ConversationItem] = {}
    answered: dict[str, set[str]] = collections.defaultdict(set)
    for caller, results in _with_results(whole):
        for result in results if caller else ():  # Ids may repeat from one run to the next.
            callers[result.get("tool_call_id")] = callers[repr(result)] = caller or {}
            answered[_call_for(result, caller)].add(repr(result))

    def belongs(result: ConversationItem, head: ConversationItem | None) -> bool:
        call = _call_for(result, head)
        is_edited = call not in answered or repr(result) not in callers
        return bool(call) and (is_edited or repr(result) in answered[call])

    repaired: list[ConversationItem] = []
    for head, results in _with_results(kept):
        own = [result for result in results if belongs(result, head)]
        repaired += _paired(head, own) if head else ()
        strays = (result for result in results if not belongs(result, head))
        for caller, alike in itertools.groupby(
            strays, lambda result: callers.get(repr(result)) or callers.get(result.get("tool_call_id"))
        ):
            repaired += _paired({**caller, "content": None}, list(alike)) if caller else ()
    return repaired


def _with_results(
    items: Sequence[ConversationItem],
) -> Iterator[tuple[ConversationItem | None, list[ConversationItem]]]:
    """Each message that is not a tool result, with the tool results that follow it."""
    head: ConversationItem | None = None
    results: list[ConversationItem] = []
    for item in items:
        if item.get("role") == "tool":
            results.append(item)
        else:
            yield head, results
            head, results = item, []
    yield head, results


def _call_for(result: ConversationItem, message: ConversationItem | None) -> str:
    """The `repr` of the message's call that has the result's id, or an empty string if it has none."""
    calls = (message or {}).get("tool_calls") or ()
    return next((repr(call) for call in calls if call.get("id") == result.get("tool_call_id")), "")


def _ids_in(message: ConversationItem | None) -> list[str]:
    return [call.get("id") for call in (message or {}).get("tool_calls") or ()]


def _paired(message: ConversationItem, results: list[ConversationItem]) -> list[ConversationItem]:
    """The message and its results, less any unanswered call. Nothing, if that leaves the message empty."""
    if not (ids := _ids_in(message)):
        return [message]
    answers = {result["tool_call_id"]: result for result in results if result["tool_call_id"] in ids}
    calls = [call for call in message["tool_calls"] if call.get("id") in answers]
    if not (calls or message.get("content")):
        return []
    caller = message if len(calls) == len(ids) else {**message, "tool_calls": calls or None}
    return [caller, *answers.values()]
