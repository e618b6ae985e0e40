"""Reads, amends and encodes the entries of an item's steps."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from papayya._fences import NANOS
from papayya._serialization import values
from papayya._statuses import Outcome
from papayya.durable._outcomes.inspectors import worst
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable.types import RunCheckpoint, TaskEntry

MARK, SLEEP, WAIT, MAP = "papayya.mark", "papayya.sleep", "papayya.wait_for", "papayya.map"
"""The labels of the entries that `mark_outcome`, `sleep` and `wait_for` write, and `map` as it begins."""
REASON_CHARACTERS = 2000

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TaskEntry)}


def amend(entry: TaskEntry, changes: CallNotes) -> TaskEntry:
    """A copy of the entry with these notes set, and its other notes kept."""
    return dataclasses.replace(entry, call=vars(call_notes(entry) | changes))


def execution_of(entry: TaskEntry) -> str:
    """The id of the entry's execution. An entry without notes gets one from its other fields."""
    return call_notes(entry).id or f"{entry.label}:{entry.attempt}:{entry.completed_at}"


def add(executions: dict[str, TaskEntry], entry: TaskEntry) -> None:
    """Put an entry among an item's executions, which are kept in the order that they ended.

    An entry that only says that its step has started never replaces one with a result.
    """
    execution = execution_of(entry)
    earlier = executions.get(execution)
    if earlier is not None and call_notes(earlier).started:
        del executions[execution]
    if execution not in executions or not call_notes(entry).started:
        executions[execution] = entry


def split(entries: Iterable[TaskEntry]) -> tuple[list[TaskEntry], list[TaskEntry]]:
    """The entries of steps that have ended, and those of steps that have started and not ended since."""
    ended: list[TaskEntry] = []
    started: list[tuple[int, TaskEntry]] = []
    ended_at: dict[str, int] = {}
    for position, entry in enumerate(entries):
        if call_notes(entry).started:
            started.append((position, entry))
        else:
            ended.append(entry)
            ended_at[entry.label] = position
    return ended, [entry for position, entry in started if position > ended_at.get(entry.label, -1)]


def can_serve(entry: TaskEntry | None) -> bool:
    """Whether a call that matches this entry is given its result or exception, and so does not run."""
    if entry is None:
        return False
    notes = call_notes(entry)
    return not (notes.started or notes.objected) and (notes.error is None or notes.passed)


def was_paid(entry: TaskEntry) -> bool:
    """Whether a model answered this very execution, at a known price or not."""
    return entry.reused_from is None and (entry.cost_usd is not None or not entry.cost_priced)


def nanos_of(entry: TaskEntry) -> int:
    """The entry's cost in billionths of a dollar. It leaves out any part that is unknown."""
    return round((entry.cost_usd or 0) * NANOS)


def counted_outcome(entry: TaskEntry) -> str:
    """The outcome that counts towards the item's. A superseded step counts as `ok`."""
    return Outcome.OK.value if call_notes(entry).superseded else entry.outcome_status


def roll_up(tasks: Iterable[TaskEntry]) -> tuple[str, int]:
    """The worst outcome and the number of steps that are not `ok`, by each label's latest execution."""
    outcomes = {entry.label: counted_outcome(entry) for entry in tasks}.values()
    return worst(outcomes), sum(outcome != Outcome.OK for outcome in outcomes)


def checkpoint_with(checkpoint: RunCheckpoint, entries: Iterable[TaskEntry]) -> RunCheckpoint:
    """A copy of the checkpoint that holds these entries, and whose outcome follows from them."""
    tasks, started = split(entries)
    loaded = dataclasses.replace(checkpoint, tasks=tasks, started=started)
    if tasks:
        loaded.worst_outcome_status, loaded.degraded_count = roll_up(tasks)
    return loaded


def encode_entry(entry: TaskEntry) -> dict[str, Any]:
    """The entry as JSON data, without the fields that are at their default."""
    tree = {
        name: values.encode(value, f"The {name} of step {entry.label!r}")
        for name, value in vars(entry).items()
        if name in _DEFAULTS and name != "call" and value is not _DEFAULTS[name]
    }
    if entry.call:
        tree["call"] = json.dumps(entry.call)
    return tree


def decode_entry(tree: dict[str, Any]) -> TaskEntry:
    """The reverse of `encode_entry`. Fields from a newer papayya are ignored."""
    fields = {name: values.decode(part) for name, part in tree.items() if name in _DEFAULTS}
    if "call" in fields:
        fields["call"] = json.loads(fields["call"])
    return TaskEntry(**fields)
