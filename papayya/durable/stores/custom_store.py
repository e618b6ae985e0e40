"""Wraps a user's own store, so that items stay safe even if it drops `TaskEntry.call`."""

import dataclasses
import json

from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import CheckpointStore, RunCheckpoint, TaskEntry

_KEY = "papayya.call"


class CustomStore:
    """Copies `call` into `metadata` for entries that are not plain results.

    Without `call`, a step that only started, failed or was rejected would look as if it had returned.
    """

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store

    def load(self, run_id: str) -> RunCheckpoint | None:
        found = self._store.load(run_id)
        return found and dataclasses.replace(found, tasks=[_restored(entry) for entry in found.tasks])

    def create(self, checkpoint: RunCheckpoint) -> None:
        self._store.create(checkpoint)

    def save_task(self, run_id: str, entry: TaskEntry) -> None:
        notes = call_notes(entry)
        if notes.receipt_of:  # The store could not remove it later, and would have its cost twice.
            return
        if (
            notes.started
            or notes.error
            or notes.fenced
            or notes.objected
            or notes.captured
            or notes.superseded
        ):
            metadata = {**(entry.metadata or {}), _KEY: json.dumps(entry.call)}
            entry = dataclasses.replace(entry, metadata=metadata)
        self._store.save_task(run_id, entry)

    def set_status(self, run_id: str, status: str, output: object = None) -> None:
        self._store.set_status(run_id, status, output)


def _restored(entry: TaskEntry) -> TaskEntry:
    if _KEY not in (metadata := dict(entry.metadata or {})):
        return entry
    call = json.loads(metadata.pop(_KEY))
    return dataclasses.replace(entry, call=call, metadata=metadata or None)
