"""`Agent`."""

import copy
import importlib
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, Unpack

from papayya.agents import graph
from papayya.agents._run.runner import Running, RunOptions, spec_for
from papayya.agents._setup import setting_checks
from papayya.agents._setup.setting_checks import UNSET
from papayya.agents.content import MessageContent
from papayya.agents.guardrails import BoundGuardrail, Guardrail, Phase
from papayya.agents.hooks import Hooks
from papayya.agents.run_result import Run
from papayya.agents.run_state import RunState
from papayya.agents.run_stream import RunStream
from papayya.agents.subagents import Subagent, Transfer, Wiring, delegate_to, reachable_agents
from papayya.agents.tools.function_tool import FunctionTool
from papayya.context.compaction import Compactor
from papayya.context.sessions import Session
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import UserError
from papayya.models.interface import ConversationItem, Model, ModelSettings, Usage

if TYPE_CHECKING:
    from papayya.evals import Case, Report


class AgentLike(Protocol):
    """An agent's settings, as they were resolved. Hooks are given one."""

    name: str
    instructions: str | Callable[..., Any] | None
    model: str | Model
    model_settings: ModelSettings
    tools: list[FunctionTool]
    mcp_servers: list[Any]
    handoffs: list[Any]
    bound_guardrails: dict[Phase, list[BoundGuardrail]]
    output_type: Any
    memory: Any
    knowledge: Any
    compactor: Compactor | None
    hooks: Hooks[Any] | None


class Agent:
    """Subclass it, and give the settings as class attributes or as arguments. An argument wins.

    Each run is an item, and its model calls, tools and guardrails are steps. An instance holds one
    conversation, in `history`, and makes one run at a time unless each has a session.
    """

    name: str
    instructions: str | Callable[..., Any] | None = None
    """The system prompt, or a function of `(context)` or `(run_context, agent)` that gives it."""
    model: str | Model = "gpt-5.4-nano"
    model_settings: ModelSettings = None  # type: ignore[assignment]
    tools: list[FunctionTool] = None  # type: ignore[assignment]
    subagents: Sequence["type[Agent] | Subagent"] = ()
    guardrails: Sequence[Guardrail | BoundGuardrail] = ()
    mcp: Sequence[Any] = ()
    output_type: Any = None
    hooks: Hooks[Any] | None = None
    memory: Any = None
    """`"auto"` or a `Memory` is searched before each run and added to after. `"llm"` only gives a tool."""
    knowledge: Any = None
    """Likewise, with a `Knowledge`."""
    compact: Any = False
    """`True`, or a `Compactor` of your own."""
    max_turns: int | None = 10
    """Model calls. The count starts again once a person has decided on a call."""
    max_tokens: int | None = None
    """For the whole run, delegates included."""
    timeout: float | None = None
    """Seconds for the whole run, not counting time parked."""
    budget_usd: float | None = None
    """The item pauses once it has cost this much."""

    handoff: ClassVar = Wiring("handoff")
    delegate: ClassVar = Wiring("delegate")
    h: ClassVar = handoff
    d: ClassVar = delegate

    mcp_servers: list[Any]
    handoffs: list[Any]
    bound_guardrails: dict[Phase, list[BoundGuardrail]]
    compactor: Compactor | None
    _transfers: list[Transfer]
    _own_tools: list[FunctionTool]
    """Those that papayya added to `tools`: delegates, and searches."""
    _spec: ClassVar[AgentSpec]
    _lock: ClassVar = threading.Lock()

    def __init__(
        self,
        *,
        name: str = UNSET,
        instructions: str | Callable[..., Any] | None = UNSET,
        model: str | Model = UNSET,
        model_settings: ModelSettings | None = UNSET,
        tools: Sequence[FunctionTool] | None = UNSET,
        subagents: Sequence["type[Agent] | Subagent"] | None = UNSET,
        guardrails: Sequence[Guardrail | BoundGuardrail] | None = UNSET,
        mcp: Sequence[Any] | None = UNSET,
        output_type: Any = UNSET,
        hooks: Hooks[Any] | None = UNSET,
        memory: Any = UNSET,
        knowledge: Any = UNSET,
        compact: Any = UNSET,
        max_turns: int | None = UNSET,
        max_tokens: int | None = UNSET,
        timeout: float | None = UNSET,
        budget_usd: float | None = UNSET,
    ) -> None:
        given = {setting: value for setting, value in locals().items() if setting != "self"}
        self._overrides = {setting: value for setting, value in given.items() if value is not UNSET}
        self._forget()
        setting_checks.configure(self, Agent, given)
        self._declared = self._resolved = setting_checks.snapshot(self, given)

    def _forget(self) -> None:
        self.history: list[ConversationItem] = []
        """What completed runs have said. Assign to it to change what the next run sees."""
        self.usage, self.last_usage = Usage(), Usage()
        self._in_flight: set[Running] = set()
        self._counted: dict[tuple[str, str], Usage] = {}
        self._remembered: dict[tuple[str, str], None] = {}

    async def run(
        self,
        message: MessageContent | RunState,
        context: Any = None,
        hooks: Hooks[Any] | None = None,
        session: Session | str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run:
        """Answer a message, or resume a paused run. A failure is a `Run` whose status is `error`.

        `context` is for your own code, and the model never sees it. Inside another item, the run joins
        that item. A fence raises `WorkloadPaused`, and an empty account `CreditExhausted`.
        """
        running = Running(self, message, context, hooks, session, options)
        running.begin()
        return await running.finish()

    def run_sync(
        self,
        message: MessageContent | RunState,
        context: Any = None,
        hooks: Hooks[Any] | None = None,
        session: Session | str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run:
        """`run`, for code that is not async."""
        running = Running(self, message, context, hooks, session, options)
        running.begin()
        return running.finish_sync()

    def run_streamed(
        self,
        message: MessageContent | RunState,
        context: Any = None,
        hooks: Hooks[Any] | None = None,
        session: Session | str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunStream:
        """`run`, as events. It starts when you iterate, and ends with the `Run` in `stream.run`."""
        return RunStream(Running(self, message, context, hooks, session, options))

    async def evaluate(
        self,
        dataset: Iterable["Case"],
        *,
        judge: str | Model | None = None,
        threshold: float | None = None,
        thresholds: dict[str, float] | None = None,
        concurrency: int = 8,
        budget_usd: float | None = None,
        run_id: str | None = None,
    ) -> "Report":
        """Run each case as an item, with empty history, and grade it. The report is stored.

        An evaluation that was cut off goes on where it stopped. At `budget_usd` it raises `WorkloadPaused`.
        """
        evaluation = importlib.import_module("papayya.evals.evaluation").Evaluation(
            self, dataset, judge=judge, threshold=threshold, thresholds=thresholds
        )
        report: Report = await evaluation.run(concurrency=concurrency, budget_usd=budget_usd, run_id=run_id)
        return report

    def as_tool(self, tool_name: str | None, tool_description: str | None) -> FunctionTool:
        """This very instance as another agent's delegate. `None` selects the default."""
        return delegate_to(self, tool_name, tool_description)

    @property
    def graph(self) -> Any:
        """A `graphviz.Digraph` of its tools, MCP servers and subagents."""
        return graph.draw(self)

    def _fresh_copy(self) -> Self:
        other = copy.copy(self)
        other._forget()
        return other

    def _is_as_declared(self) -> bool:
        """Whether a worker that builds its class gets the same agent."""
        unchanged = all(
            vars(agent).get(setting) == value
            for agent in reachable_agents(self)
            for setting, value in agent._declared.items()
        )
        return unchanged and not self._overrides and type(self).__init__ is Agent.__init__

    @classmethod
    def _papayya_hostable(cls) -> bool:
        has_name = getattr(cls, "name", None) is not None or cls.__init__ is not Agent.__init__
        return has_name and not inspect.isabstract(cls) and setting_checks.needs_no_arguments(cls)

    @classmethod
    def _papayya_spec(cls) -> AgentSpec:
        if "_spec" not in vars(cls):
            if not setting_checks.needs_no_arguments(cls):
                raise UserError(
                    f"Each item builds its own {cls.__name__}, so its __init__ cannot need arguments."
                )
            cls._spec = spec_for(cls())
        return cls._spec

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={getattr(self, 'name', None)!r})"
