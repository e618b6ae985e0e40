"""Holds an item's entries in memory during an attempt, with running totals."""

import collections
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from papayya.durable._records import entries
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import TaskEntry


@dataclass
class Totals:
    """What the steps of an item, or of one nested agent, have used over all attempts."""

    cost_nanos: int = 0
    llm_steps: set[str] = field(default_factory=set)
    """The numbered labels of the steps that call a model."""


class StepLog:
    """The entries of earlier attempts and of this one, in the order that they ended.

    The methods in the first group take the attempt's lock, and any code may call them. The rest, and
    the attributes, are for the attempt's own parts, which already hold the lock.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._executions: dict[str, TaskEntry] = {}
        self._groups: dict[str, dict[str, TaskEntry]] = {}
        self.latest: dict[str, TaskEntry] = {}
        """The latest entry of each call, by numbered label."""
        self.totals: dict[str | None, Totals] = collections.defaultdict(Totals)
        """By the id of the nested agent. The whole item's totals are under `None`."""
        self.unpriced: dict[str, TaskEntry] = {}
        """The entries that have no price and have not yet paused the item, by execution."""
        self.budgets_at_pause: dict[str, int | None] = {}
        """For each nested agent whose budget has paused the item, the item's own budget at that time."""

    def ended(self, group: str | None = None) -> list[TaskEntry]:
        """The executions that have ended: all of them, or only those of one `Agent` run."""
        with self._lock:
            executions = self._executions if group is None else self._groups.get(group, {})
            return entries.split(executions.values())[0]

    def execution(self, id: str) -> TaskEntry:
        """The current entry of an execution. The id is what `entries.execution_of` returns."""
        with self._lock:
            return self._executions[id]

    def newest(self, group: str, fits: Callable[[TaskEntry], bool]) -> TaskEntry | None:
        """The newest entry of an `Agent` run that fits. It may be of a step that has only started."""
        with self._lock:
            return next(filter(fits, reversed(self._groups.get(group, {}).values())), None)

    def has_group(self, group: str) -> bool:
        """Whether this `Agent` run has recorded anything."""
        return group in self._groups

    # The caller holds the attempt's lock for the methods below.

    def newest_first(self) -> Iterator[TaskEntry]:
        return reversed(self._executions.values())

    def add(self, entry: TaskEntry) -> TaskEntry:
        """Add an entry, or replace that of the same execution. Returns the entry that now counts."""
        execution = entries.execution_of(entry)
        earlier = self._executions.get(execution)
        entries.add(self._executions, entry)
        entry = self.latest[entry.label] = self._executions[execution]
        notes = call_notes(entry)
        added_nanos = entries.nanos_of(entry) - (entries.nanos_of(earlier) if earlier else 0)
        for agent in (None, *notes.joins):
            self.totals[agent].cost_nanos += added_nanos
            if entry.kind == "llm":
                self.totals[agent].llm_steps.add(entry.label)
        self.unpriced.pop(execution, None)
        if not (entry.cost_priced or notes.conceded):
            self.unpriced[execution] = entry
        if notes.group:
            entries.add(self._groups.setdefault(notes.group, {}), entry)
        self.budgets_at_pause.update(notes.outgrown or {})
        return entry
