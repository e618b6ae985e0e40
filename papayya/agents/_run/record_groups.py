"""Tells apart the runs that have joined one item, so that each finds its own records in every drive."""

from typing import TYPE_CHECKING

from papayya._serialization import digests, values
from papayya.agents._loop.journal import key_for
from papayya.agents._run.run_input import RunInput
from papayya.agents._run_context.run_context import sighting_of
from papayya.durable.active_context import Frame

if TYPE_CHECKING:
    from papayya.agents.agent import Agent

ROOT_GROUP = "run"
"""The group of a run that is its item's whole body."""


def group_in(frame: Frame, agent: "Agent", start: RunInput, key: str | None) -> str:
    """Alike runs are numbered as they arrive. Branches arrive in any order, so more must be alike there."""
    with frame.attempt.lock:
        first_seen = sighting_of(frame.attempt, start.context).fingerprint
        given = [first_seen, digests.fingerprint(values.encode_lossy(agent._overrides))]
        which = key if key is not None else given if frame.scope.in_branch() else None
        traits = (agent.name, digests.digest([start.identity, which]))
        frame.scope.counts[traits] += 1
        return key_for(frame.scope.key, *traits, frame.scope.counts[traits])
