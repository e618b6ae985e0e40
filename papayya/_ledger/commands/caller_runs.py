"""Finds and updates the run of a `map`, an `iter` or a `papayya run` that is repeated over its inputs."""

from collections.abc import Mapping

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items, lock_name, runs
from papayya._statuses import Disposition, ItemStatus

_CANDIDATES = 20


def choose_run(db: sa.Connection, new: RunRow, moved: RunRow | None) -> tuple[RunRow, RunRow | None]:
    """Return the run that a command is to feed, and the last run over the same source.

    The choice is that last run if it is unfinished, else `moved` (a run over the same inputs at another
    path), else `new`. Commands that start together choose one after another, so they all choose the same.
    """
    assert new.source is not None
    lock_name(db, f"runs of {new.agent, new.source}")
    last = run_rows.latest(db, new.agent, new.source)
    if last is not None and (
        run_rows.has_replies_to_collect(db, last) or not (last.delivered or last.cancelled)
    ):
        return last, last
    if moved is None:
        run_rows.create(db, new)
    return moved or new, last


def unfinished_elsewhere(db: sa.Connection, agent: str, source: str) -> list[RunRow]:
    """Return the agent's latest unfinished runs that a command fed from other sources, newest first."""
    elsewhere = runs.c.agent == agent, runs.c.source != source, runs.c.task_queue.is_(None)
    return run_rows.newest(db, *elsewhere, ~runs.c.delivered, ~runs.c.cancelled, limit=_CANDIDATES)


def input_fingerprints(db: sa.Connection, run_id: str) -> list[str]:
    query = sa.select(items.c.input_fingerprint).where(items.c.run_id == run_id, ~items.c.superseded)
    return list(db.scalars(query))


def set_superseded(db: sa.Connection, flags: Mapping[str, bool]) -> None:
    """Set whether each item is superseded, which means that its input row was edited or removed."""
    if changes := [{"key": id, "superseded": flag} for id, flag in sorted(flags.items())]:
        db.execute(items.update().where(items.c.id == sa.bindparam("key")), changes)


def relabel(db: sa.Connection, labels: Mapping[str, str | None]) -> None:
    """Change the `item_id` of items and of their replays, as when rows are renumbered in the input file."""
    changes = [{"key": id, "item_id": label} for id, label in sorted(labels.items())]
    for column in (items.c.id, items.c.replay_root) if changes else ():
        db.execute(items.update().where(column == sa.bindparam("key")), changes)


def in_row_order(db: sa.Connection, run_id: str) -> list[str]:
    """Return the ids of the run's current items: by `item_id` if that numbers the rows, else oldest first."""
    query = sa.select(items.c.id, items.c.item_id).where(items.c.run_id == run_id, ~items.c.superseded)
    found = db.execute(query.order_by(items.c.number)).all()
    labels = {str(number): number for number in range(1, len(found) + 1)}
    if {label for _, label in found} == labels.keys():
        found = sorted(found, key=lambda row: labels[row.item_id])
    return [id for id, _ in found]


def dismissal_of(db: sa.Connection, row: ItemRow) -> Disposition | None:
    """Return how a person dismissed this failed item, or its last replay, from triage."""
    disposition = row.dlq_disposition
    if row.replayed_by is not None:
        replays = sa.select(items.c.dlq_disposition).where(items.c.replay_root == row.id)
        disposition = db.scalar(replays.order_by(items.c.number.desc()).limit(1))
    return None if disposition == "replayed" else disposition


def waiting_for_batches(db: sa.Connection, run_id: str, known: int | None) -> set[str] | None:
    """Return the ids of the run's items that are parked, or `None` if there are still `known` of them."""
    parked = items.c.run_id == run_id, items.c.status == ItemStatus.RUNNING, items.c.fence == Fence.WAIT
    if item_rows.count(db, *parked) == known:
        return None
    return set(
        db.scalars(sa.select(items.c.id).where(*parked, items.c.wake_at.is_(None), items.c.waits.is_(None)))
    )
