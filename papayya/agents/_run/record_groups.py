"""Gives each run in an item a group, by which the run finds its own records in every attempt."""

from papayya._serialization import digests, values
from papayya.agents._loop.journal import key_for
from papayya.agents._run.run_input import RunInput
from papayya.agents._run_context.run_context import shared_context
from papayya.agents.definition import AgentDefinition
from papayya.durable.active_context import Frame

ROOT_GROUP = "run"
"""The group of a run that is its item's whole body."""


def group_in(frame: Frame, agent: AgentDefinition, input: RunInput, item_id: str | None) -> str:
    """Return the group of a run that joins the frame's item.

    Runs with the same agent and input are numbered in the order that they start. Concurrent runs may start
    in any order, so they are also told apart by `item_id`, or else by context and constructor arguments.
    """
    attempt, scope = frame.attempt, frame.scope
    first_seen = shared_context(attempt, input.context).fingerprint
    given = [first_seen, digests.fingerprint(values.encode_lossy(agent._overrides))]
    which = item_id if item_id is not None else given if attempt.in_branch(scope) else None
    traits = (agent.name, digests.digest([input.identity, which]))
    return key_for(scope.key, *traits, attempt.number_call(scope, *traits))
