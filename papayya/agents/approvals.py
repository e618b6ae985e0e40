"""Describes the tool calls that wait for a person. `tools/approval_rules.py` decides which calls wait."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from papayya.agents.definition import AgentDefinition
from papayya.agents.subagents import reachable_agents
from papayya.errors import WorkloadPaused


@dataclass(frozen=True)
class Interruption:
    """A tool call that waits for a person. Pass it to `RunState.approve` or `RunState.reject`."""

    name: str
    """The tool's name."""
    arguments: str
    """The arguments that the model gave, as a JSON object."""
    call_id: str
    """Identifies the call within its item, as in `papayya approve ITEM CALL_ID`."""
    agent: Any
    """The `Agent` whose model made the call, which may be a subagent."""


def interruption_data(interruption: Interruption) -> dict[str, str]:
    """Return the interruption as JSON data, in which its agent is a name."""
    return {**vars(interruption), "agent": interruption.agent.name}


def requires_named_approver(root: AgentDefinition) -> bool:
    """Return whether approvals in a run of `root` must name a person. Any agent in the run can require it."""
    return any(agent.require_named_approver for agent in reachable_agents(root))


class ApprovalPending(WorkloadPaused):
    """Unwinds the body of an item that has parked until these calls are approved or rejected."""

    def __init__(self, reason: str, run_id: str | None = None, interruptions: Sequence[Interruption] = ()):
        super().__init__(reason, run_id)
        self.interruptions = list(interruptions)
