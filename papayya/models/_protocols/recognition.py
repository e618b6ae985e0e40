"""Finds the protocol of a request from its path, and that of a response from its shape."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from papayya.models._protocols import chat, embeddings, gemini, messages, responses
from papayya.models._protocols.fields import label
from papayya.models._protocols.readings import Reply, Shape, WireProtocol

_PROTOCOLS: tuple[WireProtocol, ...] = (chat, responses, messages, gemini, embeddings)
_PATH_ENDINGS = (
    *("/completions", "/responses", "/responses/compact", "/messages", "/embeddings"),
    *("enerateContent", "awPredict", "/invoke", "/invoke-with-response-stream"),
)
_AS_DICT: dict[Shape, Shape] = {"openai": "dict-openai", "anthropic": "dict-anthropic"}


def may_ask_model(path: str) -> bool:
    """Whether a request to this path is worth reading. It is quick, since it runs for every request."""
    return path.rstrip("/").endswith(_PATH_ENDINGS)


def protocol_of(path: str, body: dict[str, Any] | None) -> WireProtocol | None:
    """The protocol of a POST, or `None` if it does not ask a model. `body` is `None` if it is unreadable."""
    return next((each for each in _PROTOCOLS if each.is_request(path, body)), None)


def protocol_at(operation: str) -> WireProtocol:
    """The protocol of a request that can go in a batch, by the end of its path."""
    others: dict[str, WireProtocol] = {
        "/responses": responses,
        "/messages": messages,
        "/embeddings": embeddings,
    }
    return others.get(operation, chat)


def read_reply(response: Any) -> Reply:
    """Read what a step returned, if it is a response from any provider. This never raises."""
    if type(response) in (str, int, float, bool, type(None)):
        return Reply()
    # The order matters, because later shapes are recognised by less.
    for protocol in (gemini, responses, chat, messages):
        if protocol.has_shape(response):
            reply = read_with(protocol, response)
            is_dict = isinstance(response, Mapping)
            return replace(reply, shape=_AS_DICT.get(reply.shape, reply.shape)) if is_dict else reply
    return Reply()


def read_with(protocol: WireProtocol, response: Any) -> Reply:
    """Read a response of this protocol, with its id and its total of tokens, which not every one reports."""
    reply = protocol.read_reply(response)
    total = reply.total_tokens
    if total is None and (reply.prompt_tokens, reply.completion_tokens) != (None, None):
        total = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0)
    id = label(response, "id") or label(response, "responseId") or label(response, "response_id")
    return replace(reply, id=id, total_tokens=total)
