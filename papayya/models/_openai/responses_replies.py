"""Turns a response of the Responses API, whole or as events, into deltas."""

from collections.abc import Iterator
from typing import Any

from papayya.models._openai.responses_requests import LAYOUT
from papayya.models._protocols import responses
from papayya.models._protocols.fields import field, has_list, items, label
from papayya.models._wire.payloads import raise_if_error
from papayya.models._wire.reply_layout import Slot
from papayya.models._wire.stream_assembly import BrokenReply, check_size, usage_deltas
from papayya.models.interface import StreamDelta


class ResponsesReader:
    """Text is passed on as it arrives. Everything else is taken from the finished items."""

    def __init__(self, server: str, model: str) -> None:
        self._source = {"server": server, "model": model}
        self._events: list[Any] = []
        self._commentary: set[Any] = set()
        self._sent = self._characters = 0

    def read(self, event: Any, *, whole: bool) -> Iterator[StreamDelta]:
        """Yield the deltas in an event. With `whole`, the event is the entire response."""
        response = event if whole else field(event, "response")
        yield from usage_deltas(responses.read_reply(response))
        raise_if_error(event)
        raise_if_error(response, is_error=label(response, "status") == "failed")
        if whole and not has_list(event, "output"):
            raise BrokenReply(f"the reply is no response, so check the base URL: {str(event)[:200]}")
        kind, text = "response.completed" if whole else label(event, "type"), label(event, "delta") or ""
        self._characters += 1 + len(text)
        check_size(self._characters)
        if label(event, "item", "phase") == "commentary":
            self._commentary.add(field(event, "output_index"))
        if kind == "response.output_text.delta" and field(event, "output_index") not in self._commentary:
            self._sent += len(text)
            yield StreamDelta(text=text)
        elif not text:
            self._events.append({"type": kind, "response": response} if whole else event)

    def finish(self) -> Iterator[StreamDelta]:
        """Yield the tool calls and the stop reason. Raises `BrokenReply` if the response had not ended."""
        if not any(map(responses.ends_reply, self._events)):
            raise BrokenReply("the stream ended before the response did")
        response = responses.assemble(self._events)
        reply, output = responses.read_reply(response), items(response, "output")
        calls = [item for item in output if label(item, "type") == "function_call"]
        # Commentary says what the model is about to do. It is no part of an answer that follows it.
        messages = [item for item in output if label(item, "type") == "message"]
        answers = [item for item in messages if label(item, "phase") != "commentary"] or messages
        if rest := "".join(map(_text, answers))[self._sent :]:
            yield StreamDelta(text=rest)
        for index, call in enumerate(calls):
            yield StreamDelta(
                None, index, label(call, "call_id"), label(call, "name"), label(call, "arguments")
            )
        slots = [_slot(item, is_answer=item in answers) for item in output]
        while slots and label(slots[-1], "item", "type") == "reasoning":  # The API refuses it at the end.
            slots.pop()
        is_sendable = all(
            item.get("encrypted_content") for item in output if label(item, "type") == "reasoning"
        )
        yield StreamDelta(
            provider_blocks=[{"type": LAYOUT, **self._source, "slots": slots}] if is_sendable else None,
            response_id=label(response, "id"),
            model=reply.model,
            stop_reason="refusal" if reply.refused else reply.stop_reason,
        )


def _text(message: Any) -> str:
    return responses.read_reply({"output": [message]}).text


def _slot(item: dict[str, Any], *, is_answer: bool) -> Slot:
    kept = {name: part for name, part in item.items() if part is not None}
    if is_answer:
        return {"text": len(_text(item)), "item": {name: kept[name] for name in kept if name != "content"}}
    if label(item, "type") == "function_call":
        return {"call": True, "item": {name: kept[name] for name in kept if name != "arguments"}}
    return {"item": kept}
