"""Builds the `Item` for work that this process hosts."""

import dataclasses
from collections.abc import Sequence

from papayya._settings import Settings
from papayya._util.display_text import SURROGATE
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Backend, LocalBackend
from papayya.durable.agent_spec import AgentSpec, CallStyle, default_version
from papayya.durable.item import Item
from papayya.durable.item_creation import new_checkpoint
from papayya.durable.types import DurableRunConfig, RunCheckpoint
from papayya.worker.connections import Connections


def describe_item(config: DurableRunConfig, version: str | None) -> RunCheckpoint:
    """The checked description of a new item, as a child of the active item if there is one."""
    parent = config.parent_run_id or active_context.spawning_run_id()
    checkpoint = new_checkpoint(dataclasses.replace(config, parent_run_id=parent), version)
    for what, name in (("The agent's name", checkpoint.agent), ("run_id", checkpoint.run_id)):
        if config.store is None and ("\0" in name or SURROGATE.search(name)):
            raise ValueError(f"{what} names a workflow, so it cannot hold NUL or a lone surrogate: {name!r}.")
    return checkpoint


def host_item(
    config: DurableRunConfig,
    *,
    project: Connections | None = None,
    agent: AgentSpec | None = None,
    call_style: CallStyle | None = None,
    direct: bool = True,
    identity: object = None,
    resuming: Sequence[str] = (),
) -> Item:
    """An unopened item: on `config.store`, else on Temporal. `call_style` lets workers take it over."""
    checkpoint = describe_item(config, agent.version if agent else default_version())
    backend: Backend
    if config.store is not None:
        backend = LocalBackend(config.store)
    else:
        backend = (project or Connections.of(Settings.load())).new_backend(
            agent, call_style, direct=direct, identity=identity
        )
    return Item._on(
        ItemAttempt(checkpoint, backend, limits=agent.limits if agent else None, resuming=resuming)
    )
