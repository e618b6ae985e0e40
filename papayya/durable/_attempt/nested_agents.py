"""Holds an agent to its own limits while it runs inside another item."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable.item_limits import Limits
from papayya.durable.types import TaskEntry

if TYPE_CHECKING:
    from papayya.durable._attempt.attempt import ItemAttempt


@dataclass(frozen=True, eq=False, kw_only=True)
class NestedAgent:
    """One call of an agent inside an item. Its limits cover the steps of that call alone."""

    id: str
    """The same in every drive. Each of the call's entries notes it."""
    agent: str
    limits: Limits
    attempt: "ItemAttempt"
    began_ms: int
    """The item's active time when this drive made the call."""

    def covers(self, entry: TaskEntry) -> bool:
        return self.id in (noted(entry, "joins") or ())


@dataclass
class NestedAgentTotals:
    """What the steps of one such call have used, over all drives."""

    cost_nanos: int = 0
    llm_steps: set[str] = field(default_factory=set)

    def add(self, entry: TaskEntry, earlier: TaskEntry | None) -> None:
        self.cost_nanos += entries.nanos_of(entry) - (entries.nanos_of(earlier) if earlier else 0)
        if entry.kind == "llm":
            self.llm_steps.add(entry.label)


_active: contextvars.ContextVar[tuple[NestedAgent, ...]] = contextvars.ContextVar("papayya_joins", default=())


def active(attempt: "ItemAttempt") -> tuple[NestedAgent, ...]:
    """The calls that the running code is inside, outermost first."""
    return tuple(join for join in _active.get() if join.attempt is attempt)


@contextlib.contextmanager
def joined(attempt: "ItemAttempt", id: str, agent: str, limits: Limits) -> Iterator[None]:
    """Steps that are called here are held to these limits, as well as to the item's."""
    if limits == Limits():
        yield
        return
    join = NestedAgent(id=id, agent=agent, limits=limits, attempt=attempt, began_ms=attempt.active_ms)
    token = _active.set((*_active.get(), join))
    with attempt.lock:
        attempt.joins.add(join)
    try:
        yield
        attempt.check_duration()
    finally:
        with attempt.lock:
            attempt.joins.discard(join)
        with contextlib.suppress(ValueError):  # An abandoned coroutine is closed in another context.
            _active.reset(token)
