"""`RunState`, with which the caller of a paused run decides its tool calls and resumes it."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pydantic

from papayya._fences import MAX_REJECTION_CHARACTERS
from papayya._ledger.rows.approval_rows import NEEDS_NAME, StateRuling, names_someone
from papayya.agents import guardrails
from papayya.agents._run.run_input import RunInput, checked_history, checked_session
from papayya.agents._run_context import run_context
from papayya.agents._run_context.context_types import ContextType
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.approvals import Interruption, interruption_data, requires_named_approver
from papayya.agents.definition import AgentDefinition
from papayya.agents.guardrails import GuardrailAudit, GuardrailRecord, GuardrailResults
from papayya.agents.subagents import find_agent, reachable_agents, reachable_guardrails
from papayya.agents.tools.parameters import problems_of
from papayya.errors import InputError, UserError
from papayya.models.interface import ConversationItem, counts_of, usage_of
from papayya.tracing.spans import Trace

SCHEMA_VERSION = 1


@dataclass
class Transcript:
    """The conversation of a paused run."""

    items: list[ConversationItem]
    """The messages, oldest first, in the Chat Completions format."""
    start: int = 0
    """The position of the run's own message. The messages before it are history."""


@dataclass(kw_only=True, eq=False)
class RunState(GuardrailAudit):
    """A run that waits for approval. Decide its `pending` calls, then pass it to `Agent.run` as the message.

    A state can be resumed once. Calls that are left undecided make the run pause again.

    Example:
        state = run.to_state()
        for call in state.pending:
            state.approve(call)
        run = await agent.run(state)
    """

    run_id: str
    """The id of the run's item."""
    agent: Any
    """The `Agent` that had the conversation when the run paused. Resume on the run's first agent."""
    pending: list[Interruption]
    """The tool calls that wait for a decision."""
    transcript: Transcript = field(repr=False)
    """The conversation up to the pause."""
    ready_results: list[ConversationItem] = field(repr=False)
    """The results of the same reply's other calls, which did not have to wait."""
    run_context: RunContext[Any] = field(repr=False)
    """The context that the run resumes with. After `from_json`, put live objects back in its `context`."""
    trace: Trace = field(repr=False)
    """The run's trace so far. After `from_json` it has no spans."""
    guardrail_results: GuardrailResults = field(repr=False)
    """The result of every guardrail that has run so far."""
    _starter: str
    """The name of the run's first agent."""
    _known: int
    """How many of the run's records the context already shows the changes of."""
    _session_id: str | None
    _session_is_configured: bool
    """Whether the session is in the configured database, so that its id is enough to find it."""
    _rulings: dict[str, StateRuling] = field(default_factory=dict)
    _saved_context: Any = field(default=None, repr=False)
    """The context as JSON gave it, until it has been given its declared type."""

    @property
    def paused_message(self) -> ConversationItem:
        """The model's message that made the calls."""
        return self.transcript.items[-1]

    def approve(self, interruption: Interruption, *, always: bool = False, by: str | None = None) -> None:
        """Let a call run when the state is resumed.

        Args:
            interruption: One of `pending`.
            always: Also approve the same tool's other calls, now and later in this run.
            by: Who decided, for the record. An agent with `require_named_approver` needs it.

        Raises:
            UserError: The state does not wait on that call.
        """
        self._decide(interruption, True, always, None, by)

    def reject(
        self,
        interruption: Interruption,
        *,
        always: bool = False,
        rejection_message: str | None = None,
        by: str | None = None,
    ) -> None:
        """Keep a call from running when the state is resumed.

        Args:
            interruption: One of `pending`.
            always: Also reject the same tool's other calls, now and later in this run.
            rejection_message: What the model reads as the result. The default says that a person refused.
            by: Who decided, for the record.

        Raises:
            UserError: The state does not wait on that call, or the message is too long.
        """
        most = MAX_REJECTION_CHARACTERS
        if not isinstance(rejection_message, str | None) or len(rejection_message or "") > most:
            raise UserError(f"rejection_message must be text of at most {most:,} characters.")
        self._decide(interruption, False, always, rejection_message, by)

    def _decide(
        self, interruption: Interruption, approve: bool, always: bool, message: str | None, by: str | None
    ) -> None:
        if not isinstance(by, str | None):
            raise UserError(f"by must be text that names a person, not {by!r}.")
        if not isinstance(interruption, Interruption):
            raise UserError(f"Pass one of the state's `pending` interruptions itself, not {interruption!r}.")
        if (id := interruption.call_id) not in [each.call_id for each in self.pending]:
            raise UserError(f"This state does not wait on {id!r}. Pass one of its `pending`.")
        self._rulings[id] = StateRuling(
            approve=approve, call_id=id, always=bool(always), message=message, by=by
        )

    def to_json(self) -> dict[str, Any]:
        """Return JSON data that `from_json` reads in any process. It omits live objects in the context."""
        # A call may belong to a run inside a tool, whose agent `from_json` could not find by name.
        known = {agent.name for agent in reachable_agents(self.agent)}
        pending = [e if e.agent.name in known else replace(e, agent=self.agent) for e in self.pending]
        data = {
            "schema_version": SCHEMA_VERSION,
            "run_id": self.run_id,
            "starter": self._starter,
            "agent": self.agent.name,
            "pending": [interruption_data(each) for each in pending],
            "decisions": [
                {"call_id": id, "approve": each.approve, "always": each.always, "message": each.message}
                | ({} if each.by is None else {"by": each.by})
                for id, each in self._rulings.items()
            ],
            "items": self.transcript.items,
            "start": self.transcript.start,
            "ready_results": self.ready_results,
            "context": run_context.saved_form(self.run_context.context),
            "user_id": self.run_context.user_id,
            "session_id": self._session_id,
            "session_is_configured": self._session_is_configured,
            "usage": counts_of(self.run_context.usage),
            "known": self._known,
            "trace_id": self.trace.id,
            "start_time": self.trace.start_time,
            "guardrails": guardrails.records_of(self.guardrail_results),
        }
        return dict(json.loads(json.dumps(data)))

    def to_string(self) -> str:
        """Return the data of `to_json` as JSON text, which `from_string` reads."""
        return json.dumps(self.to_json())

    @classmethod
    def from_json(cls, initial_agent: AgentDefinition, state_json: dict[str, Any]) -> "RunState":
        """Rebuild a state, with any decisions that were made on it.

        Args:
            initial_agent: An instance of the agent that the run started with.
            state_json: What `to_json` returned.

        Raises:
            UserError: The data is not a state, or it names an agent that `initial_agent` does not lead to.
        """
        if isinstance(initial_agent, type):
            raise UserError(f"Pass an instance as initial_agent: {initial_agent.__name__}().")
        version = state_json.get("schema_version", 1) if isinstance(state_json, dict) else SCHEMA_VERSION
        if version != SCHEMA_VERSION:
            raise UserError(
                f"This state has the unknown schema_version {version!r}. Upgrade papayya to read it."
            )
        try:
            stored = _Stored.model_validate(state_json)
        except pydantic.ValidationError as error:
            raise UserError(f"This is not what RunState.to_json gives ({problems_of(error)}).") from None
        context, waiting = run_context.as_fields(stored.context), {each.call_id for each in stored.pending}
        state = cls(
            run_id=stored.run_id,
            agent=find_agent(initial_agent, stored.agent),
            pending=[
                Interruption(each.name, each.arguments, each.call_id, find_agent(initial_agent, each.agent))
                for each in stored.pending
            ],
            transcript=Transcript(stored.items, stored.start),
            ready_results=stored.ready_results,
            run_context=RunContext(context, stored.user_id, usage_of(stored.usage)),
            trace=Trace(stored.trace_id, type(initial_agent).__name__, stored.start_time),
            guardrail_results=guardrails.results_from(stored.guardrails, reachable_guardrails(initial_agent)),
            _starter=stored.starter,
            _known=stored.known,
            _session_id=stored.session_id,
            _session_is_configured=stored.session_is_configured,
            _rulings={d.call_id: StateRuling(**dict(d)) for d in stored.decisions if d.call_id in waiting},
            _saved_context=context,
        )
        state._check_starter(initial_agent)
        # The caller may yet replace a context that does not fit. If not, the resume raises the error.
        with contextlib.suppress(UserError):
            state._type_context(initial_agent)
        return state

    @classmethod
    def from_string(cls, initial_agent: AgentDefinition, state_string: str) -> "RunState":
        """Rebuild a state from the text that `to_string` returned. Otherwise it is like `from_json`."""
        try:
            data = json.loads(state_string)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"This is not what RunState.to_string gives ({error}).") from None
        return cls.from_json(initial_agent, data)

    def _type_context(self, agent: AgentDefinition) -> None:
        """Give a context that came from JSON the type that the agent declares, or raise `UserError`."""
        if self._saved_context is not None and self.run_context.context is self._saved_context:
            try:
                self.run_context.context = ContextType(agent, has_begun=True).from_state(self._saved_context)
            except InputError as error:
                raise UserError(f"{error} To give another, assign state.run_context.context.") from None
        self._saved_context = None

    def _input_for(self, agent: AgentDefinition, session: Any) -> RunInput:
        """Return the input to resume with. Raises `UserError` unless the agent and session are the run's."""
        self._check_starter(agent)
        self._check_approvers(agent)
        self._type_context(agent)
        items, at, paused = self.transcript.items, self.transcript.start, self.run_context
        given = self._session_id if session is None and self._session_is_configured else session
        session = checked_session(given, paused.user_id)
        history = checked_history(items[:at]) if session is None else []
        input = RunInput(items[at]["content"], history, paused.context, paused.user_id, session)
        if input.session_id != self._session_id:
            had = "no session" if self._session_id is None else f"the session {self._session_id!r}"
            raise UserError(f"This run started with {had}. Resume it with the same.")
        return input

    def _check_approvers(self, agent: AgentDefinition) -> None:
        unnamed = [id for id, each in self._rulings.items() if each.approve and not names_someone(each.by)]
        if unnamed and requires_named_approver(agent):
            raise UserError(f"Call {unnamed[0]!r} still waits, because {NEEDS_NAME}")

    def _check_starter(self, agent: AgentDefinition) -> None:
        if agent.name != self._starter:
            raise UserError(
                f"This run started with agent {self._starter!r}. Resume it on that, not {agent.name!r}."
            )


class _Pending(pydantic.BaseModel):
    name: str
    arguments: str
    call_id: str
    agent: str


class _Decision(pydantic.BaseModel):
    call_id: str
    approve: pydantic.StrictBool
    always: pydantic.StrictBool
    message: str | None = pydantic.Field(max_length=MAX_REJECTION_CHARACTERS)
    by: str | None = None


class _Stored(pydantic.BaseModel):
    """The JSON form of a state. It may have come from an untrusted client."""

    schema_version: Literal[1]
    run_id: str = pydantic.Field(min_length=1)
    starter: str
    agent: str
    pending: list[_Pending] = pydantic.Field(min_length=1)
    decisions: list[_Decision]
    items: list[dict[str, Any]]
    start: pydantic.NonNegativeInt
    ready_results: list[dict[str, Any]]
    context: Any
    user_id: str | None
    session_id: str | None
    session_is_configured: bool
    usage: list[pydantic.NonNegativeInt] = pydantic.Field(min_length=7, max_length=7)
    known: pydantic.NonNegativeInt
    trace_id: str
    start_time: float
    guardrails: list[GuardrailRecord]

    @pydantic.model_validator(mode="after")
    def _has_its_message(self) -> "_Stored":
        if not any(item.get("role") == "user" and "content" in item for item in self.items[self.start :][:1]):
            raise ValueError("its conversation lacks the run's message")
        return self
