"""The statuses and outcomes of items and runs."""

import enum
from typing import Any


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
    """A host is running its body."""
    PAUSED = "paused"
    """It is parked until a person acts, or its caller comes back."""
    QUARANTINE = "quarantine"
    """It is set aside until a person releases or discards it."""
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Outcome(Label):
    """Whether a step or an item worked."""

    OK = "ok"
    DEGRADED = "degraded"
    """It returned, but its result is of no use: for example, it is empty or cut off."""
    FAILED = "failed"


class RunStatus(Label):
    """The status of a run of items, which follows from the statuses of its items."""

    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    PARTIAL = "partial"
    """It has finished, and only some of its items completed."""
    FAILED = "failed"
    CANCELLED = "cancelled"
