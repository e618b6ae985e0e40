"""Builds a response from its deltas, and converts responses to and from the form that steps store."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from papayya.errors import ModelBehaviorError
from papayya.models._protocols.readings import Reply, is_unfinished
from papayya.models._protocols.recognition import read_reply
from papayya.models.interface import ConversationItem, ModelResponse, StreamDelta, Usage, usage_of
from papayya.models.prices import has_price

MAX_REPLY_CHARACTERS = 16 * 2**20


class BrokenReply(Exception):
    """A response that ended early, or that reported an error after a good status. A retry may help."""

    def __init__(self, message: str, status_code: int | None = None, body: Any = None) -> None:
        super().__init__(message)
        self.status_code, self.body = status_code, body


def check_size(characters: int) -> None:
    """Raise `ModelBehaviorError` if a response has grown so long that it is unlikely ever to end."""
    if characters > MAX_REPLY_CHARACTERS:
        raise ModelBehaviorError(
            f"The model's response passed {MAX_REPLY_CHARACTERS:,} characters without ending. "
            "Set ModelSettings(max_tokens=...)."
        )


class ResponseBuilder:
    """Adds up deltas into a `ModelResponse`."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._calls: dict[int, tuple[dict[str, Any], list[str]]] = {}
        self._blocks: list[dict[str, Any]] = []
        self._response = ModelResponse([], Usage())
        self._characters = 0

    def add(self, delta: StreamDelta) -> None:
        self._characters += 1 + len(delta.text or "") + len(delta.tool_call_arguments or "")
        check_size(self._characters)
        self._text.append(delta.text or "")
        if delta.tool_call_id or delta.tool_call_name or delta.tool_call_arguments:
            call, arguments = self._calls.setdefault(delta.tool_call_index or 0, ({}, []))
            call["id"] = call.get("id") or delta.tool_call_id
            call["name"] = call.get("name") or delta.tool_call_name
            arguments.append(delta.tool_call_arguments or "")
        self._blocks += delta.provider_blocks or ()
        for name in ("usage", "response_id", "model"):
            if (value := getattr(delta, name)) is not None:
                setattr(self._response, name, value)
        if delta.stop_reason is not None and not is_unfinished(self._response.stop_reason):
            self._response.stop_reason = delta.stop_reason

    @property
    def response(self) -> ModelResponse:
        """The response, as far as it has arrived."""
        in_order = (self._calls[index] for index in sorted(self._calls))
        calls = [tool_call(call["id"], call["name"], "".join(arguments)) for call, arguments in in_order]
        self._response.output = [assistant_item("".join(self._text), calls, self._blocks)]
        return self._response


async def collect(deltas: AsyncGenerator[StreamDelta, None]) -> ModelResponse:
    builder = ResponseBuilder()
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            builder.add(delta)
    return builder.response


def tool_call(id: str | None, name: str | None, arguments: str) -> dict[str, Any]:
    return {"id": id or "", "type": "function", "function": {"name": name or "", "arguments": arguments}}


def assistant_item(text: str | None, calls: list[dict[str, Any]], blocks: Any = None) -> ConversationItem:
    item: ConversationItem = {"role": "assistant", "content": text or None, "tool_calls": calls or None}
    return {**item, "provider_blocks": blocks} if blocks else item


def as_completion(response: ModelResponse, asked_for: str) -> dict[str, Any]:
    """The response as a chat completion, which is how an LLM step's result is read and priced."""
    usage, model = response.usage, response.model or asked_for
    # A deployment or a gateway may answer under another name. Use the name that has a price.
    if model != asked_for and not has_price(model) and has_price(asked_for):
        model = asked_for
    choice = {"message": next(iter(response.output), {}), "finish_reason": response.stop_reason}
    completion: dict[str, Any] = {"id": response.response_id, "model": model, "choices": [choice]}
    if total := usage.total_tokens or usage.input_tokens + usage.output_tokens:
        completion["usage"] = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": total,
            "prompt_tokens_details": dict(vars(usage.input_tokens_details)),
        }
        if reasoning := usage.output_tokens_details.reasoning_tokens:
            completion["usage"]["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return completion


def as_response(completion: dict[str, Any]) -> ModelResponse:
    """The inverse of `as_completion`."""
    [choice] = completion["choices"]
    usage, model, reason = usage_in(completion), completion["model"], choice["finish_reason"]
    return ModelResponse([choice["message"]], usage, completion["id"], model=model, stop_reason=reason)


def usage_in(completion: dict[str, Any]) -> Usage:
    """The usage that a stored chat completion reports."""
    return usage_from(read_reply(completion), completion.get("requests", 1))


def usage_from(reply: Reply, requests: int = 1) -> Usage:
    """What a reply used, with cached and reasoning tokens counted in, whatever its provider's habit."""
    input, output = reply.input_tokens, reply.output_tokens
    details = reply.cache_read_tokens, reply.cache_write_tokens, reply.reasoning_tokens
    return usage_of([requests, input, output, max(input + output, reply.total_tokens or 0), *details])


def usage_deltas(reply: Reply) -> list[StreamDelta]:
    """A delta with the reply's usage, if it reports any."""
    has_usage = reply.input_tokens or reply.output_tokens
    return [StreamDelta(usage=usage_from(reply), model=reply.model)] if has_usage else []
