"""A checkpoint store that keeps items as live objects."""

import dataclasses
import threading
from typing import Any

from papayya._util.clock import timestamp
from papayya.durable._records import entries
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import RunCheckpoint, TaskEntry


def not_created(run_id: str) -> RuntimeError:
    return RuntimeError(f"The store has no item {run_id!r}. Call create() before writing to it.")


class MemoryStore:
    """Keeps items in memory for the life of the store, as tests often want. A result can be any object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: dict[str, tuple[RunCheckpoint, dict[str, TaskEntry]]] = {}

    def load(self, run_id: str) -> RunCheckpoint | None:
        """Return the item's checkpoint, or `None` if there is no such item."""
        with self._lock:
            if run_id not in self._items:
                return None
            checkpoint, executions = self._items[run_id]
            return entries.checkpoint_with(checkpoint, executions.values())

    def save_task(self, run_id: str, entry: TaskEntry) -> None:
        """Store a step's entry. Raises `RuntimeError` if the item has not been created."""
        with self._lock:
            checkpoint = self._touch(run_id)
            if checkpoint.item_id is None:
                checkpoint.item_id = entry.item_id
            executions = self._items[run_id][1]
            if receipts := call_notes(entry).replaced_labels:
                for id in [id for id, each in executions.items() if each.label in receipts]:
                    del executions[id]
            entries.add(executions, entry)

    def set_status(self, run_id: str, status: str, output: Any = None) -> None:
        """Store the item's status, with its output or error. Raises `RuntimeError` if it was not created."""
        with self._lock:
            checkpoint = self._touch(run_id)
            checkpoint.status, checkpoint.output = status, output

    def create(self, checkpoint: RunCheckpoint) -> None:
        """Store a new item. If the id is already in use, nothing changes."""
        executions: dict[str, TaskEntry] = {}
        for entry in (*checkpoint.tasks, *checkpoint.started):
            entries.add(executions, entry)
        with self._lock:
            self._items.setdefault(checkpoint.run_id, (dataclasses.replace(checkpoint), executions))

    def _touch(self, run_id: str) -> RunCheckpoint:
        if run_id not in self._items:
            raise not_created(run_id)
        checkpoint = self._items[run_id][0]
        checkpoint.updated_at = timestamp()
        return checkpoint
