"""Converts entries and checkpoints to the ledger's rows, and back."""

import json
from typing import cast

import sqlalchemy as sa

from papayya._fences import unpriced_reason
from papayya._ledger.limits import parent_limits, run_budget
from papayya._ledger.rows import item_rows, map_rows, step_rows
from papayya._ledger.tables import items as items_table
from papayya._serialization import values
from papayya._statuses import RAN_TO_END, ItemStatus, Outcome
from papayya.durable._records import entries, step_usage
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import RunCheckpoint, TaskEntry


def step_row(entry: TaskEntry) -> step_rows.StepRow:
    """The row for an entry. Raises `EncodingError` if the entry cannot be stored."""
    notes = call_notes(entry)
    reason = notes.bad_reply if notes.error and notes.bad_reply else entry.outcome_reason
    is_counted = entry.cost_priced or notes.conceded
    return step_rows.StepRow(
        label=entry.label,
        execution=entries.execution_of(entry),
        outcome=None if notes.started else cast(Outcome, entries.counted_outcome(entry)),
        reason=reason and reason[: entries.REASON_CHARACTERS],
        model=entry.llm_model if entry.cost_priced else notes.unpriced,
        tokens=(entry.llm_total_tokens or 0) if entries.was_paid(entry) else 0,
        cost_nanos=entries.nanos_of(entry) if entry.cost_priced else None,
        entry=values.write(entries.encode_entry(entry), f"The result of step {entry.label!r}"),
        item_id=entry.item_id,
        known_nanos=0 if notes.receipt_of else entries.nanos_of(entry),
        is_receipt=notes.receipt_of is not None,
        replaces=notes.replaced_labels,
        unpriced_reason=None
        if is_counted
        else unpriced_reason(notes.receipt_step or entry.label, notes.unpriced),
    )


def item_row(checkpoint: RunCheckpoint) -> item_rows.ItemRow:
    metadata = checkpoint.metadata
    return item_rows.ItemRow(
        id=checkpoint.run_id,
        run_id=checkpoint.invocation_id or checkpoint.run_id,
        agent=checkpoint.agent,
        agent_version=checkpoint.agent_version,
        item_id=checkpoint.item_id,
        partition_key=checkpoint.partition_key,
        parent_run_id=checkpoint.parent_run_id,
        metadata=None if metadata is None else values.dumps(metadata, "The item's metadata"),
        status=cast(ItemStatus, checkpoint.status),  # A checkpoint store accepts any string.
        created_at=checkpoint.created_at,
        updated_at=checkpoint.updated_at,
    )


def read_entry(text: str) -> TaskEntry:
    return entries.decode_entry(json.loads(text))


def load_entries(db: sa.Connection, id: str) -> list[TaskEntry]:
    return [read_entry(text) for text in step_rows.entries(db, id)]


def reprice_item(db: sa.Connection, id: str) -> item_rows.ItemRow:
    """Price those of the item's unpriced steps whose models now have a price, and charge them to its run."""
    row = item_rows.lock(db, id)
    for call in map_rows.of_parent(db, id) if row.child_run else ():
        for child_id in unpriced_items(db, call.run_id):
            reprice_item(db, child_id)
        row = item_rows.lock(db, id)
    for position, text in step_rows.unpriced(db, id):
        before = read_entry(text)
        if (entry := step_usage.repriced(before)) is not before:
            added = entries.nanos_of(entry) - entries.nanos_of(before)
            row = step_rows.price(db, row, position, step_row(entry), added)
            for run, _ in parent_limits.lineage(db, row.run_id):
                run_budget.charge(db, run.id, call_notes(entry).label, added)
    return row


def unpriced_items(db: sa.Connection, run_id: str) -> list[str]:
    """The ids of the run's items that have an unpriced step."""
    unpriced = items_table.c.run_id == run_id, items_table.c.unpriced_steps > 0
    return list(db.scalars(sa.select(items_table.c.id).where(*unpriced)))


def load_checkpoint(db: sa.Connection, id: str) -> RunCheckpoint | None:
    """The item as a checkpoint, which knows only three statuses, or `None` if there is no such item."""
    row = item_rows.get(db, id)
    if row is None:
        return None
    stored = item_rows.values_of(db, id)
    tasks, started = entries.split(load_entries(db, id) if row.last_position else ())
    status = ItemStatus.FAILED if row.status == ItemStatus.CANCELLED else row.status
    return RunCheckpoint(
        run_id=row.id,
        agent=row.agent,
        tasks=tasks,
        status=str(status if status in RAN_TO_END else ItemStatus.RUNNING),
        created_at=row.created_at,
        updated_at=row.updated_at,
        item_id=row.item_id,
        input_snapshot=values.loads(stored.input),
        agent_version=row.agent_version,
        metadata=values.loads(row.metadata),
        partition_key=row.partition_key,
        parent_run_id=row.parent_run_id,
        worst_outcome_status=str(row.step_outcome),
        degraded_count=row.degraded_steps + row.failed_steps,
        invocation_id=None if row.run_id == row.id else row.run_id,
        output=stored.error if stored.output is None else values.loads(stored.output),
        started=started,
    )
