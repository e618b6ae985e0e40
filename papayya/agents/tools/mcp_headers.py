"""The headers of an MCP server over HTTP, some of which may come from the user's functions."""

import asyncio
import contextvars
import inspect
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

from papayya._redaction import credentials
from papayya._util.introspection import signature_of
from papayya.agents import _user_code
from papayya.errors import UserError

Headers = (
    Mapping[str, str | Callable[[], str | Awaitable[str]]]
    | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]
)

RENEWAL_SECONDS = 30

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.A)
_VALUE = re.compile(r"[\t -~]*")


class RenewalFailed(Exception):
    """A function gave no usable headers. The message never quotes what it returned or raised."""


class HeaderSource:
    """The `headers` argument of `MCPServer.http`."""

    def __init__(self, given: Headers | None) -> None:
        """Raises `UserError` if the argument has the wrong form."""
        if not (given is None or isinstance(given, Mapping) or callable(given)):
            raise UserError("MCPServer: headers takes a dict, or a function that returns a dict.")
        self.fixed: dict[str, str] = {}
        self._functions: dict[str | None, Callable[[], Any]] = {}
        """The function for each header. Under `None` is a function that gives all the headers."""
        entries: Mapping[Any, Any] = {None: given} if callable(given) else given or {}
        for name, value in entries.items():
            if callable(value) and (isinstance(name, str) or value is given):
                self._functions[name] = _without_parameters(value)
            elif isinstance(name, str) and isinstance(value, str):
                self.fixed[name] = value
            else:
                kind = type(value).__name__
                raise UserError(f"MCPServer: headers[{name!r}] must be a string or a function, not a {kind}.")
        credentials.hide_named(self.fixed, lasting=True)

    @property
    def functions(self) -> tuple[Hashable, ...]:
        """What tells these functions from others. It is empty if every header is fixed."""
        return tuple((name, _identity(function)) for name, function in self._functions.items())

    async def renew(self) -> dict[str, str]:
        """Call the functions, and return the headers that they give. Raises `RenewalFailed`."""
        # In the caller's context, a step that a function calls would record the credential in an item.
        return await asyncio.create_task(self._renew(), context=contextvars.Context())

    async def _renew(self) -> dict[str, str]:
        found: dict[Any, Any] = {}
        for name, function in self._functions.items():
            try:
                async with asyncio.timeout(RENEWAL_SECONDS) as limit:
                    given = await _user_code.call(function)
            except Exception as error:
                problem = f"took over {RENEWAL_SECONDS} seconds" if limit.expired() else None
                raise RenewalFailed(problem or f"raised {type(error).__name__}") from None
            if name is None and not isinstance(given, Mapping):
                raise RenewalFailed(f"returned a {type(given).__name__} in place of a dict")
            found |= given if name is None else {name: given}
        if not all(isinstance(part, str) for header in found.items() for part in header):
            raise RenewalFailed("returned a header that is not a string")
        headers = {name: value.strip() for name, value in found.items()}
        # The HTTP client would refuse these too, but with an error that quotes them.
        if not all(_NAME.fullmatch(name) and _VALUE.fullmatch(value) for name, value in headers.items()):
            raise RenewalFailed("returned a header with a character that HTTP does not allow")
        credentials.hide(*map(_secret_in, headers.values()))
        return headers


def _without_parameters(function: Callable[..., Any]) -> Callable[[], Any]:
    try:
        signature_of(function).bind()
    except TypeError:
        raise UserError("MCPServer: a function in headers must need no arguments.") from None
    return function


def _identity(function: Callable[[], Any]) -> Hashable:
    """Each read of a method makes a new object, so a method is known by its instance and its function."""
    return (id(function.__self__), id(function.__func__)) if inspect.ismethod(function) else id(function)


def _secret_in(value: str) -> str:
    """Return the token of a value such as `Bearer <token>`, and any other value whole."""
    words = value.split()
    return words[1] if len(words) == 2 and words[0].isalpha() else value
