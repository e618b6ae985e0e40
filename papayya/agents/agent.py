"""`Agent`, the class that users subclass and run."""

import importlib
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, Protocol, TypedDict, Unpack, cast, overload

from typing_extensions import TypeVar

from papayya._util.introspection import Generic
from papayya.agents import graph, subagents
from papayya.agents._evaluation.cases import Case
from papayya.agents._evaluation.reports import Report
from papayya.agents._run.run_call import RunCall, RunOptions
from papayya.agents._run.runner import Runner, spec_for
from papayya.agents._run_context.run_context import RunContext, TContext
from papayya.agents._setup import setting_checks
from papayya.agents._setup.setting_checks import UNSET
from papayya.agents.content import MessageContent
from papayya.agents.definition import AgentDefinition, Subagent
from papayya.agents.guardrails import BoundGuardrail, Guardrail
from papayya.agents.hooks import Hooks
from papayya.agents.run_result import Run
from papayya.agents.run_state import RunState
from papayya.agents.run_stream import RunStream
from papayya.agents.tools.function_tool import FunctionTool
from papayya.context.sessions import Session
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import UserError
from papayya.models.interface import Model, ModelSettings

TOutput = TypeVar("TOutput", default=str, covariant=True)
T = TypeVar("T", covariant=True)


# The classes from here to `Agent` are for type checkers, which follow them to the type of `run.output`.


class _DeclaresClass(Protocol[T]):
    @property
    def output_type(self) -> type[T]: ...


class _DeclaresSpecialForm(Protocol):
    @property
    def output_type(self) -> types.UnionType | typing._SpecialForm: ...


class _InferredOutput(Protocol):
    """A class attribute `output_type` gives the output's type. Without one, the type parameter does."""

    @overload
    def __get__(self, agent: _DeclaresClass[T], owner: object) -> T: ...
    @overload
    def __get__(self, agent: _DeclaresSpecialForm, owner: object) -> Any: ...
    @overload
    def __get__(self, agent: "Agent[Any, T]", owner: object) -> T: ...


class _AgentWithOutput(Protocol[T]):
    @property
    def _inferred_output(self) -> T: ...


class _OtherSettings(TypedDict, total=False):
    """The constructor's arguments besides `output_type`."""

    name: str
    instructions: str | Callable[..., Any] | None
    model: str | Model | Sequence[str | Model]
    model_settings: ModelSettings | None
    tools: Sequence[FunctionTool] | None
    subagents: Sequence[type[AgentDefinition] | Subagent] | None
    continue_with_last_agent: bool
    guardrails: Sequence[Guardrail | BoundGuardrail] | None
    mcp: Sequence[Any] | None
    output_retries: int
    hooks: Hooks[Any] | None
    memory: Any
    knowledge: Any
    compact: Any
    max_turns: int | None
    max_tokens: int | None
    timeout: float | None
    budget_usd: float | None
    require_named_approver: bool


class Agent(AgentDefinition, Generic[TContext, TOutput]):
    """Calls a model and its tools until the model answers. Subclass it to declare an agent.

    Give each setting as a class attribute, or as a constructor argument, which wins. Each run is an item
    whose model calls, tools and guardrails are steps, so it continues after a crash. An instance holds one
    conversation in `history`, so it makes one run at a time unless each run has a session.

    Both type parameters are optional. With `class Support(Agent[Account])`, a type checker refuses a
    `context` that is not an `Account`. It infers the output's type from the class attribute `output_type`,
    or from the constructor's argument if the subclass is generic: `class Helper(Agent[Any, T])`.

    Raises:
        UserError: A setting cannot work, or a public class attribute is not a setting.

    Example:
        class Support(Agent):
            name = "support"
            instructions = "Answer questions about orders."
            tools = [find_order]

        print(Support().run_sync("Where is order 7?").output)
    """

    _inferred_output: _InferredOutput
    _spec: ClassVar[AgentSpec]

    @overload
    def __init__(self, *, output_type: type[TOutput], **settings: Unpack[_OtherSettings]) -> None: ...
    @overload
    def __init__(self, *, output_type: object = ..., **settings: Unpack[_OtherSettings]) -> None: ...
    def __init__(
        self,
        *,
        name: str = UNSET,
        instructions: str | Callable[..., Any] | None = UNSET,
        model: str | Model | Sequence[str | Model] = UNSET,
        model_settings: ModelSettings | None = UNSET,
        tools: Sequence[FunctionTool] | None = UNSET,
        subagents: Sequence[type[AgentDefinition] | Subagent] | None = UNSET,
        continue_with_last_agent: bool = UNSET,
        guardrails: Sequence[Guardrail | BoundGuardrail] | None = UNSET,
        mcp: Sequence[Any] | None = UNSET,
        output_type: Any = UNSET,
        output_retries: int = UNSET,
        hooks: Hooks[Any] | None = UNSET,
        memory: Any = UNSET,
        knowledge: Any = UNSET,
        compact: Any = UNSET,
        max_turns: int | None = UNSET,
        max_tokens: int | None = UNSET,
        timeout: float | None = UNSET,
        budget_usd: float | None = UNSET,
        require_named_approver: bool = UNSET,
    ) -> None:
        """Each argument overrides the class attribute of the same name, even when the argument is `None`."""
        given = {setting: value for setting, value in locals().items() if setting != "self"}
        if type(self) is Agent:
            raise UserError('Agent is a base class. Subclass it: class Helper(Agent): name = "helper".')
        self._overrides = {setting: value for setting, value in given.items() if value is not UNSET}
        self._clear_run_state()
        setting_checks.configure(self, given)
        self._declared = self._resolved = setting_checks.snapshot(self, given)

    async def run(
        self: _AgentWithOutput[T],
        message: MessageContent | RunState,
        context: TContext | None = None,
        hooks: Hooks[Any] | None = None,
        session: Session | str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[T]:
        """Answer a message, or resume a run that paused for approval.

        Inside another item, the run joins that item unless it has a `run_id` of its own.

        Args:
            message: Text, a list of parts such as text and images, or the `RunState` of a paused run.
            context: Any object. Tools, hooks and instructions get it, and the model never sees it.
            hooks: Callbacks for the events of every agent in the run. The default is `LoggingHooks`.
            session: A `Session`, or its id, that holds the conversation in place of `history`.
            **options: `user_id`, `run_id`, `item_id` and `partition_key`. Calling again with the same
                `run_id` continues that run, or returns its result.

        Returns:
            A `Run`. A failure of the model, a guardrail or a ceiling is a `Run` whose status is `"error"`.

        Raises:
            UserError: An argument cannot work, or this instance already has a run in flight.
            WorkloadPaused: A fence, such as `budget_usd`, paused the item.
            CreditExhausted: The provider's account is out of credit.
            OperatorError: The `run_id` was already used for another message.

        Example:
            run = await Support().run("Where is order 7?", session="ada")
            print(run.output if run.status == "completed" else run.error)
        """
        call = RunCall(cast(AgentDefinition, self), message, context, hooks, session, options)
        return await Runner(call).finish()

    def run_sync(
        self: _AgentWithOutput[T],
        message: MessageContent | RunState,
        context: TContext | None = None,
        hooks: Hooks[Any] | None = None,
        session: Session | str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[T]:
        """Answer a message or resume a paused run, blocking until it ends. `run` describes the arguments."""
        call = RunCall(cast(AgentDefinition, self), message, context, hooks, session, options)
        return Runner(call).finish_sync()

    def run_streamed(
        self: _AgentWithOutput[T],
        message: MessageContent | RunState,
        context: TContext | None = None,
        hooks: Hooks[Any] | None = None,
        session: Session | str | None = None,
        **options: Unpack[RunOptions],
    ) -> RunStream[T]:
        """Answer a message or resume a paused run, as a stream of events. `run` describes the arguments.

        The run starts when you iterate, and leaving the loop early cancels it.

        Example:
            stream = Support().run_streamed("Where is order 7?")
            async for event in stream:
                if event.type == "raw_response_event":
                    print(event.data.text or "", end="")
            print(stream.run.status)
        """
        call = RunCall(cast(AgentDefinition, self), message, context, hooks, session, options)
        return RunStream(lambda: Runner(call))

    async def evaluate(
        self,
        dataset: Iterable[Case],
        *,
        judge: str | Model | None = None,
        threshold: float | None = None,
        thresholds: dict[str, float] | None = None,
        concurrency: int = 8,
        budget_usd: float | None = None,
        run_id: str | None = None,
        batch: bool = False,
        batch_deadline: float | timedelta | None = None,
    ) -> Report:
        """Run each case as an item with an empty history, grade the answers, and store the report.

        An evaluation that was interrupted continues where it stopped when you call this again.

        Args:
            dataset: The cases, such as a `Dataset`.
            judge: The model that grades. By default it is the agent's model, if that is given by name.
            threshold: The passing score of every metric, from 0 to 1. See `DEFAULT_THRESHOLDS`.
            thresholds: Passing scores by the name of the metric. They override `threshold`.
            concurrency: How many cases run at once.
            budget_usd: The most dollars that the agent and the judge may spend in all.
            run_id: The id of the run whose items the cases are.
            batch: Send the agent's and the judge's requests through the providers' batch APIs.
            batch_deadline: How long to wait for batches, as a `timedelta` or in seconds.

        Raises:
            UserError: An argument cannot work.
            WorkloadPaused: The evaluation reached `budget_usd`.
        """
        # An evaluation is a run of items, so it needs the client, whose package is above this one.
        evaluation = importlib.import_module("papayya.evals.evaluation").Evaluation(
            self, dataset, judge=judge, threshold=threshold, thresholds=thresholds
        )
        report: Report = await evaluation.run(
            concurrency=concurrency,
            budget_usd=budget_usd,
            run_id=run_id,
            batch=batch,
            batch_deadline=batch_deadline,
        )
        return report

    def as_tool(self, tool_name: str | None, tool_description: str | None) -> FunctionTool:
        """Make this instance a delegate, to list in another agent's `tools`.

        Args:
            tool_name: The tool's name, or `None` to make it from the agent's name.
            tool_description: What the model reads about it, or `None` to use the class's docstring.
        """
        return subagents.delegate_to(self, tool_name, tool_description)

    @property
    def graph(self) -> Any:
        """A `graphviz.Digraph` of the agent's tools, MCP servers and subagents. Needs the `graph` extra."""
        return graph.draw(self)

    async def _answer_as_delegate(self, message: str, ctx: RunContext[Any]) -> Any:
        run = await self._fresh_copy().run(message, ctx.context, user_id=ctx.user_id)
        return run.output if run.status == "completed" else f"error: {run.error or 'it waits for approval'}"

    @classmethod
    def _has_own_init(cls) -> bool:
        return cls.__init__ is not Agent.__init__

    @classmethod
    def _papayya_hostable(cls) -> bool:
        """Return whether a host should offer this class when it finds it in an app's module."""
        has_name = getattr(cls, "name", None) is not None or cls._has_own_init()
        return has_name and not inspect.isabstract(cls) and subagents.needs_no_arguments(cls)

    @classmethod
    def _papayya_spec(cls) -> AgentSpec:
        """Return what a host needs to run this class as an item's agent."""
        if "_spec" not in vars(cls):
            if not subagents.needs_no_arguments(cls):
                raise UserError(
                    f"Each item builds its own {cls.__name__}, so its __init__ cannot need arguments."
                )
            cls._spec = spec_for(cls())
        return cls._spec

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={getattr(self, 'name', None)!r})"
