"""Callbacks on the events of a run."""

import logging
from collections.abc import Callable
from typing import Any, Generic, Literal, Protocol

from papayya._redaction.policy import Side
from papayya._serialization import previews, values
from papayya._util.log import logger
from papayya.agents._run_context.run_context import RunContext, TContext
from papayya.agents.guardrails import BoundGuardrail, Phase
from papayya.agents.tools.function_tool import FunctionTool
from papayya.context.compaction import Compactor
from papayya.errors import UserError
from papayya.models.interface import ConversationItem, Model, ModelResponse, ModelSettings

HookEvent = (
    Literal["on_agent_start", "on_agent_end", "on_handoff"]
    | Literal["on_tool_start", "on_tool_end", "on_llm_start", "on_llm_end"]
)


class AgentLike(Protocol):
    """An agent's resolved settings, as hooks receive them. Every `Agent` is one."""

    name: str
    """The agent's name."""
    instructions: str | Callable[..., Any] | None
    """The system prompt, or the function that returns it."""
    model: str | Model
    """The model's name, or a `Model`."""
    model_settings: ModelSettings
    """The options of each model call."""
    tools: list[FunctionTool]
    """The function tools and delegates. Handoffs and the tools of MCP servers are not listed."""
    mcp_servers: list[Any]
    """The MCP servers whose tools the model may call."""
    handoffs: list[Any]
    """The agents that this one can hand the conversation to."""
    bound_guardrails: dict[Phase, list[BoundGuardrail]]
    """The agent's own guardrails, by phase."""
    output_type: Any
    """The type of the final answer, or `None` for text."""
    memory: Any
    """The memory that is searched before each run, or `None`."""
    knowledge: Any
    """The documents that are searched before each run, or `None`."""
    compactor: Compactor | None
    """The function that shortens a long conversation, or `None`."""
    hooks: "Hooks[Any] | None"
    """The agent's own hooks, or `None`."""


class Hooks(Generic[TContext]):
    """Callbacks on the events of a run. Subclass it, and override the methods that you need.

    Hooks that are passed to a run see every agent, and fire first. An agent's own `hooks` see only that
    agent. Hooks do not fire again for recorded steps, and an exception in one fails the run.

    Example:
        class Audit(Hooks):
            async def on_tool_start(self, context, agent, tool):
                print(f"{agent.name} calls {tool.name}")

        Support().run_sync("Where is order 7?", hooks=Audit())
    """

    async def on_agent_start(self, context: RunContext[TContext], agent: AgentLike) -> None:
        """Called when the agent starts, when it resumes after an approval, and when it is handed to."""

    async def on_agent_end(self, context: RunContext[TContext], agent: AgentLike, output: Any) -> None:
        """Called when the agent's final answer has passed its guardrails and been parsed into `output`."""

    async def on_handoff(
        self, context: RunContext[TContext], from_agent: AgentLike, to_agent: AgentLike
    ) -> None:
        """Called before `to_agent` takes over. It is not called on the own hooks of `from_agent`."""

    async def on_tool_start(
        self, context: RunContext[TContext], agent: AgentLike, tool: FunctionTool
    ) -> None:
        """Called before a tool runs: after any approval, and before the tool's input guardrails."""

    async def on_tool_end(
        self, context: RunContext[TContext], agent: AgentLike, tool: FunctionTool, result: object
    ) -> None:
        """Called after a tool's output guardrails. If the tool raised, `result` is the error's text."""

    async def on_llm_start(
        self,
        context: RunContext[TContext],
        agent: AgentLike,
        system_prompt: str | None,
        input_items: list[ConversationItem],
    ) -> None:
        """Called before each model call, but not before its retries."""

    async def on_llm_end(
        self, context: RunContext[TContext], agent: AgentLike, response: ModelResponse
    ) -> None:
        """Called once the model's response has been recorded."""


class LoggingHooks(Hooks[Any]):
    """A run's default hooks. They log to the `papayya` logger: names at INFO, redacted previews at DEBUG."""

    async def on_agent_start(self, context: RunContext, agent: AgentLike) -> None:
        """Log that the agent started."""
        _log(f"Agent {agent.name} started")

    async def on_agent_end(self, context: RunContext, agent: AgentLike, output: Any) -> None:
        """Log the agent's answer."""
        _log(f"Agent {agent.name} answered", output)

    async def on_handoff(self, context: RunContext, from_agent: AgentLike, to_agent: AgentLike) -> None:
        """Log the names of both agents."""
        _log(f"Agent {from_agent.name} handed off to {to_agent.name}")

    async def on_tool_start(self, context: RunContext, agent: AgentLike, tool: FunctionTool) -> None:
        """Log the tool's name."""
        _log(f"Agent {agent.name} called tool {tool.name}")

    async def on_tool_end(
        self, context: RunContext, agent: AgentLike, tool: FunctionTool, result: object
    ) -> None:
        """Log the tool's result."""
        _log(f"Tool {tool.name} of agent {agent.name} returned", result)

    async def on_llm_start(
        self,
        context: RunContext,
        agent: AgentLike,
        system_prompt: str | None,
        input_items: list[ConversationItem],
    ) -> None:
        """Log the last message that the model is sent."""
        side: Side = "input" if input_items[-1]["role"] == "user" else "output"
        _log(f"Agent {agent.name} asked its model", input_items[-1:], side=side)

    async def on_llm_end(self, context: RunContext, agent: AgentLike, response: ModelResponse) -> None:
        """Log the model's response."""
        _log(f"The model of agent {agent.name} responded", response.output)


def _log(event: str, *content: Any, side: Side = "output") -> None:
    logger.info("%s", event, extra={"from_hooks": True})
    if content and logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s: %r", event, previews.preview(values.encode_lossy(content[0]), side))


def check_hooks(hooks: object, owner: str) -> None:
    if hooks is not None and not isinstance(hooks, Hooks):
        fix = f"Pass {hooks.__name__}(), not the class." if isinstance(hooks, type) else "Subclass Hooks."
        raise UserError(f"{owner}: hooks takes one Hooks instance, not {hooks!r}. {fix}")


def listeners(event: HookEvent, *candidates: Hooks[Any] | None) -> list[Hooks[Any]]:
    """Return the candidates that override the method for this event."""
    unchanged = getattr(Hooks, event)
    given = (hooks for hooks in candidates if hooks is not None)
    return [hooks for hooks in given if getattr(getattr(hooks, event), "__func__", None) is not unchanged]
