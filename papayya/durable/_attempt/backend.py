"""The interface between an attempt and whatever schedules and stores its steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

import sqlalchemy as sa

from papayya._fences import FenceViolation
from papayya._ledger.ledger import Ledger
from papayya._ledger.limits.run_budget import Bill
from papayya._ledger.ownership.leases import Lease
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.reply_rows import ReplyRow
from papayya._serialization import values
from papayya._statuses import PARKED, RAN_TO_END, ItemStatus, Label
from papayya.durable._records.failures import Failure
from papayya.durable._steps.step_call import Call, Hold
from papayya.durable._waits.item_stream import ItemStream
from papayya.durable.types import RunCheckpoint, TaskEntry
from papayya.errors import EncodingError, ItemBusy, ItemCancelled, Suspended, WorkloadPaused

P = ParamSpec("P")
T = TypeVar("T")


class AttemptStatus(Label):
    """The ways that an attempt can end while its item goes on. They are never stored."""

    RELEASED = "released"
    """The host gives the item up, for another attempt to continue."""
    WAITING = "waiting"
    """The item is parked until `Ending.wake_at`, or until one of `Ending.waits` ends."""
    LOST = "lost"
    """Another host or handle has taken the item over."""


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How an attempt ends, and what is to be stored with that."""

    status: ItemStatus | AttemptStatus
    reason: str | None = None
    """Why, in words for people."""
    pause_reason: str | None = None
    """The value for the item's `pause_reason` field."""
    violation: FenceViolation | None = None
    """The fence that paused the item."""
    output: Any = None
    """A completed item's output, as `Backend.encode_output` returned it."""
    failure: Failure | None = None
    wake_at: float | None = None
    """When a sleeping item wakes, in epoch seconds."""
    amended: Sequence[TaskEntry] = ()
    """Changed entries, to be stored together with the ending."""
    approvals: Sequence[Approval] = ()
    """The requests for approval that the item parks on."""
    waits: Sequence[str] | None = None
    """If the item parks to wait, the ids of its waits in the ledger."""
    keep_from_workers: bool = False
    """The user interrupted the item, so only a caller may continue it."""
    from_outside: bool = False
    """Someone else has already written the status to the ledger, and the attempt only has to stop."""
    raises: Callable[[], BaseException] | None = None
    """Makes the exception that later steps raise, in place of the usual one for the status."""

    @classmethod
    def paused_by(cls, violation: FenceViolation, amended: Sequence[TaskEntry] = ()) -> Self:
        status, why = ItemStatus.PAUSED, violation.reason
        return cls(status=status, reason=why, pause_reason=why, violation=violation, amended=amended)

    @classmethod
    def over_limit(cls, kind: type[Exception], message: str) -> Self:
        """Fail the item in a way that its body cannot swallow: every later step raises the error too."""
        return cls(status=ItemStatus.FAILED, failure=Failure.of(kind(message)), raises=lambda: kind(message))

    @property
    def is_final(self) -> bool:
        """Whether the item completes or fails."""
        return self.status in RAN_TO_END

    @property
    def lets_steps_finish(self) -> bool:
        """Whether a step that is already running may still call steps of its own."""
        is_handover = self.status in (AttemptStatus.RELEASED, AttemptStatus.WAITING)
        return is_handover or (self.is_final and self.raises is None)

    def overrides(self, earlier: "Ending") -> bool:
        """Whether this ending replaces an earlier one that is not yet being stored."""
        # A step that is allowed to finish during a handover may still reach a fence.
        is_fenced = self.violation is not None and earlier.status == AttemptStatus.RELEASED
        return is_fenced or self.status in (ItemStatus.CANCELLED, AttemptStatus.LOST)

    def error(self, id: str) -> BaseException:
        """The exception that tells the body of item `id` why it cannot go on."""
        if self.raises is not None:
            return self.raises()
        if self.status in PARKED:
            return WorkloadPaused(self.reason or str(self.status), id)
        if self.status == ItemStatus.CANCELLED:
            return ItemCancelled(f"Item {id!r} was stopped: {self.reason}.")
        if self.status == AttemptStatus.LOST:
            return ItemBusy(f"Item {id!r} has been taken over by another host or handle, and goes on there.")
        if self.status in (AttemptStatus.RELEASED, AttemptStatus.WAITING):
            return Suspended(self.reason or "handed over")
        return RuntimeError(f"Item {id!r} has already finished. Open it again to add to it.")


LOST = Ending(status=AttemptStatus.LOST)


@dataclass(frozen=True)
class Retry:
    """Why a step's last try failed, and how many seconds to wait before the next."""

    delay: float
    error_type: str
    message: str


class LedgerLink(Protocol):
    """What an item on Temporal has beyond its steps: waits that others answer, children and a stream."""

    @property
    def row(self) -> ItemRow:
        """The item's newest row that this process has seen."""

    def write(
        self,
        operation: Callable[Concatenate[sa.Connection, Lease, P], tuple[ItemRow, T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]:
        """Run a ledger operation under the attempt's lease, and report the row that it returns."""

    def start_workflows(self, rows: Sequence[ItemRow]) -> Future[None]:
        """Start the workflows of these children, or tell them what the ledger says."""

    def start_batches(self, run_id: str) -> None:
        """See to it soon that the run has a workflow for its batches."""

    def stream(self) -> Future[ItemStream]:
        """The item's stream, with what earlier attempts wrote to it."""

    def flush_stream(self) -> Future[None]:
        """Resolved once the ledger has all that has been written to the stream so far."""


class Backend(Protocol):
    """Schedules and stores the steps of one attempt, whose item has been claimed.

    The body's threads call these methods. Only `LocalBackend` may block in them.
    """

    accepts_decisions: bool
    """Whether anyone can answer a request for approval."""

    @property
    def ledger(self) -> Ledger | None:
        """Where processes share providers' limits. It is `None` for an item that runs without Temporal."""

    @property
    def link(self) -> LedgerLink | None:
        """It is `None` for an item that runs without Temporal."""

    def admit(self, call: Call, permit: Future[None], retry: Retry | None) -> None:
        """Resolve `permit` when the call's next try may run. `retry` is `None` for the first try."""

    def reserve_budget(self, hold: Hold) -> Future[FenceViolation | bool]:
        """Reserve money for a model call in a running step. `False` means that the attempt has stopped."""

    def settle(self, hold: Hold, bill: Bill, *, now: bool) -> None:
        """Replace a reservation with what its call cost: at once, or else in the next `save`."""

    def has_cap(self) -> Future[bool]:
        """Whether the item belongs to a run that has a spending cap."""

    def approvals(self) -> Future[list[Approval]]:
        """The item's requests for approval, with the decisions made so far."""

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        """Record that the body acts on a decision or, given a `problem` with its edit, reopen the request."""

    def save(self, entry: TaskEntry, active_ms: int, replies: Sequence[ReplyRow] = ()) -> Future[None]:
        """Commit an entry and its replies. Raises `EncodingError` at once if it cannot be stored."""

    def finish(self, call: Call, entry: TaskEntry | None, shown: Any) -> None:
        """Report that a call is over. `shown` is the value to display as its result."""

    def show_waiting(self, reason: str | None) -> None:
        """Display what the body is waiting for. `None` clears it."""

    def encode_output(self, output: Any) -> Any:
        """Prepare the item's output for `close`. Raises `EncodingError` if it cannot be stored."""

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        """Store the ending. The result differs from it if an operator or another host acted first."""


@dataclass(frozen=True)
class OpenedItem:
    """An item that has been loaded or created, and the backend for this attempt's steps."""

    backend: Backend
    checkpoint: RunCheckpoint
    reusable: Sequence[TaskEntry] = ()
    """The entries that it may take over, from the item that it replays or from a sample's."""
    earlier_ms: int = 0
    """How long the item ran in earlier attempts."""


def encode_input(value: Any) -> str | None:
    """An item's input as JSON text, or `None` if it holds a live object or a large array."""
    try:
        tree = values.encode(value, max_array_size=values.SMALL_ARRAY_SIZE)
    except EncodingError:
        return None
    return values.write(tree, "The item's input")
