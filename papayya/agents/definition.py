"""An agent's settings, and the links from one agent to another.

The turn loop depends on these classes. `Agent` builds on both the loop and `AgentDefinition`.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from papayya._util.introspection import signature_of
from papayya._util.options import MustBe
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.guardrails import BoundGuardrail, Guardrail, Phase
from papayya.agents.hooks import Hooks
from papayya.agents.tools.function_tool import FunctionTool, Seconds
from papayya.context.compaction import Compactor
from papayya.models.interface import ConversationItem, Model, ModelSettings, Usage

Mode = Literal["handoff", "delegate"]
Ceiling = Annotated[int | None, MustBe("a whole number, 1 or more, or None for no limit", ge=1)]


@dataclass(frozen=True)
class Subagent:
    """An entry of `Agent.subagents`, as `Billing.handoff` or `Research.delegate` gives it."""

    agent: type["AgentDefinition"]
    """The subagent's class. Its constructor must need no arguments."""
    mode: Mode
    """A `"handoff"` takes over the conversation. A `"delegate"` answers one request, like a tool."""
    tool_name: str | None = None
    """The name of the tool that the model calls. By default it is made from the subagent's name."""
    tool_description: str | None = None
    """What the model reads about the tool. By default it includes the start of the class's docstring."""

    def __call__(self, *, tool_name: str | None = None, tool_description: str | None = None) -> "Subagent":
        """Return a copy whose tool has this name and description."""
        return replace(self, tool_name=tool_name, tool_description=tool_description)


@dataclass(frozen=True)
class _SubagentDescriptor:
    """Makes `Billing.handoff` and `Billing.delegate` evaluate to a `Subagent` for that class."""

    mode: Mode

    def __get__(self, instance: object, owner: type["AgentDefinition"]) -> Subagent:
        if instance is not None:
            raise AttributeError(
                f"{self.mode} belongs to the class: use {owner.__name__}.{self.mode}, "
                "or put agent.as_tool(None, None) in tools."
            )
        return Subagent(owner, self.mode)


@dataclass(frozen=True)
class Transfer:
    """The tool that hands the conversation to `target`."""

    name: str
    description: str
    target: "AgentDefinition"


class AgentDefinition:
    """An agent's settings, history and usage. Subclass `Agent`, which adds the methods that run it."""

    name: str
    """Identifies the agent in items, traces and Temporal, where it is the workflow type. It is required."""
    instructions: str | Callable[..., Any] | None = None
    """The system prompt, or a sync or async function that returns it before each model call.

    The function takes `(context)` or `(run_context, agent)`. A method takes `self` first.
    """
    model: str | Model | Sequence[str | Model] = "gpt-6-luna"
    """A model's name, such as `"claude-haiku-5-5"` or `"openai:llama3"`, or a `Model` of your own.

    With a list, each call goes to the first model, and moves on to the next if that is down or refuses.
    """
    model_settings: ModelSettings = None  # type: ignore[assignment]
    """Temperature, tool choice, retries and other options of each model call. `None` means the defaults."""
    tools: list[FunctionTool] = None  # type: ignore[assignment]
    """The functions under `@tool` that the model may call. On an instance, delegates are listed too."""
    subagents: Sequence["type[AgentDefinition] | Subagent"] = ()
    """Other agents that the model may use: `Billing.handoff`, `Research.delegate`, or a class for both.

    They are built with this agent, so this is the one setting that cannot change between runs.
    """
    continue_with_last_agent: bool = False
    """If `True`, each turn of a session or of `history` starts with the agent that gave the last answer.

    By default each turn starts with this agent, so a handoff lasts for one turn.
    """
    guardrails: Sequence[Guardrail | BoundGuardrail] = ()
    """Checks of the user's message (`check.input`), of the final answer (`check.output`), or of both."""
    mcp: Sequence[Any] = ()
    """MCP servers whose tools the model may call, from `MCPServer().stdio(...)` or `.http(...)`."""
    output_type: Any | None = None
    """The type that the final answer is parsed into: any that Pydantic validates. `None` means text."""
    output_retries: Annotated[int, MustBe("a whole number, 0 or more", ge=0)] = 0
    """How often the model is shown the problem, and asked again, if its answer does not fit `output_type`."""
    hooks: Hooks[Any] | None = None
    """Callbacks for this agent's own events. Hooks that are passed to `run` see every agent's events."""
    memory: Any = None
    """Long-term memory of each user. By default there is none.

    With `"auto"` or a `Memory`, it is searched before each run and added to afterwards. With `"llm"`,
    the model gets a search tool and nothing is added.
    """
    knowledge: Any = None
    """Documents to search. By default there are none.

    With `"auto"` or a `Knowledge`, they are searched before each run. With `"llm"`, the model gets a
    search tool.
    """
    compact: Any = False
    """Shortens a long conversation. `True` uses `default_compactor`, or give a `Compactor` of your own."""
    max_turns: Ceiling = 10
    """The most model calls in one run, or `None` for no limit. The count restarts after an approval."""
    max_tokens: Ceiling = None
    """The most tokens that one run may use, delegates included. It is checked after each model call.

    To limit the length of one reply, use `ModelSettings(max_tokens=...)`.
    """
    timeout: Seconds = None
    """The most seconds that one run may take. Time spent parked or between hosts does not count."""
    budget_usd: float | None = None
    """The run's item pauses, raising `WorkloadPaused`, once it has cost this many dollars."""
    require_named_approver: bool = False
    """If `True`, an approval that does not say who made it is refused, for every call in the run's item."""

    handoff: ClassVar = _SubagentDescriptor("handoff")
    """List `Billing.handoff` in another agent's `subagents` to let it hand the conversation to `Billing`."""
    delegate: ClassVar = _SubagentDescriptor("delegate")
    """List `Research.delegate` in another agent's `subagents` to let it call `Research` as a tool."""
    h: ClassVar = handoff
    """Short for `handoff`."""
    d: ClassVar = delegate
    """Short for `delegate`."""

    mcp_servers: list[Any]
    """The servers of `mcp`, as a list."""
    handoffs: list[Any]
    """The agents that this one can hand the conversation to, as built from `subagents`."""
    bound_guardrails: dict[Phase, list[BoundGuardrail]]
    """The entries of `guardrails`, by the phase that they run in."""
    compactor: Compactor | None
    """The function that `compact` selects, or `None` if compaction is off."""

    _transfers: list[Transfer]
    _own_tools: list[FunctionTool]
    """The tools that papayya added to `tools`: delegates, and the searches of memory and knowledge."""
    _overrides: dict[str, Any]
    """The settings that were passed to the constructor."""
    _declared: dict[str, Any]
    """A copy of the settings as they were after construction."""
    _resolved: dict[str, Any]
    """A copy of the settings as they were when last checked."""

    def _clear_run_state(self) -> None:
        self.history: list[ConversationItem] = []
        """The messages of completed runs without a session. Assign to it to change what a run sees."""
        self.usage = Usage()
        """The tokens and requests of all of this instance's runs."""
        self.last_usage = Usage()
        """The tokens and requests of this instance's latest run."""
        # `AgentClaim` keeps these three.
        self._in_flight: set[object] = set()
        self._counted: dict[tuple[str, str], Usage] = {}
        self._remembered: dict[tuple[str, str], None] = {}

    def _fresh_copy(self) -> Self:
        """Return a copy with the same settings, and with no history, usage or run in flight."""
        other = copy.copy(self)
        other._clear_run_state()
        return other

    async def _answer_as_delegate(self, message: str, ctx: RunContext[Any]) -> Any:
        """Answer a call of this agent's delegate tool that comes from outside the turn loop."""
        raise NotImplementedError

    @classmethod
    def _has_own_init(cls) -> bool:
        """Return whether the user's class overrides the constructor."""
        raise NotImplementedError


def takes_agent(instructions: Any) -> bool:
    """Return whether an `instructions` function takes `(run_context, agent)` rather than `(context)`.

    Raises `TypeError` if it takes neither.
    """
    signature = signature_of(instructions)
    with contextlib.suppress(TypeError):
        signature.bind(None)
        return False
    signature.bind(None, None)
    return True
