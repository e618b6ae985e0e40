"""Builds the `Item` for work that this process hosts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from papayya._ledger.rows import item_rows
from papayya._util.display_text import SURROGATE
from papayya._util.temporal_names import MAX_NAME_BYTES, size_of
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.local_backend import LocalBackend
from papayya.durable.agent_spec import AgentSpec, CallStyle, default_version
from papayya.durable.item import Item
from papayya.durable.item_creation import MAX_ID_BYTES, check_id, new_checkpoint
from papayya.durable.types import DurableRunConfig, RunCheckpoint
from papayya.worker.connections import Connections


def describe_item(config: DurableRunConfig, version: str | None) -> RunCheckpoint:
    """Check and describe a new item. If an item is active, its run is the new one's `parent_run_id`."""
    parent = config.parent_run_id or active_context.spawning_run_id()
    checkpoint = new_checkpoint(dataclasses.replace(config, parent_run_id=parent), version)
    for what, name in (("The agent's name", checkpoint.agent), ("run_id", checkpoint.run_id)):
        if config.store is None and ("\0" in name or SURROGATE.search(name)):
            raise ValueError(f"{what} names a workflow, so it cannot hold NUL or a lone surrogate: {name!r}.")
    return checkpoint


def host_item(
    config: DurableRunConfig,
    connections: Connections | None = None,
    *,
    agent: AgentSpec | None = None,
    call_style: CallStyle | None = None,
    direct: bool = True,
    identity: object = None,
    resuming: Sequence[str] = (),
    **fields: Any,
) -> Item:
    """Make an unopened item, on `config.store` if there is one, and otherwise on Temporal.

    With a `call_style`, a worker can take the item over. `identity` is the part of its input that must be
    the same when its id is used again. `resuming` has the ids of the tool calls that a paused run resumes.
    `fields` are more fields of the item's row.
    """
    if config.store is None and isinstance(config.run_id, str):
        _check_workflow_id(config.run_id, connections or Connections.current())
    checkpoint = describe_item(config, agent.version if agent else default_version())
    if config.store is not None:
        opener = LocalBackend.opener(config.store)
    else:
        connections = connections or Connections.current()
        opener = connections.item_opener(agent, call_style, direct=direct, identity=identity, **fields)
    limits = agent.limits if agent else None
    return Item._on(ItemAttempt(checkpoint, opener, limits=limits, resuming=resuming))


def _check_workflow_id(id: str, connections: Connections) -> None:
    """Refuse an id that Temporal cannot store. Version 0.1.0 allowed one more byte, and its items resume."""
    if not (MAX_NAME_BYTES < size_of(id) <= MAX_ID_BYTES and connections.read(item_rows.get, id)):
        check_id("run_id", id, limit=MAX_NAME_BYTES)
