"""Reads, amends and encodes the entries of an item's steps.

`TaskEntry.call` holds these keys:

| Key | Meaning |
|---|---|
| `id` | The execution. Saving it again replaces it |
| `key`, `scope`, `label` | What a call is matched by |
| `key_format`, `shape`, `state`, `incidental` | How else a call may find it: see `call_keys` |
| `joins` | The calls of agents, within its item, that it was made in: see `joins` |
| `outgrown` | For each such agent whose budget paused the item, the item's own budget at that time |
| `arguments` | A preview, to show when a call diverges |
| `concurrent` | It ran in a branch of its scope, or overlapped another step there |
| `made_at` | When it was called, in seconds into its drive, if it is concurrent or unrepeatable |
| `awaited` | Its function returned an awaitable |
| `started` | It has no result yet |
| `unrepeatable` | It must not run again if its outcome is unknown |
| `error`, `passed` | The exception, and whether the body went on after it |
| `superseded` | It was to be made again, and the item has since completed without making that call |
| `fenced`, `objected` | It was part of a streak that paused the item, and whether it is to run again |
| `usage`, `unpriced` | What its calls used, while they have no price, and the model to blame |
| `conceded` | It paused the item for having no price, and a resume overrules that |
| `disputed` | It has parked the item once, and a resume overrules it |
| `group`, `variant`, `part` | For a step of an `Agent`'s run: see `calls.Part` |
"""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from papayya._fences import NANOS
from papayya._serialization import values
from papayya.durable._outcomes.inspectors import worst
from papayya.durable.types import TaskEntry

MARK, SLEEP = "papayya.mark", "papayya.sleep"
REASON_CHARACTERS = 2000

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TaskEntry)}


def noted(entry: TaskEntry, name: str) -> Any:
    return entry.call.get(name) if entry.call else None


def amend(entry: TaskEntry, **notes: Any) -> TaskEntry:
    return dataclasses.replace(entry, call={**(entry.call or {}), **notes})


def execution_of(entry: TaskEntry) -> str:
    return str(noted(entry, "id") or f"{entry.label}:{entry.attempt}:{entry.completed_at}")


def add(executions: dict[str, TaskEntry], entry: TaskEntry) -> None:
    """Put an entry among an item's executions, which are in the order they ended."""
    execution = execution_of(entry)
    earlier = executions.get(execution)
    if earlier is not None and noted(earlier, "started"):
        del executions[execution]
    if execution not in executions or not noted(entry, "started"):
        executions[execution] = entry


def split(entries: Iterable[TaskEntry]) -> tuple[list[TaskEntry], list[TaskEntry]]:
    """The entries that have ended, and those that have only started."""
    ended: list[TaskEntry] = []
    started: list[TaskEntry] = []
    for entry in entries:
        (started if noted(entry, "started") else ended).append(entry)
    return ended, started


def was_paid(entry: TaskEntry) -> bool:
    """Whether a model answered this very execution, at a known price or not."""
    return entry.reused_from is None and (entry.cost_usd is not None or not entry.cost_priced)


def nanos_of(entry: TaskEntry) -> int:
    return round((entry.cost_usd or 0) * NANOS)


def counted_outcome(entry: TaskEntry) -> str:
    return "ok" if noted(entry, "superseded") else entry.outcome_status


def roll_up(tasks: Iterable[TaskEntry]) -> tuple[str, int]:
    """The worst outcome and the number of steps that are not `ok`, by each label's latest execution."""
    outcomes = {entry.label: counted_outcome(entry) for entry in tasks}.values()
    return worst(outcomes), sum(outcome != "ok" for outcome in outcomes)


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
    fields = {name: values.decode(part) for name, part in tree.items() if name in _DEFAULTS}
    if "call" in fields:
        fields["call"] = json.loads(fields["call"])
    return TaskEntry(**fields)
