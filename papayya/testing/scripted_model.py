"""A model that says what it is told to."""

import collections
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from papayya.agents import _user_code
from papayya.agents._json_data import as_data, as_text
from papayya.agents.tools.function_tool import FunctionTool
from papayya.errors import UserError
from papayya.models._wire import stream_assembly
from papayya.models.interface import ModelRequest, ModelResponse, StreamDelta, Usage
from papayya.models.prices import set_price

_NAME = "scripted"
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: str


def tool_call(tool: str | FunctionTool, /, **arguments: Any) -> Any:
    """A reply of a `ScriptedModel` that calls the tool. Put several in a list to call them at once."""
    return _Call(tool if isinstance(tool, str) else tool.name, json.dumps(as_data(arguments)))


class ScriptedModel:
    """Gives its replies in order, and keeps what it was asked in `requests`.

    A reply is text, a `tool_call`, a list of calls with or without text, an exception to raise, any other
    value to send as JSON, or a function of the `ModelRequest` that gives one of those. Usage counts a
    token for every four characters. It is free, unless `set_price("scripted", ...)` is called after.
    """

    model = _NAME

    def __init__(self, *replies: Any) -> None:
        self._replies = collections.deque(replies)
        self.requests: list[ModelRequest] = []
        set_price(_NAME, input=0, output=0)

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        self.requests.append(request)
        number = len(self.requests)
        if not self._replies:
            raise UserError(
                f"The ScriptedModel has no reply left for request {number}. Add one to its script."
            )
        reply = self._replies.popleft()
        if callable(reply):
            reply = await _user_code.call(reply, request)
        if isinstance(reply, BaseException):
            raise reply
        has_calls = isinstance(reply, list) and any(isinstance(part, _Call) for part in reply)
        parts = reply if has_calls else [reply]
        calls = [part for part in parts if isinstance(part, _Call)]
        item = stream_assembly.assistant_item(
            "".join(as_text(part) for part in parts if not isinstance(part, _Call)),
            [
                stream_assembly.tool_call(f"call_{number}_{n}", c.name, c.arguments)
                for n, c in enumerate(calls, 1)
            ],
        )
        input, output = (len(json.dumps(text)) // _CHARACTERS_PER_TOKEN for text in (request.messages, item))
        return ModelResponse([item], Usage(1, input, output, input + output))

    async def stream_response(self, request: ModelRequest) -> AsyncIterator[StreamDelta]:
        response = await self.get_response(request)
        [item] = response.output
        for word in re.findall(r"\S+\s*|\s+", item["content"] or ""):
            yield StreamDelta(text=word)
        for index, call in enumerate(item["tool_calls"] or ()):
            yield StreamDelta(
                None, index, call["id"], call["function"]["name"], call["function"]["arguments"]
            )
        yield StreamDelta(usage=response.usage)
