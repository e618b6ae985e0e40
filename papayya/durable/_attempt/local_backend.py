"""The backend of an item that runs without Temporal."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from papayya._fences import FenceViolation
from papayya._ledger.limits.run_budget import Bill
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.reply_rows import ReplyRow
from papayya._serialization import values
from papayya._util.threads import done, resolve
from papayya.durable._attempt.attempt import ItemAttempt, Opener
from papayya.durable._attempt.backend import Ending, OpenedItem, Retry, encode_input
from papayya.durable._steps.step_call import Call, Hold
from papayya.durable.stores.custom_store import CustomStore
from papayya.durable.stores.file_store import FileStore
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.stores.sqlite_store import SQLiteStore
from papayya.durable.types import CheckpointStore, TaskEntry


class LocalBackend:
    """Runs each step at once, and writes it to a checkpoint store."""

    accepts_decisions = False
    ledger = link = None

    def __init__(self, attempt: ItemAttempt, store: CheckpointStore) -> None:
        self._attempt = attempt
        self._store = store if type(store) in (FileStore, MemoryStore, SQLiteStore) else CustomStore(store)
        self._encodes = isinstance(store, FileStore | SQLiteStore)
        self._lock = threading.RLock()  # A custom store need not be thread-safe.

    @classmethod
    def opener(cls, store: CheckpointStore) -> Opener:
        """An opener that keeps an attempt's item in this store."""
        return lambda attempt: cls(attempt, store).open()

    def open(self) -> Future[OpenedItem]:
        """Load the attempt's item from the store, or create it there."""
        if (checkpoint := self._store.load(self._attempt.id)) is None:
            checkpoint = self._attempt.checkpoint
            if self._encodes:
                checkpoint.input_snapshot = values.loads(encode_input(checkpoint.input_snapshot))
            self._store.create(checkpoint)
        return done(OpenedItem(self, checkpoint))

    def admit(self, call: Call, permit: Future[None], retry: Retry | None) -> None:
        if retry is None:
            self._attempt.apply_fences(call)
            resolve(permit, None)
        else:
            timer = threading.Timer(retry.delay, resolve, (permit, None))
            timer.daemon = True
            timer.start()

    def reserve_budget(self, hold: Hold) -> Future[FenceViolation | bool]:
        return done(True)

    def settle(self, hold: Hold, bill: Bill, *, now: bool) -> None:
        """Without a ledger there is no cap."""

    def has_cap(self) -> Future[bool]:
        return done(False)

    def approvals(self) -> Future[list[Approval]]:
        return done([])

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        return done(None)

    def save(self, entry: TaskEntry, active_ms: int, replies: Sequence[ReplyRow] = ()) -> Future[None]:
        with self._lock:
            self._store.save_task(self._attempt.id, entry)
        return done(None)

    def finish(self, call: Call, entry: TaskEntry | None, shown: Any) -> None:
        """Nothing displays a local item."""

    def show_waiting(self, reason: str | None) -> None:
        """Nothing displays a local item."""

    def encode_output(self, output: Any) -> Any:
        if self._encodes:
            values.dumps(output, "The item's output")
        return output

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        with self._lock:
            for entry in ending.amended:
                self._store.save_task(self._attempt.id, entry)
            if ending.is_final:
                stored = ending.failure.error if ending.failure else ending.output
                self._store.set_status(self._attempt.id, str(ending.status), stored)
        return done(ending)
