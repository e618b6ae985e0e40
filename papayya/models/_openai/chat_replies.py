"""Reads a chat completion, whole or in chunks, allowing for the ways that servers bend the protocol."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import Any

from papayya.models._openai.chat_requests import EXTRAS
from papayya.models._protocols import chat
from papayya.models._protocols.fields import field
from papayya.models._protocols.readings import is_unfinished
from papayya.models._wire.payloads import raise_if_error
from papayya.models._wire.stream_assembly import BrokenReply, check_size, usage_deltas
from papayya.models.interface import StreamDelta

_THINK, _END_THINK = "<think>", "</think>"


@dataclass
class _Call:
    id: str
    name: str
    pieces: list[str] = dataclass_field(default_factory=list)
    extras: dict[str, Any] = dataclass_field(default_factory=dict)


class ChatReader:
    """Turns the chunks of one response into deltas.

    Text is passed on as it arrives. Tool calls wait for the end, since only then can they be told apart.
    """

    def __init__(self, server: str) -> None:
        self._server = server
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._reasoning: list[str] = []
        self._details: list[Any] = []
        self._buffer = ""
        self._begun = self._skipped_thinking = self._refused = False
        self._has_ended = False
        """The response is whole, or its usage came last, so it has ended even if it gave no reason."""
        self._characters = 0
        self._last = StreamDelta()

    def read(self, chunk: Any, *, whole: bool) -> Iterator[StreamDelta]:
        """Yield the deltas in a chunk. With `whole`, the chunk is the entire response."""
        choice = field(chunk, "choices", 0)
        if whole or field(chunk, "usage") or field(chunk, "x_groq") or field(choice, "usage"):
            yield from usage_deltas(chat.read_reply(chunk))
        raise_if_error(chunk, is_error=field(choice, "finish_reason") == "error")
        if whole and not isinstance(field(chunk, "choices"), list):
            raise BrokenReply(f"the reply is no chat completion, so check the base URL: {str(chunk)[:200]}")
        self._has_ended = whole or (self._characters > 0 and chat.has_only_usage(chunk))
        last = self._last
        last.response_id = last.response_id or _text(field(chunk, "id")) or None
        last.model = last.model or _text(field(chunk, "model")) or None
        if not is_unfinished(last.stop_reason):  # A gateway may follow `length` with a `stop` of its own.
            reason = _text(field(choice, "finish_reason"))
            last.stop_reason = reason or last.stop_reason
        message = field(choice, "delta")
        # Some servers end a stream with the whole message again, and some send only that.
        if whole or not (message or self._characters):
            message = field(choice, "message") or message
        refusal = _text(field(message, "refusal"))
        self._refused = self._refused or bool(refusal)
        self._reasoning.append(reasoning := _text(field(message, "reasoning_content")))
        self._details += _list(field(message, "reasoning_details"))
        calls = _list(field(message, "tool_calls"))
        if not calls and field(message, "function_call"):
            calls = [{"function": field(message, "function_call")}]
        for call in calls:
            self._read_call(call, whole)
        text = _content(field(message, "content")) + refusal
        self._characters += len(text) + len(reasoning) + len(_text(field(message, "reasoning")))
        check_size(self._characters)
        if text := chat.without_thinking(text) if whole else self._visible(text):
            yield StreamDelta(text=text)

    def finish(self) -> Iterator[StreamDelta]:
        """Yield the tool calls and the stop reason. Raises `BrokenReply` if the response had not ended."""
        if self._last.stop_reason is None and not self._has_ended:
            raise BrokenReply("the stream ended before the response did")
        self._last.stop_reason = self._last.stop_reason or "stop"
        if self._buffer.strip() and not self._buffer.lstrip().startswith(_THINK):
            yield StreamDelta(text=self._buffer)
        calls = [(call, text) for call in self._calls for text in _arguments(call.pieces)]
        for index, (call, text) in enumerate(calls):
            yield StreamDelta(None, index, call.id or None, call.name, text)
        said = {"reasoning_content": "".join(self._reasoning), "reasoning_details": self._details}
        extras = {name: value for name, value in said.items() if value}
        if calls and (extras or any(call.extras for call in self._calls)):
            block = {"message": extras, "calls": [call.extras for call, _ in calls]}
            self._last.provider_blocks = [{"type": EXTRAS, "server": self._server, **block}]
        if self._refused:
            self._last.stop_reason = "refusal"
        yield self._last

    def _read_call(self, given: Any, whole: bool) -> None:
        """Add a piece of a tool call to the call that it continues, or start a new call with it."""
        function = field(given, "function") or given
        id, name, index = field(given, "id"), _text(field(function, "name")), field(given, "index")
        id, index = str(id) if isinstance(id, str | int) else "", index if isinstance(index, int) else None
        call = self._by_index.get(index)
        if id and (call is None or call.id != id) and (index is None or not name):
            call = next((each for each in self._calls if each.id == id), call)
        if call is None and not (name or id) and self._calls:
            call = self._calls[-1]
        # The index may be missing or constant, and the id and name may be repeated on every piece.
        other_id = call is not None and id and call.id not in ("", id)
        other_name = call is not None and call.name not in ("", name) and any(call.pieces)
        if call is None or whole or (name and (other_id or other_name)):
            self._calls.append(call := _Call(id, ""))
        self._by_index[index] = call
        call.id = call.id or id
        call.name = name if name.startswith(call.name) else call.name + name
        arguments = field(function, "arguments")
        if arguments is not None:
            call.pieces.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        self._characters += 1 + len(call.pieces[-1] if arguments is not None else name)
        if signature := field(given, "extra_content"):
            call.extras["extra_content"] = signature

    def _visible(self, text: str) -> str:
        """The text to pass on now. A leading `<think>` block is dropped, and half a character is buffered."""
        text, self._buffer = self._buffer + text, ""
        if not self._begun:
            start = text.lstrip()
            if start.startswith(_THINK) and not self._skipped_thinking:
                if _END_THINK not in start:
                    self._buffer = _THINK + start[len(_THINK) :][-len(_END_THINK) :]
                    return ""
                self._skipped_thinking, start = True, start.partition(_END_THINK)[2].lstrip()
            text = start if self._skipped_thinking else text
            if _THINK.startswith(start):
                self._buffer = text
                return ""
            self._begun = True
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._buffer = text[:-1], text[-1]
        return _join_surrogates(text)


def _join_surrogates(text: str) -> str:
    """Join surrogate pairs whose halves arrived in different chunks."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _arguments(pieces: list[str]) -> list[str]:
    """The JSON text of one call's arguments, or of several calls' if the server has run them together."""
    joined = _join_surrogates("".join(pieces)).strip()
    if joined in ("", "null"):
        return ["{}"]
    values = _json_values(joined)
    if not values:  # Each piece may repeat all the earlier ones, or only the last piece may.
        last = next(piece for piece in reversed(pieces) if piece.strip())
        before = "".join(pieces).removesuffix(last)
        repeats = len(pieces) > 1 and (last.startswith(before) or all(map(last.startswith, pieces)))
        return [last if repeats else joined]
    if len(values) == 1 and isinstance(values[0][1], str):  # The arguments were encoded twice.
        values = _json_values(values[0][1].strip()) or values
    is_single = len(values) == 1
    distinct = {json.dumps(value, sort_keys=True): text for text, value in values if value or is_single}
    return list(distinct.values()) or ["{}"]


def _json_values(text: str) -> list[tuple[str, Any]]:
    """Split text into consecutive JSON values, each with its own text. Gives none if any is invalid."""
    found, at = [], 0
    while at < len(text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError):
            return []
        found.append((text[at:end], value))
        at = len(text) - len(text[end:].lstrip())
    return found


def _content(content: Any) -> str:
    parts = (part for part in _list(content) if field(part, "type") in (None, "text", "output_text"))
    return _text(content) or "".join(_text(part) or _text(field(part, "text")) for part in parts)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if isinstance(value, dict) and value else []
