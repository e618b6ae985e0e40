"""Deletes old records. A run goes whole or not at all, and never while anything refers to it."""

import collections
from collections.abc import Sequence

import sqlalchemy as sa

from papayya.clock import timestamp
from papayya.db import hosts, store_tables
from papayya.db.items import FINISHED
from papayya.db.tables import items, runs

PAGE = 500


def old_runs(db: sa.Connection, cutoff: float) -> dict[str, int]:
    """The runs, those of one item too, that can go, each with its number of items."""
    is_old = items.c.status.in_(FINISHED) & (items.c.updated_at < timestamp(cutoff))
    all_old = sa.func.min(sa.case((is_old, 1), else_=0)) == 1
    found: dict[str, int] = dict(
        db.execute(sa.select(items.c.run_id, sa.func.count()).group_by(items.c.run_id).having(all_old)).all()
    )
    is_empty = ~sa.exists().where(items.c.run_id == runs.c.id)
    found |= dict.fromkeys(
        db.scalars(sa.select(runs.c.id).where(is_empty, runs.c.created_at < timestamp(cutoff))), 0
    )
    may_go_on = ~runs.c.cancelled & ~runs.c.delivered & (~runs.c.exhausted | runs.c.task_queue.is_not(None))
    kept = list(db.scalars(sa.select(runs.c.id).where(may_go_on | runs.c.host_id.in_(hosts.alive(db)))))
    source, linked = items.alias("source"), collections.defaultdict(list)
    replays = sa.select(items.c.run_id, source.c.run_id).join_from(
        items, source, source.c.id == items.c.replayed_from
    )
    for one, other in db.execute(replays.distinct()):
        linked[one].append(other)
        linked[other].append(one)
    kept += linked.keys() - found.keys()
    for id in kept:  # It grows on the way: a line of replays stays together.
        found.pop(id, None)
        kept += linked.pop(id, [])
    return found


def delete_runs(db: sa.Connection, ids: Sequence[str], cutoff: float) -> bool:
    """Delete a page of their items, but none that has been opened again. True if there may be more."""
    is_old = items.c.status.in_(FINISHED) & (items.c.updated_at < timestamp(cutoff))
    page = sa.select(items.c.id).where(items.c.run_id.in_(ids), is_old).limit(PAGE)
    if gone := db.scalars(items.delete().where(items.c.id.in_(page), is_old).returning(items.c.id)).all():
        db.execute(store_tables.traces.delete().where(store_tables.traces.c.item.in_(gone)))
        return True
    db.execute(runs.delete().where(runs.c.id.in_(ids), ~sa.exists().where(items.c.run_id == runs.c.id)))
    return False


def old_rows(cutoff: float, *, sessions: bool) -> dict[str, tuple[sa.Table, sa.ColumnElement[bool]]]:
    """What else can go, by what it is called."""
    traces, reports = store_tables.traces, store_tables.reports
    later = reports.alias("later")
    has_later = sa.exists().where(later.c.agent == reports.c.agent, later.c.created_at > reports.c.created_at)
    found: dict[str, tuple[sa.Table, sa.ColumnElement[bool]]] = {
        "stray trace": (
            traces,
            (traces.c.start_time < cutoff) & ~sa.exists().where(items.c.id == traces.c.item),
        ),
        "report": (
            reports,
            (reports.c.created_at < timestamp(cutoff)) & has_later,
        ),  # The last is the baseline.
    }
    if sessions:
        found["session"] = store_tables.sessions, store_tables.sessions.c.updated_at < timestamp(cutoff)
    return found


def count(db: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> int:
    return db.scalar(sa.select(sa.func.count()).select_from(table).where(which)) or 0


def delete_some(db: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> int:
    page = db.scalars(sa.select(table.c.id).where(which).limit(PAGE)).all()
    return db.execute(table.delete().where(table.c.id.in_(page), which)).rowcount
