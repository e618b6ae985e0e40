"""What a run returns."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from papayya.agents._json_data import as_data
from papayya.agents._loop.trace_builder import ToolCall
from papayya.agents.approvals import Interruption, interruption_data
from papayya.agents.guardrails import GuardrailAudit, GuardrailResults
from papayya.agents.run_state import RunState
from papayya.errors import UserError
from papayya.models.interface import Usage
from papayya.tracing.spans import Trace

RunStatus = Literal["completed", "paused", "error"]


@dataclass
class Run(GuardrailAudit):
    """How one call of `Agent.run` ended."""

    output: Any
    """`None` unless it completed."""
    trace: Trace = field(repr=False)
    usage: Usage
    status: RunStatus = "completed"
    error: str | None = None
    interruptions: list[Interruption] = field(default_factory=list)
    guardrail_results: GuardrailResults = field(default_factory=GuardrailResults, repr=False)
    _: KW_ONLY
    run_id: str = ""
    """Its item's id."""
    tool_calls: tuple[ToolCall, ...] = field(default=(), repr=False)
    _state: RunState | None = field(default=None, repr=False, compare=False)

    def to_state(self) -> RunState:
        """What to decide a paused run's calls on, and then to resume it with."""
        if self._state is None:
            raise UserError(f"Only a paused run has a state, and this one's status is {self.status!r}.")
        return self._state

    def to_payload(self) -> dict[str, Any]:
        """The run as JSON data."""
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
