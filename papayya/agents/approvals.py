"""Says which tool calls need a person, and describes those that wait for one."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pydantic
import pydantic_core

from papayya._util.introspection import hints_of, name_of, signature_of
from papayya.agents import _user_code
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.tools.parameters import injected
from papayya.errors import UserError, WorkloadPaused

if TYPE_CHECKING:
    from papayya.agents.agent import Agent


class ApprovalRule:
    """What `approval` returns."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise UserError(f"@approval goes above a function, not {func!r}.")
        self._func, self._hints = func, hints_of(func)
        self.name = name_of(func) or "<lambda>"
        parameters = signature_of(func).parameters.values()
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._named = [
            each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ]

    def missing_from(self, arguments: Collection[str]) -> list[str]:
        """Its parameters that these arguments cannot fill."""
        needed = (each.name for each in self._named if each.default is each.empty)
        return [
            name for name in needed if name not in arguments and not injected(name, self._hints.get(name))
        ]

    async def applies(self, arguments: dict[str, Any], ctx: RunContext[Any], call_id: str) -> bool:
        if self.missing_from(arguments):  # An MCP server's tools differ, and the doubtful case is to ask.
            return True
        names = {each.name for each in self._named}
        given = {n: self._convert(n, v) for n, v in arguments.items() if n in names or self._takes_all}
        for name in names:
            if what := injected(name, self._hints.get(name)):
                given[name] = ctx if what == "ctx" else call_id
        return bool(await _user_code.call(self._func, **given))

    def _convert(self, name: str, value: Any) -> Any:
        """As annotated. Without an annotation, an object arrives as a dict."""
        if isinstance(value, dict | list | pydantic.BaseModel) or dataclasses.is_dataclass(value):
            value = pydantic_core.to_jsonable_python(value, fallback=str)
        if value is None or name not in self._hints:
            return value
        return pydantic.TypeAdapter(self._hints[name]).validate_python(value)


def approval(func: Callable[..., Any]) -> ApprovalRule:
    """Make a sync or async predicate into a tool's `needs_approval`. True means that a person must decide.

    Its parameters are filled by name from the call's arguments, and from `ctx` and `call_id`.
    """
    return ApprovalRule(func)


def check_rule(rule: object, owner: str) -> None:
    if not isinstance(rule, bool | ApprovalRule):
        raise UserError(f"{owner}: needs_approval takes True, False, or a function under @approval.")


@dataclass(frozen=True)
class Interruption:
    """A tool call that waits for a person."""

    name: str
    arguments: str
    """As JSON."""
    call_id: str
    agent: "Agent"


def interruption_data(interruption: Interruption) -> dict[str, str]:
    return {**vars(interruption), "agent": interruption.agent.name}


class ApprovalPending(WorkloadPaused):
    """Unwinds the body of an item that has parked on these calls."""

    def __init__(self, reason: str, run_id: str | None = None, interruptions: Sequence[Interruption] = ()):
        super().__init__(reason, run_id)
        self.interruptions = list(interruptions)
