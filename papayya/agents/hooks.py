"""Callbacks on the events of a run."""

import logging
from typing import TYPE_CHECKING, Any, Generic

from papayya._redaction.policy import Side
from papayya._serialization import previews, values
from papayya.agents._run_context.run_context import RunContext, TContext
from papayya.agents.tools.function_tool import FunctionTool
from papayya.errors import UserError
from papayya.models.interface import ConversationItem, ModelResponse

if TYPE_CHECKING:
    from papayya.agents.agent import AgentLike

logger = logging.getLogger("papayya")


class Hooks(Generic[TContext]):
    """Override any of these. Passed to a run they see every agent; as an agent's `hooks`, only that one."""

    async def on_agent_start(self, context: RunContext[TContext], agent: "AgentLike") -> None:
        """At the start, on resuming after an approval, and after a handoff."""

    async def on_agent_end(self, context: RunContext[TContext], agent: "AgentLike", output: Any) -> None:
        """When the agent has given the final answer."""

    async def on_handoff(
        self, context: RunContext[TContext], from_agent: "AgentLike", to_agent: "AgentLike"
    ) -> None:
        """Before the switch. Of the agents' own hooks, only the target's hear of it."""

    async def on_tool_start(
        self, context: RunContext[TContext], agent: "AgentLike", tool: FunctionTool
    ) -> None:
        """After approval, and before the tool's guardrails."""

    async def on_tool_end(
        self, context: RunContext[TContext], agent: "AgentLike", tool: FunctionTool, result: object
    ) -> None:
        """After the tool's output guardrails, also when it raised."""

    async def on_llm_start(
        self,
        context: RunContext[TContext],
        agent: "AgentLike",
        system_prompt: str | None,
        input_items: list[ConversationItem],
    ) -> None:
        """Before a model call, and not before each of its retries."""

    async def on_llm_end(
        self, context: RunContext[TContext], agent: "AgentLike", response: ModelResponse
    ) -> None:
        """When the response has been recorded."""


class LoggingHooks(Hooks[Any]):
    """A run's default hooks. They log names at INFO, and redacted previews of content at DEBUG."""

    async def on_agent_start(self, context: RunContext[Any], agent: "AgentLike") -> None:
        _log(f"Agent {agent.name} started")

    async def on_agent_end(self, context: RunContext[Any], agent: "AgentLike", output: Any) -> None:
        _log(f"Agent {agent.name} answered", output)

    async def on_handoff(
        self, context: RunContext[Any], from_agent: "AgentLike", to_agent: "AgentLike"
    ) -> None:
        _log(f"Agent {from_agent.name} handed off to {to_agent.name}")

    async def on_tool_start(self, context: RunContext[Any], agent: "AgentLike", tool: FunctionTool) -> None:
        _log(f"Agent {agent.name} called tool {tool.name}")

    async def on_tool_end(
        self, context: RunContext[Any], agent: "AgentLike", tool: FunctionTool, result: object
    ) -> None:
        _log(f"Tool {tool.name} of agent {agent.name} returned", result)

    async def on_llm_start(
        self,
        context: RunContext[Any],
        agent: "AgentLike",
        system_prompt: str | None,
        input_items: list[ConversationItem],
    ) -> None:
        _log(
            f"Agent {agent.name} asked its model",
            input_items[-1:],
            side="input" if input_items[-1]["role"] == "user" else "output",
        )

    async def on_llm_end(self, context: RunContext[Any], agent: "AgentLike", response: ModelResponse) -> None:
        _log(f"The model of agent {agent.name} responded", response.output)


def _log(event: str, *content: Any, side: Side = "output") -> None:
    logger.info("%s", event, extra={"from_hooks": True})
    if content and logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s: %r", event, previews.preview(values.encode_lossy(content[0]), side))


def check_hooks(hooks: object, owner: str) -> None:
    if hooks is not None and not isinstance(hooks, Hooks):
        fix = f"Pass {hooks.__name__}(), not the class." if isinstance(hooks, type) else "Subclass Hooks."
        raise UserError(f"{owner}: hooks takes one Hooks instance, not {hooks!r}. {fix}")


def listeners(event: str, *candidates: Hooks[Any] | None) -> list[Hooks[Any]]:
    """Those that do something on this event."""
    unchanged = getattr(Hooks, event)
    given = (hooks for hooks in candidates if hooks is not None)
    return [hooks for hooks in given if getattr(getattr(hooks, event), "__func__", None) is not unchanged]
