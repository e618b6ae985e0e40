"""Converts between checkpoints and the ledger's rows."""

import json

import sqlalchemy as sa

from papayya.db import items, steps
from papayya.db.items import ItemRow
from papayya.durable import entries, values
from papayya.durable.types import RunCheckpoint, TaskEntry

_REASON_CHARACTERS = 2000


def step_row(entry: TaskEntry) -> steps.StepRow:
    """Raises `EncodingError` if the entry cannot be stored."""
    return steps.StepRow(
        label=entry.label,
        execution=entries.execution_of(entry),
        outcome=None if entries.noted(entry, "started") else entries.counted_outcome(entry),
        reason=entry.outcome_reason and entry.outcome_reason[:_REASON_CHARACTERS],
        model=entry.llm_model,
        tokens=entry.llm_total_tokens or 0,
        cost_nanos=round((entry.cost_usd or 0) * items.NANOS) if entry.cost_priced else None,
        entry=values.write(entries.encode_entry(entry), f"The result of step {entry.label!r}"),
        item_id=entry.item_id,
    )


def item_row(checkpoint: RunCheckpoint) -> ItemRow:
    metadata = checkpoint.metadata
    return ItemRow(
        id=checkpoint.run_id,
        run_id=checkpoint.invocation_id or checkpoint.run_id,
        agent=checkpoint.agent,
        agent_version=checkpoint.agent_version,
        item_id=checkpoint.item_id,
        partition_key=checkpoint.partition_key,
        parent_run_id=checkpoint.parent_run_id,
        metadata=None if metadata is None else values.dumps(metadata, "The item's metadata"),
        status=checkpoint.status,
        created_at=checkpoint.created_at,
        updated_at=checkpoint.updated_at,
    )


def load_entries(db: sa.Connection, id: str) -> list[TaskEntry]:
    return [entries.decode_entry(json.loads(text)) for text in steps.entries(db, id)]


def load_checkpoint(db: sa.Connection, id: str) -> RunCheckpoint | None:
    row = items.get(db, id)
    if row is None:
        return None
    stored = items.values_of(db, id)
    tasks, started = entries.split(load_entries(db, id) if row.last_position else ())
    return RunCheckpoint(
        run_id=row.id,
        agent=row.agent,
        tasks=tasks,
        status="failed"
        if row.status == "cancelled"
        else row.status
        if row.status in items.FINISHED
        else "running",
        created_at=row.created_at,
        updated_at=row.updated_at,
        item_id=row.item_id,
        input_snapshot=values.loads(stored.input),
        agent_version=row.agent_version,
        metadata=values.loads(row.metadata),
        partition_key=row.partition_key,
        parent_run_id=row.parent_run_id,
        worst_outcome_status=row.step_outcome,
        degraded_count=row.degraded_steps + row.failed_steps,
        invocation_id=None if row.run_id == row.id else row.run_id,
        output=stored.error if stored.output is None else values.loads(stored.output),
        started=started,
    )
