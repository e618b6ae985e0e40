"""Finds and updates the run of a `map`, an `iter` or a `papayya run` that is repeated over its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.rows import item_rows, run_rows, source_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items, lock_name, runs
from papayya._statuses import OPEN, Disposition, ItemStatus

_CANDIDATES, _FINGERPRINTS, _TRIALS = 20, 5000, 5


class Standing(NamedTuple):
    """How far an item has come, for a pass that may skip it."""

    is_done: bool
    """It has completed, and no replay stands in for it."""
    is_degraded: bool
    nanos: int


def choose_run(db: sa.Connection, new: RunRow, moved: RunRow | None) -> tuple[RunRow, RunRow | None]:
    """Return the run that a command is to feed, and the last run over the same source.

    The choice is that last run if it is unfinished, else `moved` (a run over the same inputs at another
    path), else `new`. Commands that start together choose one after another, so they all choose the same.
    """
    assert new.source is not None
    lock_name(db, f"runs of {new.agent, new.source}")
    last = run_rows.latest(db, new.agent, new.source, new.trial)
    if last is not None and is_unfinished(db, last):
        if not (new.trial or new.reuses) or _is_same_request(last, new):
            return last, last
        if new.reuses:  # What it has paid for so far is not paid for again.
            new = new.reusing([last.id])
    if moved is None:
        run_rows.create(db, new)
    return moved or new, last


def is_unfinished(db: sa.Connection, run: RunRow) -> bool:
    return run_rows.has_replies_to_collect(db, run) or not (run.delivered or run.cancelled)


def _is_same_request(last: RunRow, new: RunRow) -> bool:
    """Whether a sample, or a run that reuses another, is being asked for again with nothing changed."""
    is_same_size = last.planned == new.planned or not new.trial
    return (
        is_same_size
        and last.reused_ids[:1] == new.reused_ids[:1]
        and not last.has_other_code(new.code_digest)
    )


def trials_before(db: sa.Connection, run: RunRow) -> list[RunRow]:
    """Return the latest trials of a run's source since the run over it before this one, newest first."""
    own = runs.c.agent == run.agent, runs.c.source == run.source, runs.c.task_queue.is_(None)
    before = run_rows.newest(
        db, *own, runs.c.trial.is_(None), ~runs.c.cancelled, runs.c.id != run.id, limit=1
    )
    since = runs.c.created_at > (before[0].created_at if before else "")
    return run_rows.newest(db, *own, runs.c.trial.is_not(None), since, limit=_TRIALS)


def unfinished_elsewhere(db: sa.Connection, agent: str, source: str) -> list[RunRow]:
    """Return the agent's latest unfinished runs that a command fed from other files, newest first."""
    elsewhere = runs.c.agent == agent, runs.c.source != source, runs.c.task_queue.is_(None)
    of_files = runs.c.name.is_not(None), runs.c.trial.is_(None)
    return run_rows.newest(db, *elsewhere, *of_files, ~runs.c.delivered, ~runs.c.cancelled, limit=_CANDIDATES)


def some_fingerprints(db: sa.Connection, run_id: str) -> list[str]:
    """Return the fingerprints of a run's inputs. Of a large run, it picks some at random."""
    query = sa.select(items.c.input_fingerprint).where(items.c.run_id == run_id, ~items.c.superseded)
    return list(db.scalars(query.order_by(items.c.id).limit(_FINGERPRINTS)))


def count_existing(db: sa.Connection, ids: Sequence[str]) -> int:
    return item_rows.count(db, items.c.id.in_(ids))


def standings(db: sa.Connection, run_id: str, after: int, limit: int) -> list[tuple[Any, ...]]:
    """A page of a run's items: each one's number, id, `item_id` and `superseded`, and then its `Standing`."""
    is_done = (items.c.status == ItemStatus.COMPLETED) & items.c.replayed_by.is_(None)
    names = items.c.number, items.c.id, items.c.item_id, items.c.superseded
    query = sa.select(*names, is_done, item_rows.HAS_BAD_STEPS, items.c.cost_nanos).order_by(items.c.number)
    page = query.where(items.c.run_id == run_id, items.c.number > after).limit(limit)
    return [tuple(each) for each in db.execute(page)]


def open_ids(db: sa.Connection, run_id: str) -> set[str]:
    return set(db.scalars(sa.select(items.c.id).where(items.c.run_id == run_id, items.c.status.in_(OPEN))))


def set_superseded(db: sa.Connection, flags: Mapping[str, bool]) -> None:
    """Set whether each item is superseded, which means that its input row was edited or removed."""
    if changes := [{"key": id, "superseded": flag} for id, flag in sorted(flags.items())]:
        db.execute(items.update().where(items.c.id == sa.bindparam("key")), changes)


def relabel(db: sa.Connection, labels: Mapping[str, str | None]) -> None:
    """Change the `item_id` of items and of their replays, as when rows are renumbered in the input file."""
    changes = [{"key": id, "item_id": label} for id, label in sorted(labels.items())]
    for column in (items.c.id, items.c.replay_root) if changes else ():
        db.execute(items.update().where(column == sa.bindparam("key")), changes)


def in_row_order(db: sa.Connection, run_id: str, *conditions: sa.ColumnElement[bool]) -> list[str]:
    """Return the ids of the run's current items in the order of their rows, as far as that is known."""
    own = items.c.run_id == run_id, ~items.c.superseded, *conditions
    query = sa.select(items.c.id).select_from(source_rows.with_source).where(*own)
    if (run := run_rows.get(db, run_id)) and run.source and not run.rows_digest:
        # Earlier versions stored no rows, but numbered the items of a file that has no ids.
        labels = dict(db.execute(sa.select(items.c.item_id, items.c.id).where(*own)).all())
        numbers = [str(number) for number in range(1, item_rows.count(db, *own) + 1)]
        if labels.keys() == set(numbers):
            return [labels[number] for number in numbers]
    return list(db.scalars(query.order_by(*source_rows.ROW_ORDER)))


def dismissal_of(db: sa.Connection, row: ItemRow) -> Disposition | None:
    """Return how a person dismissed this failed item, or its last replay, from triage."""
    disposition = row.dlq_disposition
    if row.replayed_by is not None:
        later = sa.select(items.c.dlq_disposition).where(items.c.replay_root == row.id)
        disposition = db.scalar(later.order_by(items.c.number.desc()).limit(1))
    return None if disposition == "replayed" else disposition


def waiting_for_batches(db: sa.Connection, run_id: str, known: int | None) -> set[str] | None:
    """Return the ids of the run's items that are parked, or `None` if there are still `known` of them."""
    parked = items.c.run_id == run_id, items.c.status == ItemStatus.RUNNING, items.c.fence == Fence.WAIT
    if item_rows.count(db, *parked) == known:
        return None
    return set(
        db.scalars(sa.select(items.c.id).where(*parked, items.c.wake_at.is_(None), items.c.waits.is_(None)))
    )
