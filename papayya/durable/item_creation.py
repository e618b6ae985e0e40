"""Checks the ids and names that an item is given, and builds the checkpoint of a new item."""

import uuid

from papayya._util.clock import timestamp
from papayya._util.temporal_names import MAX_NAME_BYTES, size_of
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.durable.types import DurableRunConfig, RunCheckpoint

MAX_ID_BYTES = 256
"""The limit of an id that the ledger keeps. One that names a workflow has `MAX_NAME_BYTES` instead."""


def check_id(
    what: str, value: object, error: type[Exception] = ValueError, *, limit: int = MAX_ID_BYTES
) -> None:
    """Raise `error` unless the value can be an id. `what` names it in the message."""
    if not isinstance(value, str) or not value.strip():
        raise error(f"{what} must be a non-empty string, not {value!r}.")
    if size_of(value) > limit:
        raise error(f"{what} is longer than {limit} bytes: {value[:40]!r}… Use a shorter one.")


def check_agent_name(name: object) -> None:
    check_id("The agent's name", name, limit=MAX_NAME_BYTES)
    if str(name).startswith(RESERVED_PREFIX):
        raise ValueError(
            f"Names that start with {RESERVED_PREFIX!r} are reserved. Rename the agent {name!r}."
        )


def new_checkpoint(config: DurableRunConfig, agent_version: str | None) -> RunCheckpoint:
    """The checkpoint of the new item that a config describes. Raises `ValueError` for a bad config."""
    tenant = config.partition_key
    if config.metadata is not None and not isinstance(config.metadata, dict):
        raise ValueError(f"metadata must be a dict, not {type(config.metadata).__name__}.")
    if tenant is None and config.metadata and isinstance(config.metadata.get("partition_key"), str):
        tenant = config.metadata["partition_key"]
    item_id = None if config.item_id is None else str(config.item_id)
    check_agent_name(config.agent)
    for what, value in (("run_id", config.run_id), ("item_id", item_id), ("partition_key", tenant)):
        if value is not None:
            check_id(what, value)
    now = timestamp()
    return RunCheckpoint(
        run_id=config.run_id or str(uuid.uuid4()),
        agent=config.agent,
        tasks=[],
        status="running",
        created_at=now,
        updated_at=now,
        item_id=item_id,
        input_snapshot=config.input_snapshot,
        agent_version=agent_version,
        metadata=config.metadata,
        partition_key=tenant,
        parent_run_id=config.parent_run_id,
        invocation_id=config.invocation_id,
    )
