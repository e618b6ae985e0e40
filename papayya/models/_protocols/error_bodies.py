"""Reads the body of a provider's error, in any of the shapes that providers and gateways send."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from papayya.models._protocols.fields import field

_NESTED = ("error", "errors", "detail", "details", "innererror", "metadata", "raw", "base_resp")
_MESSAGES = ("message", "Message", "msg", "status_msg")
_CODES = ("code", "type", "error_code", "status", "reason")
_STATUS_BY_CODE = {
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 529),
    **dict.fromkeys(("api_error", "server_error"), 500),
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded"), 400),
}


class ErrorBody(NamedTuple):
    message: str = ""
    """The provider's explanation. It leaves out any part of the request that the body quotes."""
    codes: tuple[str, ...] = ()
    status: int | None = None
    """The HTTP status that the body names or implies, for an error that came under status 200."""


def read_error(body: Any) -> ErrorBody:
    """Read a body, given as text or as JSON data."""
    parts = list(_parts(body, 8))
    said = (part if isinstance(part, str) else field(part, name) for part in parts for name in _MESSAGES)
    codes = [
        str(code) for part in parts if isinstance(part, dict) for name in _CODES if (code := part.get(name))
    ]
    statuses = (
        int(c) if len(c) == 3 and c.isdecimal() and "400" <= c < "600" else _STATUS_BY_CODE.get(c)
        for c in codes
    )
    messages = dict.fromkeys(text.strip() for text in said if isinstance(text, str) and text.strip())
    return ErrorBody(" ".join(messages), tuple(codes), next(filter(None, statuses), None))


def has_error(response: Any) -> bool:
    """Whether a response that came under status 200 reports an error, as those of gateways may."""
    response = response[0] if isinstance(response, list) and len(response) == 1 else response
    is_marked = "error" in (field(response, "object"), field(response, "type"))
    return bool(is_marked or field(response, "error") or field(response, "choices", 0, "error"))


def _parts(value: Any, depth: int) -> Iterator[str | dict[str, Any]]:
    """Each text and object that may describe the error, outermost first."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)  # A gateway passes the upstream error on as a string of JSON.
    if isinstance(value, str | dict):
        yield value
    inner = value if isinstance(value, list) else []
    if isinstance(value, dict):
        inner = [*(value.get(name) for name in _NESTED), field(value, "choices", 0, "error")]
    for part in inner[:20] if depth else ():
        yield from _parts(part, depth - 1)
