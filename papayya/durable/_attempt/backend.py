"""The seam between a drive and whatever schedules and stores its steps."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from papayya._fences import FenceViolation
from papayya._ledger.rows.approval_rows import Approval
from papayya._serialization import values
from papayya._util.threads import done, resolve
from papayya.durable._records.failures import Failure
from papayya.durable._steps.step_call import Call
from papayya.durable.stores.custom_store import CustomStore
from papayya.durable.stores.file_store import FileStore
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.stores.sqlite_store import SQLiteStore
from papayya.durable.types import CheckpointStore, RunCheckpoint, TaskEntry
from papayya.errors import EncodingError, ItemBusy, ItemCancelled, Suspended, WorkloadPaused

if TYPE_CHECKING:
    from papayya.durable._attempt.attempt import ItemAttempt


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a drive ends."""

    status: str
    """An item's status, or `sleeping`, `released` (to its next host) or `lost` (to another host)."""
    reason: str | None = None
    pause_reason: str | None = None
    violation: FenceViolation | None = None
    output: Any = None
    """As `Gate.pack` returned it."""
    failure: Failure | None = None
    wake_at: float | None = None
    amended: Sequence[TaskEntry] = ()
    approvals: Sequence[Approval] = ()
    """The requests that it parks on."""
    keep_from_workers: bool = False
    from_outside: bool = False
    """The status is already in the ledger, and the drive is only making way."""
    raises: Callable[[], BaseException] | None = None
    """What a later step raises, in place of the status's usual exception."""

    @classmethod
    def paused_by(cls, trip: FenceViolation, amended: Sequence[TaskEntry] = ()) -> "Ending":
        return cls(
            status="paused", reason=trip.reason, pause_reason=trip.reason, violation=trip, amended=amended
        )

    @property
    def lets_steps_finish(self) -> bool:
        """Whether a running step may still call steps of its own."""
        return self.status in ("released", "sleeping") or (
            self.status in ("completed", "failed") and self.raises is None
        )

    def error(self, id: str) -> BaseException:
        if self.raises is not None:
            return self.raises()
        if self.status in ("paused", "quarantine"):
            return WorkloadPaused(self.reason or self.status, id)
        if self.status == "cancelled":
            return ItemCancelled(f"Item {id!r} was stopped: {self.reason}.")
        if self.status == "lost":
            return ItemBusy(f"Item {id!r} has been taken over by another host or handle, and goes on there.")
        if self.status in ("released", "sleeping"):
            return Suspended(self.reason or "handed over")
        return RuntimeError(f"Item {id!r} has already finished. Open it again to add to it.")


@dataclass(frozen=True)
class Retry:
    delay: float
    error_type: str
    message: str


class Backend(Protocol):
    """Methods are called from the body's threads. Only those of the local gate may block."""

    accepts_decisions: bool
    """Whether anyone can answer a request for approval."""

    def open(self, attempt: "ItemAttempt", new: RunCheckpoint) -> Future[RunCheckpoint]:
        """Load the item, or create it as `new`."""

    def admit(self, call: Call, ticket: Future[None], retry: Retry | None) -> None:
        """Resolve the ticket when the call's next attempt may run."""

    def reserve_budget(self, call: Call, label: str) -> Future[bool]:
        """Whether a running step's judge may call its model."""

    def approvals(self) -> Future[list[Approval]]:
        """The item's requests for approval, with the decisions made so far."""

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        """The body acts on a decision. With a `problem` it refuses the edit, and the request reopens."""

    def save(self, entry: TaskEntry, active_ms: int) -> Future[None]:
        """Commit an entry. Raises `EncodingError` at once if it cannot be stored."""

    def finish(self, call: Call, entry: TaskEntry | None, shown: Any) -> None:
        """An admitted call is over. `shown` is the value to display as its result."""

    def show_waiting(self, reason: str | None) -> None:
        """Say what the body is waiting for."""

    def encode_output(self, output: Any) -> Any:
        """Prepare the item's output for `close`, or raise `EncodingError`."""

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        """Store the ending. The result differs from it if an operator or another host came first."""


class LocalBackend:
    """Runs steps at once, against a checkpoint store, without Temporal."""

    accepts_decisions = False

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store if type(store) in (FileStore, MemoryStore, SQLiteStore) else CustomStore(store)
        self._encodes = isinstance(store, FileStore | SQLiteStore)
        self._lock = threading.RLock()  # A custom store need not be thread-safe.
        self._id = ""

    def open(self, attempt: "ItemAttempt", new: RunCheckpoint) -> Future[RunCheckpoint]:
        self._id, self._attempt = new.run_id, attempt
        if (checkpoint := self._store.load(new.run_id)) is not None:
            return done(checkpoint)
        if self._encodes:
            new.input_snapshot = values.loads(encode_input(new.input_snapshot))
        self._store.create(new)
        return done(new)

    def admit(self, call: Call, ticket: Future[None], retry: Retry | None) -> None:
        if retry is None:
            self._attempt.apply_fences(call)
            resolve(ticket, None)
        else:
            timer = threading.Timer(retry.delay, resolve, (ticket, None))
            timer.daemon = True
            timer.start()

    def reserve_budget(self, call: Call, label: str) -> Future[bool]:
        return done(True)

    def approvals(self) -> Future[list[Approval]]:
        return done([])

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        return done(None)

    def save(self, entry: TaskEntry, active_ms: int) -> Future[None]:
        with self._lock:
            self._store.save_task(self._id, entry)
        return done(None)

    def finish(self, call: Call, entry: TaskEntry | None, shown: Any) -> None:
        """Nothing watches a local item."""

    def show_waiting(self, reason: str | None) -> None:
        """Nothing watches a local item."""

    def encode_output(self, output: Any) -> Any:
        if self._encodes:
            values.dumps(output, "The item's output")
        return output

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        with self._lock:
            for entry in ending.amended:
                self._store.save_task(self._id, entry)
            if ending.status in ("completed", "failed"):
                stored = ending.failure.error if ending.failure else ending.output
                self._store.set_status(self._id, ending.status, stored)
        return done(ending)


def encode_input(value: Any) -> str | None:
    """An item's input as text, or `None` if it holds a live object or a large array."""
    try:
        tree = values.encode(value, max_array_size=values.SMALL_ARRAY_SIZE)
    except EncodingError:
        return None
    return values.write(tree, "The item's input")
