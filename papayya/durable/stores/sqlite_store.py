"""A checkpoint store that keeps items in a SQLite ledger of its own."""

import dataclasses
import os
import weakref
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from papayya._ledger.backends.sqlite import SQLite
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import item_rows, step_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._serialization import values
from papayya._statuses import ItemStatus, Outcome
from papayya.durable._records import ledger_rows
from papayya.durable.stores.memory_store import not_created
from papayya.durable.types import RunCheckpoint, TaskEntry


class SQLiteStore:
    """Keeps items that run without Temporal, and the runs of `map` and `iter`, in one SQLite file.

    Args:
        db_path: The file. It has the same tables as the ledger, and is created if it is missing.
    """

    def __init__(self, db_path: str | os.PathLike[str] = ".papayya/local.db") -> None:
        self._ledger = Ledger(SQLite(Path(db_path)))
        weakref.finalize(self, self._ledger.close, wait=False).atexit = False

    def load(self, run_id: str) -> RunCheckpoint | None:
        """Return the item's checkpoint, or `None` if there is no such item."""
        return self._ledger.read(ledger_rows.load_checkpoint, run_id).result()

    def save_task(self, run_id: str, entry: TaskEntry) -> None:
        """Store a step's entry. Raises `RuntimeError` if the item has not been created."""
        step = ledger_rows.step_row(entry)
        self._ledger.write(lambda db: step_rows.save(db, _existing(db, run_id), step)).result()

    def set_status(self, run_id: str, status: str, output: Any = None) -> None:
        """Store the item's status, with its output or error. Raises `RuntimeError` if it was not created."""
        error = output if status == ItemStatus.FAILED and isinstance(output, str) else None
        result = ItemValues(output=None if error else values.dumps(output, "The item's output"), error=error)

        def write(db: sa.Connection) -> None:
            item_rows.overwrite_status(db, _existing(db, run_id), status)
            item_rows.set_result(db, run_id, result)

        self._ledger.write(write).result()

    def create(self, checkpoint: RunCheckpoint) -> None:
        """Store a new item. If the id is already in use, nothing changes."""
        new = ledger_rows.item_row(checkpoint)
        if not checkpoint.tasks:
            tally = "failed_steps" if checkpoint.worst_outcome_status == Outcome.FAILED else "degraded_steps"
            counts: dict[str, Any] = {tally: checkpoint.degraded_count}
            new = dataclasses.replace(new, **counts)
        input = values.dumps(checkpoint.input_snapshot, "The item's input")
        output = values.dumps(checkpoint.output, "The item's output")
        recorded = [ledger_rows.step_row(entry) for entry in (*checkpoint.tasks, *checkpoint.started)]

        def write(db: sa.Connection) -> None:
            if item_rows.create(db, row := new, input):
                item_rows.set_result(db, row.id, ItemValues(output=output))
                for step in recorded:
                    row = step_rows.save(db, row, step, updated_at=new.updated_at)

        self._ledger.write(write).result()

    def close(self) -> None:
        """Close the file. Using the store again reopens it."""
        self._ledger.close()


def _existing(db: sa.Connection, run_id: str) -> ItemRow:
    if (row := item_rows.get(db, run_id)) is None:
        raise not_created(run_id)
    return row
