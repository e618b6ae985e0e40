"""`Run`, which says how a call of `Agent.run` ended."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self

from typing_extensions import TypeVar

from papayya._util.introspection import Generic
from papayya.agents._json_data import as_data
from papayya.agents.approvals import Interruption, interruption_data
from papayya.agents.guardrails import GuardrailAudit, GuardrailResults
from papayya.agents.run_state import RunState
from papayya.errors import UserError
from papayya.models.interface import Usage
from papayya.tracing.spans import Trace

TOutput = TypeVar("TOutput", default=Any, covariant=True)

RunStatus = Literal["completed", "paused", "error"]
"""How a call of `Agent.run` ended. `"paused"` means that tool calls wait for approval."""


@dataclass(frozen=True)
class ToolCall:
    """A tool call that ran. Nothing in it is redacted."""

    name: str
    """The tool's name."""
    arguments: str
    """The arguments that it ran with, as a JSON object."""
    output: str
    """Its result or its error, as the text that the model read."""
    children: tuple["ToolCall", ...] = ()
    """If the tool is a delegate, the calls that the delegate made."""


@dataclass
class Run(GuardrailAudit, Generic[TOutput]):
    """How one call of `Agent.run` ended. Check `status` first, since a run that fails does not raise."""

    output: TOutput
    """The final answer, as text or as the agent's `output_type`. It is `None` unless the run completed.

    After a handoff it has the `output_type` of the agent that answered, which a type checker cannot know.
    """
    trace: Trace = field(repr=False)
    """The run's spans, across all its pauses and restarts."""
    usage: Usage
    """The tokens and requests used, delegates included. After a `RunState`, only those used since."""
    status: RunStatus = "completed"
    """`"completed"`, `"error"`, or `"paused"` while tool calls wait for approval."""
    error: str | None = None
    """What went wrong, if the status is `"error"`."""
    interruptions: list[Interruption] = field(default_factory=list)
    """The tool calls that wait for approval, if the status is `"paused"`."""
    guardrail_results: GuardrailResults = field(default_factory=GuardrailResults, repr=False)
    """The result of every guardrail that ran, whether or not it tripped."""
    _: KW_ONLY
    run_id: str = ""
    """The id of the run's item. Pass it to `Agent.run` to continue the run, or look it up with the client."""
    tool_calls: tuple[ToolCall, ...] = field(default=(), repr=False)
    """The tool calls that ran, in the order that the model asked for them. Handoffs are not included."""
    _state: RunState | None = field(default=None, repr=False, compare=False)

    @property
    def last_agent(self) -> Any:
        """The `Agent` that had the conversation when the run answered, paused or failed.

        That is the run's first agent or the target of a handoff, and never a delegate. An agent cannot be
        stored, so this is `None` on a `Run` that was copied, pickled, or read from a step's record.
        """
        return vars(self).get("_last_agent")

    def _ended_with(self, agent: Any) -> Self:
        """Set `last_agent`. It is not a field, because a `Run` with such a field could not be stored."""
        vars(self)["_last_agent"] = agent
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last_agent"}

    def to_state(self) -> RunState:
        """Return the state on which you decide a paused run's calls, and with which you then resume it.

        Raises:
            UserError: The run is not paused.
        """
        if self._state is None:
            raise UserError(f"Only a paused run has a state, and this one's status is {self.status!r}.")
        return self._state

    def to_payload(self) -> dict[str, Any]:
        """Return the run as JSON data, as the HTTP server sends it. A paused run's includes its `state`."""
        counts = ("input_tokens", "output_tokens", "total_tokens", "requests")
        return {
            "run_id": self.run_id,
            "status": self.status,
            "output": as_data(self.output),
            "error": self.error,
            "last_agent": None if self.last_agent is None else self.last_agent.name,
            "trace_id": self.trace.id,
            "usage": {name: getattr(self.usage, name) for name in counts},
            "interruptions": [interruption_data(each) for each in self.interruptions],
            "state": self._state.to_json() if self._state else None,
        }
