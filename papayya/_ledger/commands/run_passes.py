"""What changes in a run that its caller feeds, when that caller comes back for another pass."""

from collections.abc import Mapping

import sqlalchemy as sa

from papayya._ledger.rows import run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items, lock_name
from papayya._ledger.tables import runs as runs_table

_CANDIDATES = 20


def choose_run(db: sa.Connection, new: RunRow, moved: RunRow | None) -> tuple[RunRow, RunRow | None]:
    """The run that a command is to feed, and the last one over the same source.

    That is the last one if it is unfinished, else `moved`, else `new`. Commands that start together
    choose one after another, and so they all choose the same.
    """
    assert new.source is not None
    lock_name(db, f"runs of {new.agent, new.source}")
    last = run_rows.latest(db, new.agent, new.source)
    if last is not None and not (last.delivered or last.cancelled):
        return last, last
    if moved is None:
        run_rows.create(db, new)
    return moved or new, last


def unfinished_elsewhere(db: sa.Connection, agent: str, source: str) -> list[RunRow]:
    """The agent's latest unfinished runs of `papayya run` over other sources, newest first."""
    column = runs_table.c
    query = sa.select(runs_table).where(
        column.agent == agent,
        column.source != source,
        column.task_queue.is_(None),
        ~column.delivered,
        ~column.cancelled,
    )
    return list(map(run_rows.to_run, db.execute(query.order_by(column.created_at.desc()).limit(_CANDIDATES))))


def input_fingerprints(db: sa.Connection, run_id: str) -> list[str]:
    query = sa.select(items.c.input_fingerprint).where(items.c.run_id == run_id, ~items.c.superseded)
    return list(db.scalars(query))


def set_superseded(db: sa.Connection, flags: Mapping[str, bool]) -> None:
    """Say of each of these items whether its run has stopped counting it."""
    changes = [{"key": id, "superseded": flag} for id, flag in sorted(flags.items())]
    if changes:
        db.execute(items.update().where(items.c.id == sa.bindparam("key")), changes)


def relabel(db: sa.Connection, labels: Mapping[str, str | None]) -> None:
    """Give items, and their replays, the `item_id` that their rows have now."""
    changes = [{"key": id, "item_id": label} for id, label in sorted(labels.items())]
    for column in (items.c.id, items.c.replay_root) if changes else ():
        db.execute(items.update().where(column == sa.bindparam("key")), changes)


def in_row_order(db: sa.Connection, run_id: str) -> list[str]:
    """The ids of the items that count, oldest first, or by `item_id` where that numbers the rows."""
    query = sa.select(items.c.id, items.c.item_id).where(items.c.run_id == run_id, ~items.c.superseded)
    found = db.execute(query.order_by(items.c.number)).all()
    labels = {str(number): number for number in range(1, len(found) + 1)}
    if {label for _, label in found} == labels.keys():
        found = sorted(found, key=lambda row: labels[row.item_id])
    return [id for id, _ in found]


def dismissal_of(db: sa.Connection, row: ItemRow) -> str | None:
    """How a person took this failed item, or its last replay, out of triage."""
    disposition = row.dlq_disposition
    if row.replayed_by is not None:
        replays = sa.select(items.c.dlq_disposition).where(items.c.replay_root == row.id)
        disposition = db.scalar(replays.order_by(items.c.number.desc()).limit(1))
    return disposition if disposition in ("skipped", "acknowledged") else None
