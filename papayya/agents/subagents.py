"""How one agent reaches another: by handing the conversation over, or by asking it as a tool."""

import contextvars
import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from papayya.agents._run_context.run_context import RunContext
from papayya.agents.guardrails import BoundGuardrail
from papayya.agents.tools.function_tool import FunctionTool, check_tool_name, tool
from papayya.errors import UserError

if TYPE_CHECKING:
    from papayya.agents.agent import Agent

Mode = Literal["handoff", "delegate"]

building: contextvars.ContextVar[dict[type, "Agent"] | None] = contextvars.ContextVar("graph", default=None)
"""The agents of the graph that is being constructed, by class."""


@dataclass(frozen=True)
class Subagent:
    """`X.handoff` or `X.delegate`. Call it to relabel its tool."""

    agent: type["Agent"]
    mode: Mode
    tool_name: str | None = None
    tool_description: str | None = None

    def __call__(self, *, tool_name: str | None = None, tool_description: str | None = None) -> "Subagent":
        return dataclasses.replace(self, tool_name=tool_name, tool_description=tool_description)


class Wiring:
    def __init__(self, mode: Mode) -> None:
        self._mode = mode

    def __get__(self, instance: object, owner: type["Agent"]) -> Subagent:
        if instance is not None:
            raise AttributeError(
                f"{self._mode} belongs to the class: use {owner.__name__}.{self._mode}, "
                "or put agent.as_tool(None, None) in tools."
            )
        return Subagent(owner, self._mode)


@dataclass(frozen=True)
class Transfer:
    """The tool that hands the conversation to `target`."""

    name: str
    description: str
    target: "Agent"


def slug_of(name: str) -> str:
    return re.sub("[^a-z0-9]+", "_", name.lower())


def transfer_to(target: "Agent", name: str | None, description: str | None) -> Transfer:
    check_tool_name(name := name or f"transfer_to_{slug_of(target.name)}")
    return Transfer(
        name, description or f"Hand the conversation over to {target.name}.{_about(target)}", target
    )


def delegate_to(target: "Agent", name: str | None, description: str | None) -> FunctionTool:
    async def ask(ctx: RunContext[Any], input: str) -> Any:
        """
        Args:
            input: The whole request. The agent sees nothing else.
        """
        # Only a call from outside a run gets here. The turn loop holds a delegate's conversation itself.
        run = await target._fresh_copy().run(input, ctx.context, user_id=ctx.user_id)
        return run.output if run.status == "completed" else f"error: {run.error or 'it waits for approval'}"

    made = tool(
        ask,
        name_override=name or slug_of(target.name),
        description_override=description or f"Ask {target.name}, and get its answer.{_about(target)}",
    )
    made.delegate = target
    return made


def _about(target: "Agent") -> str:
    summary = (type(target).__doc__ or "").strip().partition("\n\n")[0]
    return f" {' '.join(summary.split())}" if summary else ""


def reachable_agents(root: "Agent") -> Iterator["Agent"]:
    """Each agent that can be reached, once, starting with this one."""
    waiting, seen = [root], {id(root)}
    for agent in waiting:
        yield agent
        for other in (*agent.handoffs, *(each.delegate for each in agent.tools if each.delegate)):
            if id(other) not in seen:
                seen.add(id(other))
                waiting.append(other)


def reachable_guardrails(root: "Agent") -> Iterator[BoundGuardrail]:
    for agent in reachable_agents(root):
        on_servers = (server._options["guardrails"] for server in agent.mcp_servers)
        for by_phase in (agent.bound_guardrails, *(each.guardrails for each in agent.tools), *on_servers):
            yield from (guardrail for listed in by_phase.values() for guardrail in listed)


def find_agent(root: "Agent", name: str) -> "Agent":
    if found := next((agent for agent in reachable_agents(root) if agent.name == name), None):
        return found
    raise UserError(
        f"The run involves an agent {name!r}, which {root.name!r} does not lead to. "
        "Start from the run's first agent, and keep that subagent until the run has ended."
    )
