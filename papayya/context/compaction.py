"""Shortens a conversation, and keeps what is left fit to send."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

from papayya.models.interface import ConversationItem

DEFAULT_COMPACTION_TOKENS = 200_000

Compactor = Callable[[list[ConversationItem], int], list[ConversationItem] | None]
"""Takes the messages and the newest model call's tokens. Gives the messages to keep, or `None` for all."""


def default_compactor(items: list[ConversationItem], usage_tokens: int) -> list[ConversationItem] | None:
    """Above `DEFAULT_COMPACTION_TOKENS`, drop everything before the latest user message."""
    if usage_tokens <= DEFAULT_COMPACTION_TOKENS:
        return None
    latest = max((n for n, item in enumerate(items) if item.get("role") == "user"), default=0)
    return items[latest:] if latest else None


def repair_tool_pairs(
    kept: Sequence[ConversationItem], whole: Sequence[ConversationItem] = ()
) -> list[ConversationItem]:
    """Pair every tool result with its call, as providers insist.

    A call whose result has gone is dropped. A result whose call has gone gets it back from `whole`.
    """
    callers: dict[object, ConversationItem] = {}
    answered: dict[str, set[str]] = collections.defaultdict(set)
    for caller, results in _exchanges(whole):
        for result in results if caller else ():  # Ids may repeat from one run to the next.
            callers[result.get("tool_call_id")] = callers[repr(result)] = caller or {}
            answered[_call_for(result, caller)].add(repr(result))

    def belongs(result: ConversationItem, head: ConversationItem | None) -> bool:
        call = _call_for(result, head)
        is_edited = call not in answered or repr(result) not in callers
        return bool(call) and (is_edited or repr(result) in answered[call])

    mended: list[ConversationItem] = []
    for head, results in _exchanges(kept):
        own = [result for result in results if belongs(result, head)]
        mended += _paired(head, own) if head else ()
        strays = (result for result in results if not belongs(result, head))
        for caller, alike in itertools.groupby(
            strays, lambda result: callers.get(repr(result)) or callers.get(result.get("tool_call_id"))
        ):
            mended += _paired({**caller, "content": None}, list(alike)) if caller else ()
    return mended


def _exchanges(
    items: Sequence[ConversationItem],
) -> Iterator[tuple[ConversationItem | None, list[ConversationItem]]]:
    """Each message that is no tool's result, with the results that follow it."""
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
    calls = (message or {}).get("tool_calls") or ()
    return next((repr(call) for call in calls if call.get("id") == result.get("tool_call_id")), "")


def _ids_in(message: ConversationItem | None) -> list[str]:
    return [call.get("id") for call in (message or {}).get("tool_calls") or ()]


def _paired(message: ConversationItem, results: list[ConversationItem]) -> list[ConversationItem]:
    if not (ids := _ids_in(message)):
        return [message]
    answers = {result["tool_call_id"]: result for result in results if result["tool_call_id"] in ids}
    calls = [call for call in message["tool_calls"] if call.get("id") in answers]
    if not (calls or message.get("content")):
        return []
    return [
        message if len(calls) == len(ids) else {**message, "tool_calls": calls or None},
        *answers.values(),
    ]
