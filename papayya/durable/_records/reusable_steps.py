"""Chooses the steps that a new item may take over: from the item that it replays, or from a sample's."""

import dataclasses
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from papayya._ledger.commands import replays
from papayya._ledger.rows import item_rows, map_rows, run_rows
from papayya._statuses import ItemStatus, Outcome
from papayya.durable._records import entries
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.ledger_rows import read_entry
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.durable.types import TaskEntry


def load(db: sa.Connection, row: item_rows.ItemRow) -> list[TaskEntry]:
    sampled = None if row.replayed_from else _sampled_item(db, row)
    if (source := sampled.id if sampled else row.replayed_from) is None:
        return []
    found = [
        (position, outcome, read_entry(text)) for position, outcome, text in replays.steps_of(db, source)
    ]
    steps = [entry for _, _, entry in found]
    if sampled is not None:
        is_whole = sampled.status == ItemStatus.COMPLETED
        chosen = _from_sample(steps, is_trusted=is_whole and _has_same_code(db, row, sampled))
    else:
        chosen = [entry for at, outcome, entry in found if at < row.reuse_before and outcome == Outcome.OK]
        chosen += _good_siblings(
            [(outcome, entry) for at, outcome, entry in found if at >= row.reuse_before], steps
        )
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
        elif all(_ran_beside(entry, each, by_key) for each in bad):
            yield entry


def _ran_beside(good: TaskEntry, bad: TaskEntry, by_key: dict[str | None, TaskEntry]) -> bool:
    """Whether a step was called before a bad one ended, and does not enclose it, so cannot depend on it."""
    called_at = call_notes(good).called_at
    is_earlier = called_at is not None and called_at <= bad.completed_at
    return is_earlier and not any(each is good for each in _lineage(bad, by_key))


def _from_sample(steps: Sequence[TaskEntry], *, is_trusted: bool) -> list[TaskEntry]:
    """The steps that need not run again to find out whether the row's requests have changed.

    `is_trusted` means that the sample's item completed, under the same code as today's.
    """
    by_key = {call_notes(each).key: each for each in steps}
    asking = [each for each in steps if _may_ask(each)]
    enclosing = {id(outer) for each in asking for outer in _lineage(each, by_key)}
    last = max((number for number, each in enumerate(steps) if id(each) in enclosing), default=-1)

    def is_kept(number: int, entry: TaskEntry) -> bool:
        notes = call_notes(entry)
        if notes.unrepeatable or (notes.group and notes.variant and entry.kind == "llm"):
            return True  # An agent's model call is reused only if its request is the same.
        is_independent = notes.group or (number > last and not notes.label.startswith(RESERVED_PREFIX))
        return is_trusted and bool(is_independent) and id(entry) not in enclosing

    return [entry for number, entry in enumerate(steps) if is_kept(number, entry)]


def _may_ask(entry: TaskEntry) -> bool:
    """Whether the step made a request that papayya saw, or stands for child items, which may have."""
    notes = call_notes(entry)
    return notes.label == entries.MAP or any("body" in each for each in notes.requests)


def _lineage(entry: TaskEntry | None, by_key: dict[str | None, TaskEntry]) -> Iterator[TaskEntry]:
    """Yield a step, and then each step that encloses it."""
    while entry is not None:
        yield entry
        entry = by_key.get(scope) if (scope := call_notes(entry).scope) else None


def _sampled_item(db: sa.Connection, row: item_rows.ItemRow) -> item_rows.ItemRow | None:
    """The item that did this one's work in a sample. A child's is the same child of its parent's."""
    if row.parent_id is None:
        return item_rows.get(db, row.kept_from) if row.kept_from else None
    parent, call = item_rows.get(db, row.parent_id), map_rows.get(db, row.run_id)
    if parent is None or call is None or (sampled := _sampled_item(db, parent)) is None:
        return None
    run_id = map_rows.run_id_for(sampled.id, call.call_key)
    return item_rows.get(db, map_rows.child_id_for(run_id, row.element_key or ""))


def _has_same_code(db: sa.Connection, row: item_rows.ItemRow, sampled: item_rows.ItemRow) -> bool:
    own, other = (item_rows.get(db, each.root_id) if each.root_id else each for each in (row, sampled))
    other = item_rows.get(db, other.replay_root) if other and other.replay_root else other
    run = run_rows.get(db, own.run_id) if own else None
    return bool(run and other and run.same_code_by_sample.get(other.run_id))
