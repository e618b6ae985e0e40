"""Chooses the steps that a new item may take over: from the item that it replays, or from a sample's."""

import dataclasses
from collections.abc import Iterator, Sequence
from datetime import datetime

import sqlalchemy as sa

from papayya._ledger.commands import replays
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import Outcome
from papayya.durable._records import entries
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.ledger_rows import read_entry
from papayya.durable.types import TaskEntry

_MADE_AT_ROUNDING, _ADMISSION_SECONDS = 0.01, 2


def load(db: sa.Connection, row: item_rows.ItemRow) -> list[TaskEntry]:
    source = row.kept_from or row.replayed_from or ""
    found = [
        (position, outcome, read_entry(text)) for position, outcome, text in replays.steps_of(db, source)
    ]
    steps = [entry for _, _, entry in found]
    if row.kept_from is not None:
        chosen = _from_sample(steps, has_same_code=_has_same_code(db, row))
    else:
        chosen = [
            entry
            for position, outcome, entry in found
            if position < row.reuse_before and outcome == Outcome.OK
        ]
        later = [(outcome, entry) for position, outcome, entry in found if position >= row.reuse_before]
        chosen += _good_siblings(later, steps)
    # The ledger's `ok` also covers superseded steps, replies that their agent could not use, and a
    # timeout or a rejection that ended the item.
    good = (each for each in chosen if each.outcome_status == Outcome.OK and entries.can_serve(each))
    return [dataclasses.replace(entry, reused_from=entry.reused_from or source) for entry in good]


def _good_siblings(later: Sequence[tuple[str, TaskEntry]], steps: Sequence[TaskEntry]) -> Iterator[TaskEntry]:
    """Of the steps from the first bad one on, yield those that only ran beside the bad ones."""
    if not later or later[0][0] == Outcome.OK:  # Someone has asked for a good step to be run again.
        return
    by_key, bad = {call_notes(each).key: each for each in steps}, []
    for outcome, entry in later:
        if outcome != Outcome.OK:
            bad.append(entry)
        elif all(any(_are_siblings(entry, own) for own in _lineage(each, by_key)) for each in bad):
            yield entry


def _are_siblings(good: TaskEntry, bad: TaskEntry) -> bool:
    """Whether a step is in another branch than a bad one, so that the bad one's result cannot affect it."""
    own, other = call_notes(good), call_notes(bad)
    if good is bad or own.scope != other.scope or not (own.concurrent and other.concurrent):
        return False
    was_called_first = own.made_at <= other.made_at + bad.duration_ms / 1000 + _MADE_AT_ROUNDING
    # `made_at` counts from the start of an attempt, so the clock has to show that both were in the same one.
    gap = datetime.fromisoformat(good.completed_at) - datetime.fromisoformat(bad.completed_at)
    is_near = gap.total_seconds() - good.duration_ms / 1000 < _ADMISSION_SECONDS
    return (own.label == other.label and own.arguments != other.arguments) or (was_called_first and is_near)


def _from_sample(steps: Sequence[TaskEntry], *, has_same_code: bool) -> list[TaskEntry]:
    """The steps that need not run again to find out whether the row's requests have changed."""
    by_key = {call_notes(each).key: each for each in steps}
    asking = [each for each in steps if each.kind == "llm" or call_notes(each).requests]
    enclosing = {id(outer) for each in asking for outer in _lineage(each, by_key)}
    last = max((number for number, each in enumerate(steps) if id(each) in enclosing), default=-1)

    def is_kept(number: int, entry: TaskEntry) -> bool:
        notes = call_notes(entry)
        if notes.unrepeatable or (notes.group and notes.variant and entry.kind == "llm"):
            return True  # An agent's model call is reused only if its request is the same.
        is_independent = notes.group or (number > last and not notes.label.startswith("papayya."))
        return has_same_code and bool(is_independent) and id(entry) not in enclosing

    return [entry for number, entry in enumerate(steps) if is_kept(number, entry)]


def _lineage(entry: TaskEntry | None, by_key: dict[str | None, TaskEntry]) -> Iterator[TaskEntry]:
    """Yield a step, and then each step that encloses it."""
    while entry is not None:
        yield entry
        entry = by_key.get(scope) if (scope := call_notes(entry).scope) else None


def _has_same_code(db: sa.Connection, row: item_rows.ItemRow) -> bool:
    sampled = item_rows.get(db, row.kept_from or "")
    sample, run = sampled and run_rows.get(db, sampled.run_id), run_rows.get(db, row.run_id)
    return bool(sample and run and run.code_digest and sample.code_digest == run.code_digest)
