"""The statuses of items and runs, the changes of status that are allowed, and related sets of strings."""

import enum
from typing import Any, Literal


class Label(enum.StrEnum):
    """A closed set of strings. A member equals its string, and prints, pickles and is stored as one."""

    __repr__ = str.__repr__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, (self.value,)


class ItemStatus(Label):
    """Where an item is in its life. Whether it worked is its `Outcome`."""

    QUEUED = "queued"
    """It waits for a worker."""
    RUNNING = "running"
    """A host is running its body, or the item waits for a timer, an event or its children."""
    PAUSED = "paused"
    """It is parked until a person acts, or its caller comes back."""
    QUARANTINE = "quarantine"
    """It is set aside until a person releases or discards it."""
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


ITEM_TRANSITIONS: dict[ItemStatus, set[ItemStatus]] = {
    # A queued item stays queued when a worker finds no capacity for it.
    ItemStatus.QUEUED: set(ItemStatus) - {ItemStatus.COMPLETED, ItemStatus.FAILED},
    # Only a running item can complete or fail. It stays running when it sleeps or changes host.
    ItemStatus.RUNNING: set(ItemStatus),
    # A paused item stays paused when only the reason changes.
    ItemStatus.PAUSED: set(ItemStatus) - {ItemStatus.COMPLETED, ItemStatus.FAILED},
    # A released item goes back to its host, to the queue, or to wait for its caller. Discarding cancels it.
    ItemStatus.QUARANTINE: {ItemStatus.RUNNING, ItemStatus.QUEUED, ItemStatus.PAUSED, ItemStatus.CANCELLED},
    # A caller may open a completed item again. Its recorded steps are then reused.
    ItemStatus.COMPLETED: {ItemStatus.RUNNING},
    # A failed item may be started again. The worker may then find no capacity, or that its run is cancelled.
    ItemStatus.FAILED: {ItemStatus.RUNNING, ItemStatus.QUEUED, ItemStatus.CANCELLED},
    ItemStatus.CANCELLED: set(),
}
"""The statuses that an item may move to from each status. `item_rows.change_status` enforces this."""

QUARANTINABLE = tuple(status for status in ItemStatus if ItemStatus.QUARANTINE in ITEM_TRANSITIONS[status])
OPEN = tuple(status for status in ItemStatus if ItemStatus.PAUSED in ITEM_TRANSITIONS[status])
"""Queued, running, paused and quarantine: the item still has work to do, so it can be parked."""
FINISHED = tuple(status for status in ItemStatus if status not in OPEN)
"""Completed, failed and cancelled."""
ACTIVE = (ItemStatus.QUEUED, ItemStatus.RUNNING)
"""The open statuses in which an item makes progress without a person."""
PARKED = tuple(status for status in OPEN if status not in ACTIVE)
"""Paused and quarantine."""
RAN_TO_END = (ItemStatus.COMPLETED, ItemStatus.FAILED)
"""The finished statuses in which the body returned or raised."""


class Outcome(Label):
    """Whether a step or an item worked."""

    OK = "ok"
    DEGRADED = "degraded"
    """It returned, but its result is of no use: for example, it is empty or cut off."""
    FAILED = "failed"


class RunStatus(Label):
    """The status of a run of items.

    It is not stored, and so has no table of transitions. `summaries.summarise` works it out from the
    run's row and the statuses of its items.
    """

    MATERIALIZING = "materializing"
    """Its items are still being submitted."""
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    BUDGET_EXCEEDED = "budget_exceeded"
    """It is paused because it has reached its spending cap."""
    COMPLETED = "completed"
    PARTIAL = "partial"
    """It has finished, and only some of its items completed."""
    FAILED = "failed"
    CANCELLED = "cancelled"


RUN_FINISHED = (RunStatus.COMPLETED, RunStatus.PARTIAL, RunStatus.FAILED, RunStatus.CANCELLED)


class ApprovalVerdict(Label):
    """The answer to a request to approve a tool call. An open request has none."""

    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    """Nobody answered in time. The call is treated as rejected."""


class WaitState(Label):
    """How a wait stands: for an event, for child items or for a request in a provider's batch."""

    OPEN = "open"
    ANSWERED = "answered"
    RECORDED = "recorded"
    """It was answered, and a step is known to have recorded the answer."""
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"
    """The body cancelled it and went on. It is kept so that a later attempt can take the same path."""


class BatchState(Label):
    """How a provider's batch stands. Its row is deleted once the provider holds nothing more of it."""

    FORMED = "formed"
    """Its requests have been chosen, and the provider has not been asked for it."""
    CREATING = "creating"
    """The provider may have created it."""
    OUT = "out"
    ENDED = "ended"
    """Its results are recorded, or it never ran. Its files are still to be deleted."""


class RequestState(Label):
    """How a model request stands that is meant for a provider's batch."""

    STORED = "stored"
    OUT = "out"
    """It is in a batch, and its cost is reserved."""
    ANSWERED = "answered"
    """Its item has a receipt with the reply."""
    FAILED = "failed"
    RETURNED = "returned"
    """It will go in no batch. Its item asks again, and then sends it live or is stopped."""


Action = Literal["cancel", "resume", "quarantine", "release", "discard", "approve", "reject", "event"]
"""What an operator can decide about an item. Each is also the name of a signal."""

Disposition = Literal["replayed", "skipped", "acknowledged"]
"""How a failed or degraded item was taken out of triage."""

QuarantineDisposition = Literal["released", "discarded"]
"""How an item was taken out of quarantine."""
