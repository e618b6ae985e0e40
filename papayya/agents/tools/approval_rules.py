"""`@approval`, which decides from a tool call's arguments whether a person must approve the call."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import pydantic
import pydantic_core

from papayya._util.introspection import hints_of, name_of, signature_of
from papayya.agents import _user_code
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.tools.parameters import injected, portable
from papayya.errors import UserError


class ApprovalRule:
    """A predicate over a tool call's arguments, as `@approval` returns it."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise UserError(f"@approval goes above a function, not {func!r}.")
        self._func, self._hints = func, hints_of(func)
        self.name = name_of(func) or "<lambda>"
        parameters = signature_of(func).parameters.values()
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    @property
    def _injected(self) -> dict[str, str | None]:
        """For each named parameter, what papayya passes, or `None` if it is one of the call's arguments."""
        return {p.name: injected(p.name, self._hints.get(p.name, p.annotation)) for p in self._named}

    def missing_from(self, arguments: Collection[str]) -> list[str]:
        """Return the predicate's required parameters that arguments with these names cannot fill."""
        needed = (each.name for each in self._named if each.default is each.empty)
        return [name for name in needed if name not in arguments and not self._injected[name]]

    async def applies(self, arguments: dict[str, Any], ctx: RunContext[Any], call_id: str) -> bool:
        """Return whether a call with these arguments needs approval."""
        # One rule covers all of an MCP server's tools. If it cannot judge this tool, a person must.
        if self.missing_from(arguments):
            return True
        named = self._injected
        given = {n: self._convert(n, v) for n, v in arguments.items() if n in named or self._takes_all}
        given |= {name: ctx if what == "ctx" else call_id for name, what in named.items() if what}
        return bool(await _user_code.call(self._func, **given))

    def _convert(self, name: str, value: Any) -> Any:
        """Give an argument the type of the predicate's annotation. Without one, an object becomes a dict."""
        if isinstance(value, dict | list | pydantic.BaseModel) or dataclasses.is_dataclass(value):
            value = pydantic_core.to_jsonable_python(value, fallback=str)
        if value is None or name not in self._hints:
            return value
        return pydantic.TypeAdapter(portable(self._hints[name])).validate_python(value)


def approval(func: Callable[..., Any]) -> ApprovalRule:
    """Make a predicate into a value for `needs_approval`, so that only some calls wait for a person.

    Args:
        func: A sync or async function that returns `True` if a person must decide. Its parameters are
            filled by name from the call's arguments. It may also ask for `ctx` and `call_id`.

    Raises:
        UserError: `func` is not callable.

    Example:
        @approval
        def is_large(amount: int) -> bool:
            return amount > 100

        @tool(needs_approval=is_large)
        def refund(order: int, amount: int) -> str: ...
    """
    return ApprovalRule(func)
