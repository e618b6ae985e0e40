"""`ScriptedModel`, which gives the replies that a test wrote for it."""

import collections
import json
import re
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from papayya.agents import _user_code
from papayya.agents._json_data import as_data, as_text
from papayya.agents.tools.function_tool import FunctionTool
from papayya.errors import UserError
from papayya.models._wire import stream_assembly
from papayya.models.interface import ModelRequest, ModelResponse, StreamDelta, Usage
from papayya.models.prices import set_price

_NAME = "scripted"
_CHARACTERS_PER_TOKEN = 4


class _Call(NamedTuple):
    name: str
    arguments: str


def tool_call(tool: str | FunctionTool, /, **arguments: Any) -> Any:
    """Make a reply for a `ScriptedModel` that calls a tool. Put several in a list to call them at once.

    Args:
        tool: The tool, or its name. A handoff's name is like `"transfer_to_billing"`.
        **arguments: The call's arguments.
    """
    return _Call(tool if isinstance(tool, str) else tool.name, json.dumps(as_data(arguments)))


class ScriptedModel:
    """A model that gives the replies of a script in order, and keeps the requests that it gets.

    Its usage counts one token for every four characters. It costs nothing, unless you call
    `set_price("scripted", ...)` after constructing it.

    Args:
        *replies: Each is text, a `tool_call`, a list of calls with or without text, an exception to raise,
            any other value to send as JSON, or a function of the `ModelRequest` that returns one of those.

    Example:
        model = ScriptedModel(tool_call(find_order, order=7), "It has shipped.")
        with offline(model):
            assert Support().run_sync("Where is order 7?").output == "It has shipped."
    """

    model = _NAME
    """The name under which its calls are recorded and priced."""

    def __init__(self, *replies: Any) -> None:
        self._replies = collections.deque(replies)
        self.requests: list[ModelRequest] = []
        """The requests so far, oldest first."""
        set_price(_NAME, input=0, output=0)

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        """Return the script's next reply. Raises `UserError` if none is left."""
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
        made = [stream_assembly.tool_call(f"call_{number}_{n}", *call) for n, call in enumerate(calls, 1)]
        said = "".join(as_text(part) for part in parts if not isinstance(part, _Call))
        item = stream_assembly.assistant_item(said, made)
        input, output = (len(json.dumps(text)) // _CHARACTERS_PER_TOKEN for text in (request.messages, item))
        return ModelResponse([item], Usage(1, input, output, input + output))

    async def stream_response(self, request: ModelRequest) -> AsyncIterator[StreamDelta]:
        """Yield the script's next reply: its text word by word, then its calls, then its usage."""
        response = await self.get_response(request)
        [item] = response.output
        for word in re.findall(r"\S+\s*|\s+", item["content"] or ""):
            yield StreamDelta(text=word)
        for index, call in enumerate(item["tool_calls"] or ()):
            function = call["function"]
            yield StreamDelta(None, index, call["id"], function["name"], function["arguments"])
        yield StreamDelta(usage=response.usage)
