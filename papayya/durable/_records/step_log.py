"""Holds an item's entries in memory during an attempt, with running totals."""

import collections
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from papayya._statuses import Outcome
from papayya.durable._records import entries
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import TaskEntry


@dataclass
class Totals:
    """What the steps of an item, or of one nested agent, have used over all attempts."""

    cost_nanos: int = 0
    llm_steps: set[str] = field(default_factory=set)
    """The numbered labels of the steps that call a model."""
    maps: dict[str, int] = field(default_factory=dict)
    """For a nested agent, what each of its calls of `map` has cost, by the id of the children's run."""


class StepLog:
    """The entries of earlier attempts and of this one, in the order that they ended.

    The methods in the first group take the attempt's lock, and any code may call them. The rest, and
    the attributes, are for the attempt's own parts, which already hold the lock.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._executions: dict[str, TaskEntry] = {}
        self._groups: dict[str, dict[str, TaskEntry]] = {}
        self._receipts: dict[str, dict[str, TaskEntry]] = {}
        """By the key of their step, and then by execution."""
        self.setbacks: dict[str, TaskEntry] = {}
        """The LLM steps that did not work and that no later request has made good, by numbered label."""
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

    def receipts_of(self, key: str) -> list[TaskEntry]:
        """The receipts of the step with this key, which an earlier attempt left unfinished."""
        with self._lock:
            return list(self._receipts.get(key, {}).values())

    def has_group(self, group: str) -> bool:
        """Whether this `Agent` run has recorded anything."""
        return group in self._groups

    # The caller holds the attempt's lock for the methods below.

    def newest_first(self) -> Iterator[TaskEntry]:
        return reversed(self._executions.values())

    def receipts(self) -> list[TaskEntry]:
        return [entry for of_step in self._receipts.values() for entry in of_step.values()]

    def add(self, entry: TaskEntry) -> TaskEntry:
        """Add an entry, or replace that of the same execution. Returns the entry that now counts."""
        execution, notes = entries.execution_of(entry), call_notes(entry)
        if notes.receipt_of:
            receipts = self._receipts.setdefault(notes.receipt_of, {})
            self._count(entry, in_place_of=receipts.get(execution))
            receipts[execution] = entry
            return entry
        for id, receipt in list(self._receipts.get(notes.key or "", {}).items()):
            if receipt.label in notes.replaced_labels:
                self._count(None, in_place_of=self._receipts[notes.key or ""].pop(id))
        earlier = self._executions.get(execution)
        entries.add(self._executions, entry)
        entry = self.latest[entry.label] = self._executions[execution]
        notes = call_notes(entry)
        self._count(entry, in_place_of=earlier)
        if entry.kind == "llm":
            for agent in (None, *notes.joins):
                self.totals[agent].llm_steps.add(entry.label)
            self.setbacks.pop(entry.label, None)
            if notes.requests and not notes.group and entries.counted_outcome(entry) != Outcome.OK:
                self.setbacks[entry.label] = entry
        for agent in notes.joins if notes.children else ():
            self.totals[agent].maps.update(notes.children or {})
        if notes.group:
            entries.add(self._groups.setdefault(notes.group, {}), entry)
        return entry

    def _count(self, entry: TaskEntry | None, *, in_place_of: TaskEntry | None) -> None:
        if in_place_of is not None:
            self.unpriced.pop(entries.execution_of(in_place_of), None)
            for agent in (None, *call_notes(in_place_of).joins):
                self.totals[agent].cost_nanos -= entries.nanos_of(in_place_of)
        if entry is not None:
            notes = call_notes(entry)
            for agent in (None, *notes.joins):
                self.totals[agent].cost_nanos += entries.nanos_of(entry)
            if not (notes.conceded or entry.cost_priced):
                self.unpriced[entries.execution_of(entry)] = entry
            self.budgets_at_pause.update(notes.outgrown or {})
