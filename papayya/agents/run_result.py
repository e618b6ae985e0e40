"""`Run`, which says how a call of `Agent.run` ended."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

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
            "trace_id": self.trace.id,
            "usage": {name: getattr(self.usage, name) for name in counts},
            "interruptions": [interruption_data(each) for each in self.interruptions],
            "state": self._state.to_json() if self._state else None,
        }
