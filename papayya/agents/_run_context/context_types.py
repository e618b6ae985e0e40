"""Finds the type that an agent's code declares for its context, and gives JSON data that type.

A run started from Python holds the object that its caller passed. One started from JSON must hold an
object of the same class, or its tools would work in one case and fail in the other.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ForwardRef, TypeVar, get_args, get_origin

import pydantic
import typing_extensions

from papayya._redaction.credentials import shorten
from papayya._serialization.class_lookup import is_library
from papayya._util.introspection import hints_of, signature_of
from papayya.agents._run_context.context_objects import alternatives, build, field_hints, restore
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.definition import AgentDefinition, takes_agent
from papayya.agents.hooks import Hooks
from papayya.agents.subagents import reachable_agents
from papayya.agents.tools.approval_rules import ApprovalRule
from papayya.agents.tools.parameters import class_of, problems_of
from papayya.durable._records.failures import describe
from papayya.errors import InputError

_JSON = (dict, list, str, int, float)


class ContextType:
    """The context's type, as the code of an agent and of its subagents declares it."""

    def __init__(self, agent: AgentDefinition, *, has_begun: bool = False) -> None:
        """If the run `has_begun`, a dict or a list is accepted even if its contents do not fit."""
        self._agent, self._has_begun = agent, has_begun

    @functools.cached_property
    def _hints(self) -> list[Any]:
        """The declared types. They are found only when there is data to convert, which most runs lack."""
        hints = []
        for hint in _declarations(self._agent):
            members = alternatives(hint)
            if members and hint not in hints and not any(map(_says_nothing, members)):
                hints.append(hint)
        return hints

    def has_field(self, name: str) -> bool:
        classes = (cls for hint in self._hints for cls in alternatives(hint) if isinstance(cls, type))
        return any(name in field_hints(cls) for cls in classes)

    def from_input(self, data: Any) -> Any:
        """Construct a context from an item's input. Raises `InputError` if the data does not fit."""
        return self._convert(data, build)

    def from_state(self, data: Any) -> Any:
        """Restore the context that a `RunState` saved. Raises `InputError` if the data does not fit."""
        return self._convert(data, restore)

    def _convert(self, data: Any, make: Callable[[Any, Any], Any]) -> Any:
        if not (isinstance(data, _JSON) and self._hints):  # `None` and objects are as Python gave them.
            return data
        fitting, name = [], self._agent.name
        for hint in self._hints:
            try:
                made = make(hint, data)
            except Exception as error:  # A constructor or a validator may raise anything.
                if not (self._has_begun and _is_instance(data, hint)):
                    raise InputError(
                        f"The context does not fit {_name(hint)}, which agent {name!r} declares "
                        f"({_problem(error)}). Correct the context, or the annotation."
                    ) from None
                made = data
            # If a class and its subclass are both declared, only the subclass satisfies both.
            if all(_is_instance(made, each) for each in self._hints):
                fitting.append(made)
                data = made if isinstance(made, dict) else data  # Each TypedDict converts its own keys.
        if not fitting:
            raise InputError(
                f"Agent {name!r} declares its context as {' and as '.join(map(_name, self._hints))}. "
                "Annotate one class that is all of these, so that it can be built from JSON."
            )
        return fitting[-1]


def _declarations(root: AgentDefinition) -> Iterator[Any]:
    """Yield each context type that an agent's class, tools, approval rules, instructions or hooks name."""
    for agent in reachable_agents(root):
        rules = [tool.needs_approval for tool in agent.tools]
        rules += [rule for server in agent.mcp_servers for rule in server._choice.approvals.values()]
        functions = [tool._func for tool in agent.tools]
        functions += [rule._func for rule in rules if isinstance(rule, ApprovalRule)]
        if callable(instructions := agent.instructions):
            functions.append(instructions)
            if not takes_agent(instructions):
                first = next(iter(signature_of(instructions).parameters))
                hint = hints_of(instructions).get(first, Any)
                yield from () if RunContext in map(class_of, alternatives(hint)) else [hint]
        if agent.hooks is not None:
            functions += [getattr(agent.hooks, name) for name in vars(Hooks) if name.startswith("on_")]
        # `Agent[Account]` and `Hooks[Account]` are the two bases whose first parameter is the context.
        for cls in (*type(agent).__mro__, *type(agent.hooks).__mro__):
            for base in vars(cls).get("__orig_bases__", ()):
                # `Agent` cannot be imported here, so it is recognised by its own base.
                if get_origin(base) is Hooks or AgentDefinition in getattr(get_origin(base), "__bases__", ()):
                    yield get_args(base)[0]
        for function in filter(None, functions):
            for hint in hints_of(function).values():
                for each in alternatives(hint):
                    yield from get_args(each) if get_origin(each) is RunContext else ()


def _says_nothing(hint: Any) -> bool:
    """Return whether the hint is too vague to build an object from, as `Any` and protocols are."""
    cls = class_of(hint)
    is_abstract = inspect.isabstract(cls) and not is_library(cls.__module__)
    is_unknown = hint in (Any, object) or isinstance(hint, TypeVar | ForwardRef | str)
    return is_unknown or is_abstract or typing_extensions.is_protocol(cls)


def _is_instance(value: Any, hint: Any) -> bool:
    classes = (dict if typing_extensions.is_typeddict(c) else c for c in map(class_of, alternatives(hint)))
    return any(not isinstance(cls, type) or isinstance(value, cls) for cls in classes)


def _problem(error: Exception) -> str:
    return problems_of(error) if isinstance(error, pydantic.ValidationError) else shorten(describe(error))


def _name(hint: Any) -> str:
    return hint.__name__ if isinstance(hint, type) else str(hint)
