"""Builds an agent's subagents, and finds the agents that a run can reach.

One agent reaches another by handing the conversation over to it, or by calling it as a delegate.
"""

import contextvars
import re
from collections.abc import Iterator
from typing import Any

from papayya._util.introspection import signature_of
from papayya._util.threads import set_within
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.definition import AgentDefinition, Subagent, Transfer
from papayya.agents.guardrails import BoundGuardrail
from papayya.agents.tools.function_tool import FunctionTool, check_tool_name, tool
from papayya.errors import UserError

_Built = dict[type, AgentDefinition]

_under_construction: contextvars.ContextVar[_Built | None] = contextvars.ContextVar(
    "papayya_graph", default=None
)
"""While an agent and its subagents are being constructed, the instance that each class has."""


def link(agent: AgentDefinition) -> bool:
    """Build the agent's subagents, each class once, and give the agent a tool for each.

    Returns whether the agent is the root of its graph, rather than a subagent that is being built.
    """
    built = _under_construction.get() or {}
    if is_root := built.get(type(agent)) is not agent:
        built = {type(agent): agent}
    agent._transfers = []
    with set_within(_under_construction, built):
        for entry in _entries(agent):
            target = built.get(entry.agent) or _build(entry.agent, built)
            if entry.mode == "handoff":
                agent._transfers.append(_transfer_to(target, entry.tool_name, entry.tool_description))
            else:
                add_own_tool(agent, delegate_to(target, entry.tool_name, entry.tool_description))
    agent.handoffs = [transfer.target for transfer in agent._transfers]
    return is_root


def _entries(agent: AgentDefinition) -> Iterator[Subagent]:
    for entry in agent.subagents:
        if isinstance(entry, type) and issubclass(entry, AgentDefinition):
            yield from (entry.handoff, entry.delegate)
        elif isinstance(entry, Subagent):
            yield entry
        else:
            owner = type(agent).__name__
            raise UserError(
                f"{owner}: subagents takes classes, as X, X.handoff or X.delegate, not {entry!r}."
            )


def _build(cls: type[AgentDefinition], built: _Built) -> AgentDefinition:
    if not needs_no_arguments(cls):
        raise UserError(f"{cls.__name__} needs arguments. Put an instance's as_tool(None, None) in tools.")
    # The instance is registered before its constructor runs, so that a cycle of subagents finds it.
    agent = built[cls] = cls.__new__(cls)
    cls.__init__(agent)
    check_constructed(agent)
    return agent


def needs_no_arguments(cls: type) -> bool:
    try:
        signature_of(cls).bind()
    except TypeError:
        return False
    return True


def check_constructed(agent: AgentDefinition) -> None:
    """Raise `UserError` unless `Agent.__init__` has run on this instance."""
    if "_resolved" not in vars(agent):
        raise UserError(
            f"{type(agent).__name__}.__init__ must call super().__init__(). An agent cannot be a @dataclass."
        )


def add_own_tool(agent: AgentDefinition, tool: FunctionTool) -> None:
    """Add a tool that stays even if the user later assigns a new list to `tools`."""
    agent.tools.append(tool)
    agent._own_tools = [*agent._own_tools, tool]


def remove_own_tool(agent: AgentDefinition, name: str) -> None:
    gone = [each for each in agent._own_tools if each.name == name]
    agent.tools[:] = [each for each in agent.tools if each not in gone]
    agent._own_tools = [each for each in agent._own_tools if each not in gone]


def slug_of(name: str) -> str:
    """Return an agent's name in a form that can be part of a tool's name or a step's label."""
    return re.sub("[^a-z0-9]+", "_", name.lower())


def _transfer_to(target: AgentDefinition, name: str | None, description: str | None) -> Transfer:
    check_tool_name(name := name or f"transfer_to_{slug_of(target.name)}")
    default = f"Hand the conversation over to {target.name}.{_summary_of(target)}"
    return Transfer(name, description or default, target)


def delegate_to(target: AgentDefinition, name: str | None, description: str | None) -> FunctionTool:
    """Make the tool by which a model sends one request to `target`."""

    async def ask(ctx: RunContext[Any], input: str) -> Any:
        """
        Args:
            input: The whole request. The agent sees nothing else.
        """
        # Only a call from outside a run gets here. The turn loop runs a delegate's conversation itself.
        return await target._answer_as_delegate(input, ctx)

    made = tool(
        ask,
        name_override=name or slug_of(target.name),
        description_override=description or f"Ask {target.name}, and get its answer.{_summary_of(target)}",
    )
    made.delegate = target
    return made


def _summary_of(target: AgentDefinition) -> str:
    """Return the first paragraph of the class's docstring, on one line and after a space."""
    summary = (type(target).__doc__ or "").strip().partition("\n\n")[0]
    return f" {' '.join(summary.split())}" if summary else ""


def reachable_agents(root: AgentDefinition) -> Iterator[AgentDefinition]:
    """Yield `root`, and then each agent that it leads to through handoffs and delegates, once."""
    queue, seen = [root], {id(root)}
    for agent in queue:
        yield agent
        for other in (*agent.handoffs, *(each.delegate for each in agent.tools if each.delegate)):
            if id(other) not in seen:
                seen.add(id(other))
                queue.append(other)


def reachable_guardrails(root: AgentDefinition) -> Iterator[BoundGuardrail]:
    """Yield the guardrails of every reachable agent, and those of its tools and MCP servers."""
    for agent in reachable_agents(root):
        on_servers = (server._options["guardrails"] for server in agent.mcp_servers)
        for by_phase in (agent.bound_guardrails, *(each.guardrails for each in agent.tools), *on_servers):
            yield from (guardrail for listed in by_phase.values() for guardrail in listed)


def find_by_handoffs(root: AgentDefinition, name: object) -> AgentDefinition | None:
    """Return the agent with this name, if `root` is that agent or leads to it through handoffs alone."""
    queue = [root]
    for agent in queue:
        if agent.name == name:
            return agent
        queue += [other for other in agent.handoffs if not any(other is seen for seen in queue)]
    return None


def find_agent(root: AgentDefinition, name: str) -> AgentDefinition:
    """Return the reachable agent with this name, or raise `UserError`."""
    if found := next((agent for agent in reachable_agents(root) if agent.name == name), None):
        return found
    raise UserError(
        f"The run involves an agent {name!r}, which {root.name!r} does not lead to. "
        "Start from the run's first agent, and keep that subagent until the run has ended."
    )
