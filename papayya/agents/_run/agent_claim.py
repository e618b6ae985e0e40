"""A run's claim on an `Agent` instance, through which the run adds to the instance's history and usage."""

import threading
from typing import Any

from papayya.agents.definition import AgentDefinition
from papayya.errors import UserError
from papayya.models.interface import ConversationItem, Usage, counts_of, usage_of, usage_since

RunKey = tuple[str, str]
"""The id of a run's item, and the run's group in that item."""

_MAX_RUNS_KEPT = 1000

_lock = threading.Lock()


class Running:
    """Stands for one run in an agent's `_in_flight`.

    Never rename this class. When an agent is a step's argument, this name is part of the key of the step's
    record. With another name, steps that are already recorded would run, and be paid for, again.
    """


class AgentClaim:
    """Once it is released, the run no longer changes the instance, whatever the run still does."""

    def __init__(self, agent: AgentDefinition, *, uses_history: bool) -> None:
        """Raises `UserError` if the run would use the instance's history while another run is in flight."""
        self._agent, self._running = agent, Running()
        with _lock:
            if uses_history and agent._in_flight:
                name = type(agent).__name__
                raise UserError(
                    f"This {name} already has a run in flight, and they would share its history. "
                    f"Give each run a session, or an instance of its own: {name}().run(...)."
                )
            agent._in_flight.add(self._running)

    def release(self) -> None:
        self._agent._in_flight.discard(self._running)

    def add_usage(self, run: RunKey, before: Usage, total: Usage | None) -> None:
        """Count each of the run's tokens once, however many calls the run takes.

        `before` is the run's usage when this call began. `total` is its usage now, or `None` if the call
        was refused before it read the run's records.
        """
        agent = self._agent
        with _lock:
            if self._running in agent._in_flight:
                agent.last_usage = usage_since(total or before, before)
                if total is not None:
                    agent.usage.add(usage_since(total, agent._counted.get(run, before)))
                    _keep(agent._counted, run, usage_of(counts_of(total)))

    def set_history(self, run: RunKey, history: list[ConversationItem]) -> None:
        """Set the history that a completed run leaves, unless the run is already part of the history."""
        agent = self._agent
        if self._running in agent._in_flight and (run not in agent._remembered or not agent.history):
            agent.history = history
            _keep(agent._remembered, run, None)


def _keep(recent: dict[RunKey, Any], run: RunKey, value: object) -> None:
    recent[run] = value
    if len(recent) > _MAX_RUNS_KEPT:
        del recent[next(iter(recent))]
