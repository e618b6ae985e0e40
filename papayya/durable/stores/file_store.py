"""A checkpoint store that keeps each item in a JSON file."""

import json
import os
import tempfile
import threading
from pathlib import Path
from typing import Any
from urllib.parse import quote

from papayya._serialization import values
from papayya._serialization.digests import digest
from papayya._util.clock import timestamp
from papayya.durable._records import entries
from papayya.durable._records.call_notes import call_notes
from papayya.durable.stores.memory_store import not_created
from papayya.durable.types import RunCheckpoint, TaskEntry
from papayya.errors import SetupError

FORMAT = 1
_NAME_LENGTH = 200


class FileStore:
    """Keeps each item in `<directory>/<run_id>.json`, for items that run without Temporal.

    Every step rewrites the whole file, atomically, so it suits items with few steps.

    Args:
        directory: The folder for the files. It is created if it is missing.
    """

    def __init__(self, directory: str | os.PathLike[str] = ".papayya/checkpoints") -> None:
        self._directory = Path(directory).absolute()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()

    def load(self, run_id: str) -> RunCheckpoint | None:
        """Return the item's checkpoint, or `None` if there is no such item."""
        if (document := self._read(run_id)) is None:
            return None
        recorded = map(entries.decode_entry, document["tasks"].values())
        fields = {name: values.decode(tree) for name, tree in document["item"].items()}
        return entries.checkpoint_with(RunCheckpoint(**fields, tasks=[]), recorded)

    def save_task(self, run_id: str, entry: TaskEntry) -> None:
        """Store a step's entry. Raises `RuntimeError` if the item has not been created."""
        tree = entries.encode_entry(entry)
        values.write(tree, f"The result of step {entry.label!r}")
        execution = digest(entries.execution_of(entry))
        with self._lock:
            document = self._existing(run_id)
            earlier = document["tasks"].get(execution)
            if earlier and call_notes(entries.decode_entry(earlier)).started:
                del document["tasks"][execution]
            elif earlier and call_notes(entry).started:
                return
            if receipts := call_notes(entry).replaced_labels:
                document["tasks"] = {
                    id: each for id, each in document["tasks"].items() if each["label"] not in receipts
                }
            document["tasks"][execution] = tree
            if document["item"]["item_id"] is None:
                document["item"]["item_id"] = tree.get("item_id")
            self._write(run_id, document)

    def set_status(self, run_id: str, status: str, output: Any = None) -> None:
        """Store the item's status, with its output or error. Raises `RuntimeError` if it was not created."""
        with self._lock:
            document = self._existing(run_id)
            document["item"].update(status=status, output=values.encode(output, "The item's output"))
            self._write(run_id, document)

    def create(self, checkpoint: RunCheckpoint) -> None:
        """Store a new item. If the id is already in use, nothing changes."""
        item = {
            name: values.encode(value, f"The item's {name}")
            for name, value in vars(checkpoint).items()
            if name not in ("tasks", "started")
        }
        recorded = (*checkpoint.tasks, *checkpoint.started)
        tasks = {digest(entries.execution_of(entry)): entries.encode_entry(entry) for entry in recorded}
        with self._lock:
            if not self._path(checkpoint.run_id).exists():
                self._write(checkpoint.run_id, {"format": FORMAT, "item": item, "tasks": tasks})

    def _path(self, run_id: str) -> Path:
        """The item's file. The id is escaped, and a long one is shortened, so that any id is a safe name."""
        name = quote(run_id, safe="", errors="surrogatepass")
        if len(name) > _NAME_LENGTH:
            name = f"{name[: _NAME_LENGTH - 40]}+{digest(run_id)}"
        return self._directory / f"{name}.json"

    def _existing(self, run_id: str) -> dict[str, Any]:
        if (document := self._read(run_id)) is None:
            raise not_created(run_id)
        document["item"]["updated_at"] = timestamp()
        return document

    def _read(self, run_id: str) -> dict[str, Any] | None:
        path = self._path(run_id)
        try:
            document: dict[str, Any] = json.loads(path.read_bytes())
            newer = document["format"] > FORMAT
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError) as error:
            raise SetupError(
                f"{path} is not a papayya checkpoint. Restore it, or move it away to start that item afresh."
            ) from error
        if newer:
            raise SetupError(f"{path} was written by a newer papayya. Upgrade papayya to use it.")
        return document

    def _write(self, run_id: str, document: dict[str, Any]) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(dir=self._directory, suffix=".tmp")
        draft = Path(name)
        try:
            with os.fdopen(handle, "w", encoding="utf-8") as file:
                file.write(json.dumps(document, ensure_ascii=False))
                file.flush()
                os.fsync(handle)
            draft.replace(self._path(run_id))
        finally:
            draft.unlink(missing_ok=True)
