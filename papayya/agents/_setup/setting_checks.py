"""Resolves an agent's settings, and refuses those that cannot work."""

import collections
import copy
import difflib
import inspect
from collections.abc import Iterable
from typing import Any, cast

from papayya._fences import to_nanos
from papayya._util.introspection import name_of, signature_of
from papayya._util.options import check_value
from papayya.agents import subagents
from papayya.agents._loop.retrieval_step import search_tool
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.definition import AgentDefinition, Subagent, takes_agent
from papayya.agents.guardrails import bind
from papayya.agents.hooks import check_hooks
from papayya.agents.tools.function_tool import FunctionTool
from papayya.agents.tools.mcp_servers import ServerBase
from papayya.context import Compactor, Knowledge, Memory, default_compactor
from papayya.durable.item_creation import check_agent_name
from papayya.errors import UserError
from papayya.models.interface import ModelSettings, forced_tool
from papayya.models.providers import check_model_name, models_in

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "<the class attribute>"})()
"""The default of each constructor argument, since `None` is a value that overrides the class attribute."""

_LISTS = ("tools", "subagents", "guardrails", "mcp")


def configure(agent: AgentDefinition, given: dict[str, Any]) -> None:
    """Put every setting on a new agent, check it, and build the subagents.

    `given` has an entry for every setting, which is `UNSET` where the constructor got no argument.
    """
    cls, owner = type(agent), type(agent).__name__
    _refuse_unknown_attributes(cls, list(given))
    for name, value in given.items():
        is_property = isinstance(inspect.getattr_static(cls, name, None), property)
        if is_property and (name in _LISTS or value is not UNSET):
            raise UserError(f"{owner}.{name} is a property. Pass its value to super().__init__({name}=...).")
        vars(agent)[name] = _declared_value(agent, name) if value is UNSET else value
    agent._own_tools = []
    _resolve(agent)
    is_root = subagents.link(agent)
    _check_tool_names(agent, owner)
    if is_root:
        _check_agent_names(agent)


def snapshot(agent: AgentDefinition, names: Iterable[str]) -> dict[str, Any]:
    """Copy these settings deeply enough that a later change to one can be detected."""
    found = {name: vars(agent)[name] for name in names}
    return {n: copy.copy(v) if isinstance(v, list | ModelSettings) else v for n, v in found.items()}


def refresh(root: AgentDefinition) -> None:
    """Check and resolve the settings that have changed since the last run, on every reachable agent."""
    subagents.check_constructed(root)
    for agent in subagents.reachable_agents(root):
        now = snapshot(agent, agent._resolved)
        if now["subagents"] != agent._resolved["subagents"]:
            raise UserError(
                f"The subagents of {type(agent).__name__} are wired when it is built, and were changed "
                "since. Pass them to its constructor, or to super().__init__, as subagents=."
            )
        if now != agent._resolved:
            _resolve(agent)
            _check_tool_names(agent, type(agent).__name__)
            agent._resolved = snapshot(agent, now)


def is_as_declared(root: AgentDefinition) -> bool:
    """Return whether a worker that constructs this agent's class gets the same agent."""
    return not (root._overrides or root._has_own_init()) and all(
        vars(agent).get(setting) == value
        for agent in subagents.reachable_agents(root)
        for setting, value in agent._declared.items()
    )


def _resolve(agent: AgentDefinition) -> None:
    """Check every setting but the entries of `subagents`, and set the attributes that follow from them."""
    owner = type(agent).__name__
    try:
        _check_scalars(agent, owner)
    except ValueError as error:
        raise UserError(f"{owner}: {error}") from None
    for name in _LISTS:
        if not isinstance(value := getattr(agent, name), list | tuple | None):
            raise UserError(
                f"{owner}: {name} takes a list, as in {name}=[...], not a {type(value).__name__}."
            )
        vars(agent)[name] = list(value or ())
    _check_tools(agent, owner)
    names = {each.name for each in agent.tools}
    agent.tools += [each for each in agent._own_tools if each.name not in names]
    _resolve_search(agent, "memory", Memory, ("search", "remember_from_conversation"))
    _resolve_search(agent, "knowledge", Knowledge, ("search",))
    agent.mcp_servers, agent.compactor = list(agent.mcp), _compactor(agent.compact, owner)
    agent.bound_guardrails = bind(agent.guardrails, owner, on_tool=False)


def _resolve_search(agent: AgentDefinition, name: str, default: type, methods: tuple[str, ...]) -> None:
    """Resolve `memory` or `knowledge`. An object of the user's own must have these `methods`."""
    value = getattr(agent, name)
    if value is not None:  # An earlier "llm" has left its tool, and `None` in the setting's place.
        subagents.remove_own_tool(agent, f"search_{name}")
    if isinstance(value, str) and value in ("auto", "llm"):
        vars(agent)[name] = default() if value == "auto" else None
        if value == "llm":
            subagents.add_own_tool(agent, search_tool(name))
    elif value is not None and (isinstance(value, type) or not all(hasattr(value, each) for each in methods)):
        raise UserError(
            f'{type(agent).__name__}: {name} takes "auto", "llm", None, or an object such as '
            f"{default.__name__}() that has {' and '.join(methods)}, not {value!r}."
        )


def _compactor(compact: Any, owner: str) -> Compactor | None:
    if isinstance(compact, bool | None):
        return default_compactor if compact else None
    try:
        signature_of(compact).bind([], 0)
    except (TypeError, ValueError):
        raise UserError(
            f"{owner}: compact takes True, False, or a function of (items, usage_tokens), not {compact!r}."
        ) from None
    return cast(Compactor, compact)


def _declared_value(agent: AgentDefinition, name: str) -> Any:
    """Read a class attribute. A function is bound as a method only if its first parameter is `self`."""
    value = inspect.getattr_static(agent, name, None)
    if inspect.isfunction(value) and next(iter(signature_of(value).parameters), None) != "self":
        return value
    return getattr(agent, name, None)


def _refuse_unknown_attributes(cls: type, settings: list[str]) -> None:
    """Raise `UserError` for a public class attribute that is not a setting, as it is probably a typo."""
    mixed_in = {name for each in cls.__mro__ if not issubclass(each, AgentDefinition) for name in vars(each)}
    for each in (each for each in cls.__mro__ if issubclass(each, AgentDefinition)):
        for name, value in vars(each).items():
            exempt = name.startswith("_") or callable(value) or hasattr(value, "__get__") or name in mixed_in
            if not (exempt or name in settings):
                near = difflib.get_close_matches(name.lower(), settings, 1)
                fix = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(settings)}."
                raise UserError(
                    f"{each.__name__}.{name} is not a setting. {fix} Start your own names with _."
                )


def _check_scalars(agent: AgentDefinition, owner: str) -> None:
    """Check the settings that are not lists. The caller turns a `ValueError` into a `UserError`."""
    if agent.name is None:
        raise UserError(f'{owner} has no name. Give it one: name = "{owner.lower()}".')
    check_agent_name(agent.name)
    if not isinstance(agent.instructions, str | None):
        try:
            takes_agent(agent.instructions)
        except TypeError:
            raise ValueError(
                "instructions takes a string, or a function of (context) or (run_context, agent)."
            ) from None
    for model in models_in(agent.model) or [agent.model]:
        if isinstance(model, str):
            check_model_name(model)
        elif isinstance(model, type) or not callable(getattr(model, "get_response", None)):
            raise ValueError(
                f"model takes a name, an object with get_response, or a list of those, not {model!r}."
            )
    if agent.model_settings is None:
        agent.model_settings = ModelSettings()
    if not isinstance(agent.model_settings, ModelSettings):
        raise ValueError("model_settings takes a ModelSettings, as in ModelSettings(temperature=0).")
    for name in ("continue_with_last_agent", "require_named_approver"):
        if not isinstance(value := getattr(agent, name), bool):
            raise ValueError(f"{name} takes True or False, not {value!r}.")
    output_type_of(agent.output_type)
    check_hooks(agent.hooks, owner)
    for name in ("max_turns", "max_tokens", "timeout", "output_retries"):
        check_value(name, getattr(agent, name), AgentDefinition.__annotations__[name])
    to_nanos("budget_usd", agent.budget_usd)


def _check_tools(agent: AgentDefinition, owner: str) -> None:
    for tool in agent.tools:
        if not isinstance(tool, FunctionTool):
            is_agent = isinstance(tool, Subagent) or hasattr(tool, "as_tool")
            fix = "List an agent's class in subagents." if is_agent else "Put @tool above a function."
            fix = "List a server in mcp." if isinstance(tool, ServerBase) else fix
            raise UserError(
                f"{owner}: {name_of(tool) if callable(tool) else repr(tool)} in tools is no tool. {fix}"
            )
    for server in agent.mcp:
        if not isinstance(server, ServerBase):
            raise UserError(f"{owner}: mcp takes MCPServer().stdio(...) or .http(...), not {server!r}.")


def _check_tool_names(agent: AgentDefinition, owner: str) -> None:
    """Check that no two tools share a name, and that `tool_choice` can be satisfied."""
    names = collections.Counter(each.name for tools in (agent.tools, agent._transfers) for each in tools)
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(
            f"{owner} has two tools called {twice[0]}. "
            "Rename one with name_override=, or a subagent's with tool_name=."
        )
    choice, forced = agent.model_settings.tool_choice, forced_tool(agent.model_settings)
    is_missing = forced not in (None, *names) or (choice == "required" and not names)
    if is_missing and not agent.mcp:  # An MCP server's tools are not known until it is asked.
        has = ", ".join(names) or "none"
        raise UserError(f"{owner}: tool_choice is {choice!r}, but its tools are: {has}.")


def _check_agent_names(root: AgentDefinition) -> None:
    by_name: dict[str, AgentDefinition] = {}
    for agent in subagents.reachable_agents(root):
        other = by_name.setdefault(agent.name, agent)
        alike = type(other) is type(agent) and not (other._overrides or agent._overrides)
        if other is not agent and not alike:
            raise UserError(
                f"Two agents are called {agent.name!r}: {type(other).__name__} and {type(agent).__name__}. "
                "A paused run finds its agents by name, so rename one."
            )
