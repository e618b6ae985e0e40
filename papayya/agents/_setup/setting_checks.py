"""Resolves an agent's settings, and refuses those that cannot work."""

import collections
import copy
import difflib
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from papayya._fences import to_nanos
from papayya._util.introspection import name_of, signature_of
from papayya.agents._loop.model_step import takes_agent
from papayya.agents._loop.retrieval_step import search_tool
from papayya.agents._setup.output_type import output_type_of
from papayya.agents.guardrails import bind
from papayya.agents.hooks import check_hooks
from papayya.agents.subagents import Subagent, building, delegate_to, reachable_agents, transfer_to
from papayya.agents.tools.function_tool import FunctionTool, check_seconds
from papayya.agents.tools.mcp_servers import ServerBase
from papayya.context import Compactor, Knowledge, Memory, default_compactor
from papayya.durable.item_creation import check_agent_name
from papayya.errors import UserError
from papayya.models.interface import ModelSettings, forced_tool
from papayya.models.providers import check_model_name

if TYPE_CHECKING:
    from papayya.agents.agent import Agent

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "<the class attribute>"})()

_LISTS = ("tools", "subagents", "guardrails", "mcp")


def configure(agent: "Agent", base: type, given: dict[str, Any]) -> None:
    """Put every setting on the instance. `given` has them all, as `UNSET` where there was no argument."""
    cls, owner = type(agent), type(agent).__name__
    if cls is base:
        raise UserError('Agent is a base class. Subclass it: class Helper(Agent): name = "helper".')
    _refuse_unknown(cls, base, list(given))
    for name, value in given.items():
        if isinstance(inspect.getattr_static(cls, name, None), property) and (
            name in _LISTS or value is not UNSET
        ):
            raise UserError(f"{owner}.{name} is a property. Pass its value to super().__init__({name}=...).")
        vars(agent)[name] = _declared(agent, name) if value is UNSET else value
    agent._own_tools = []
    _resolve(agent)
    graph = building.get()
    if graph is not None and graph.get(cls) is agent:
        _wire(agent, base, graph)
        return
    token = building.set(graph := {cls: agent})
    try:
        _wire(agent, base, graph)
    finally:
        building.reset(token)
    _check_names(agent)


def snapshot(agent: "Agent", names: Iterable[str]) -> dict[str, Any]:
    found = {name: vars(agent)[name] for name in names}
    return {n: copy.copy(v) if isinstance(v, list | ModelSettings) else v for n, v in found.items()}


def refresh(root: "Agent") -> None:
    """Before a run: have settings that were changed since construction checked, and take effect."""
    _check_constructed(root)
    for agent in reachable_agents(root):
        now = snapshot(agent, agent._resolved)
        if now["subagents"] != agent._resolved["subagents"]:
            raise UserError(
                f"The subagents of {type(agent).__name__} are wired when it is built, and were changed "
                "since. Pass them to its constructor, or to super().__init__, as subagents=."
            )
        if now != agent._resolved:
            _resolve(agent)
            agent._resolved = snapshot(agent, now)


def _check_constructed(agent: "Agent") -> None:
    if "_resolved" not in vars(agent):
        raise UserError(
            f"{type(agent).__name__}.__init__ must call super().__init__(). An agent cannot be a @dataclass."
        )


def _resolve(agent: "Agent") -> None:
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


def _resolve_search(agent: "Agent", name: str, default: type, methods: tuple[str, ...]) -> None:
    value = getattr(agent, name)
    if isinstance(value, str) and value in ("auto", "llm"):
        vars(agent)[name] = default() if value == "auto" else None
        if value == "llm":
            _add_own_tool(agent, search_tool(name))
    elif value is not None and (isinstance(value, type) or not all(hasattr(value, each) for each in methods)):
        raise UserError(
            f'{type(agent).__name__}: {name} takes "auto", "llm", None, or an object such as '
            f"{default.__name__}() that has {' and '.join(methods)}, not {value!r}."
        )


def _add_own_tool(agent: "Agent", tool: FunctionTool) -> None:
    """It is kept even if `tools` is later given a new list."""
    agent.tools.append(tool)
    agent._own_tools = [*agent._own_tools, tool]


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


def _declared(agent: "Agent", name: str) -> Any:
    """A function in the class body is a method only if it asks for `self`."""
    value = inspect.getattr_static(agent, name, None)
    if inspect.isfunction(value) and next(iter(signature_of(value).parameters), None) != "self":
        return value
    return getattr(agent, name, None)


def _refuse_unknown(cls: type, base: type, settings: list[str]) -> None:
    mixed_in = {name for each in cls.__mro__ if not issubclass(each, base) for name in vars(each)}
    for each in (each for each in cls.__mro__ if issubclass(each, base) and each is not base):
        for name, value in vars(each).items():
            exempt = name.startswith("_") or callable(value) or hasattr(value, "__get__") or name in mixed_in
            if not (exempt or name in settings):
                near = difflib.get_close_matches(name.lower(), settings, 1)
                fix = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(settings)}."
                raise UserError(
                    f"{each.__name__}.{name} is not a setting. {fix} Start your own names with _."
                )


def _check_scalars(agent: "Agent", owner: str) -> None:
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
    if isinstance(agent.model, str):
        check_model_name(agent.model)
    elif isinstance(agent.model, type) or not callable(getattr(agent.model, "get_response", None)):
        raise ValueError(f"model takes a name, or an object with get_response, not {agent.model!r}.")
    if agent.model_settings is None:
        agent.model_settings = ModelSettings()
    if not isinstance(agent.model_settings, ModelSettings):
        raise ValueError("model_settings takes a ModelSettings, as in ModelSettings(temperature=0).")
    output_type_of(agent.output_type)
    check_hooks(agent.hooks, owner)
    for name in ("max_turns", "max_tokens"):
        if (limit := getattr(agent, name)) is not None and (type(limit) is not int or limit < 1):
            raise ValueError(
                f"{name} must be a whole number, 1 or more, or None for no limit, not {limit!r}."
            )
    check_seconds(owner, "timeout", agent.timeout)
    to_nanos("budget_usd", agent.budget_usd)


def _check_tools(agent: "Agent", owner: str) -> None:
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


def _wire(agent: "Agent", base: type, graph: dict[type, "Agent"]) -> None:
    owner = type(agent).__name__
    agent._transfers = []
    for entry in agent.subagents:
        if isinstance(entry, type) and issubclass(entry, base):
            ways = [entry.handoff, entry.delegate]
        elif isinstance(entry, Subagent):
            ways = [entry]
        else:
            raise UserError(
                f"{owner}: subagents takes classes, as X, X.handoff or X.delegate, not {entry!r}."
            )
        for way in ways:
            target = graph.get(way.agent) or _build(way.agent, graph)
            if way.mode == "handoff":
                agent._transfers.append(transfer_to(target, way.tool_name, way.tool_description))
            else:
                _add_own_tool(agent, delegate_to(target, way.tool_name, way.tool_description))
    agent.handoffs = [transfer.target for transfer in agent._transfers]
    names = collections.Counter(
        [each.name for each in agent.tools] + [each.name for each in agent._transfers]
    )
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(
            f"{owner} has two tools called {twice[0]}. "
            "Rename one with name_override=, or a subagent's with tool_name=."
        )
    forced = forced_tool(agent.model_settings)
    if not agent.mcp and (
        forced not in (None, *names) or (agent.model_settings.tool_choice == "required" and not names)
    ):
        has = ", ".join(names) or "none"
        raise UserError(
            f"{owner}: tool_choice is {agent.model_settings.tool_choice!r}, but its tools are: {has}."
        )


def _build(cls: type["Agent"], graph: dict[type, "Agent"]) -> "Agent":
    if not needs_no_arguments(cls):
        raise UserError(f"{cls.__name__} needs arguments. Put an instance's as_tool(None, None) in tools.")
    # It is in the graph before it is wired, so a cycle finds it.
    agent = graph[cls] = cls.__new__(cls)
    cls.__init__(agent)
    _check_constructed(agent)
    return agent


def needs_no_arguments(cls: type) -> bool:
    try:
        signature_of(cls).bind()
    except TypeError:
        return False
    return True


def _check_names(root: "Agent") -> None:
    by_name: dict[str, Agent] = {}
    for agent in reachable_agents(root):
        other = by_name.setdefault(agent.name, agent)
        alike = type(other) is type(agent) and not (other._overrides or agent._overrides)
        if other is not agent and not alike:
            raise UserError(
                f"Two agents are called {agent.name!r}: {type(other).__name__} and {type(agent).__name__}. "
                "A paused run finds its agents by name, so rename one."
            )
