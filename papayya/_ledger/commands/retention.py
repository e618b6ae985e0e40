"""Deletes old records. A run is deleted whole or not at all, and never while a kept run refers to it."""

import collections
import json
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from papayya._ledger import store_tables
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.tables import item_values, items, runs, starts
from papayya._ledger.wait_tables import notifications
from papayya._statuses import FINISHED, OPEN
from papayya._util.clock import timestamp

PAGE = 500


def _is_old(cutoff: float) -> sa.ColumnElement[bool]:
    return items.c.status.in_(FINISHED) & (items.c.updated_at < timestamp(cutoff))


def old_runs(db: sa.Connection, cutoff: float) -> dict[str, int]:
    """Return the number of items in each run that can be deleted. That includes runs of one item."""
    all_old = sa.func.min(sa.case((_is_old(cutoff), 1), else_=0)) == 1
    sizes = sa.select(items.c.run_id, sa.func.count()).group_by(items.c.run_id).having(all_old)
    found: dict[str, int] = dict(db.execute(sizes).all())
    old_and_empty = runs.c.created_at < timestamp(cutoff), ~sa.exists().where(items.c.run_id == runs.c.id)
    found |= dict.fromkeys(db.scalars(sa.select(runs.c.id).where(*old_and_empty)), 0)
    may_go_on = ~runs.c.cancelled & ~runs.c.delivered & (~runs.c.exhausted | runs.c.task_queue.is_not(None))
    kept = list(db.scalars(sa.select(runs.c.id).where(may_go_on | runs.c.host_id.in_(hosts.alive(db)))))
    source, linked = items.alias("source"), collections.defaultdict(list)
    replays = sa.select(items.c.run_id, source.c.run_id).where(source.c.id == items.c.replayed_from)
    for one, other in db.execute(replays.distinct()):
        linked[one].append(other)
        linked[other].append(one)
    children = sa.select(items.c.parent_run_id, items.c.run_id).where(items.c.parent_run_id.is_not(None))
    for parent, child in db.execute(children.distinct()):
        if item_rows.exist(db, items.c.run_id == parent):
            linked[parent].append(child)  # A parent that resumes would run a deleted child again.
    for child, parent in db.execute(
        sa.select(runs.c.id, items.c.run_id).where(items.c.id == runs.c.parent_id)
    ):
        linked[child].append(parent)  # A child of `map` counts its cost towards its parent.
    reusing = runs.c.reuses.is_not(None) | runs.c.samples.is_not(None), ~runs.c.cancelled, ~runs.c.delivered
    for run in map(run_rows.to_run, db.execute(sa.select(runs).where(*reusing))):
        linked[run.id] += [*run.reused_ids, *run.same_code_by_sample]  # It would pay for their replies again.
    kept += linked.keys() - found.keys()
    for id in kept:  # The list grows during the loop, as each kept run keeps those linked to it.
        found.pop(id, None)
        kept += linked.pop(id, [])
    return found


def delete_runs(db: sa.Connection, ids: Sequence[str], cutoff: float) -> bool:
    """Delete one page of these runs' items, sparing a run that was reopened. Returns False when done."""
    hosted = sa.select(runs.c.id).where(runs.c.id.in_(ids), runs.c.host_id.in_(hosts.alive(db)))
    reopened = sa.select(items.c.run_id).where(items.c.run_id.in_(ids), items.c.status.in_(OPEN))
    ids = list(set(ids) - set(db.scalars(hosted.union(reopened))))
    is_old = _is_old(cutoff)
    page = sa.select(items.c.id).where(items.c.run_id.in_(ids), is_old).limit(PAGE)
    if gone := db.scalars(items.delete().where(items.c.id.in_(page), is_old).returning(items.c.id)).all():
        db.execute(store_tables.traces.delete().where(store_tables.traces.c.item.in_(gone)))
        return True
    db.execute(runs.delete().where(runs.c.id.in_(ids), ~sa.exists().where(items.c.run_id == runs.c.id)))
    return False


def delete_old_starts(db: sa.Connection) -> None:
    """Delete the starts that no tenant's rate counts any more. A rate is for a minute at most."""
    db.execute(starts.delete().where(starts.c.at < hosts.now(db) - 60))


def old_rows(
    db: sa.Connection, cutoff: float, *, sessions: bool
) -> dict[str, tuple[sa.Table, sa.ColumnElement[bool]]]:
    """Return the table and the condition for each other kind of record that can be deleted, by name."""
    traces, reports = store_tables.traces, store_tables.reports
    later = reports.alias("later")
    has_later = sa.exists().where(later.c.agent == reports.c.agent, later.c.created_at > reports.c.created_at)
    has_item = sa.exists().where(items.c.id == traces.c.item)
    found: dict[str, tuple[sa.Table, sa.ColumnElement[bool]]] = {
        "stray trace": (traces, (traces.c.start_time < cutoff) & ~has_item),
        # An agent's latest report is kept, as the baseline for its next evaluation.
        "report": (reports, (reports.c.created_at < timestamp(cutoff)) & has_later),
    }
    found["notification"] = notifications, notifications.c.created_at < timestamp(cutoff)
    if sessions:
        table, in_use = store_tables.sessions, _sessions_in_use(db)
        found["session"] = table, (table.c.updated_at < timestamp(cutoff)) & table.c.id.not_in(in_use)
    return found


def _sessions_in_use(db: sa.Connection) -> set[str]:
    """Return the sessions that open items name. They may look old, as a turn is saved only at its end."""
    inputs = sa.select(item_values.c.input).join(items).where(items.c.status.in_(OPEN))
    found = map(json.loads, db.scalars(inputs.where(item_values.c.input.contains('"session_id"'))))
    return {str(each["session_id"]) for each in found if isinstance(each, dict) and "session_id" in each}


def untriaged(db: sa.Connection, ids: Collection[str]) -> int:
    """Count the items of these runs that are still in triage."""
    query = sa.select(items.c.run_id, sa.func.count()).where(items.c.cluster.is_not(None))
    return sum(count for id, count in db.execute(query.group_by(items.c.run_id)) if id in ids)


def count(db: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> int:
    return db.scalar(sa.select(sa.func.count()).select_from(table).where(which)) or 0


def delete_some(db: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> int:
    """Delete one page of the matching rows, and return how many there were."""
    page = db.scalars(sa.select(table.c.id).where(which).limit(PAGE)).all()
    return db.execute(table.delete().where(table.c.id.in_(page), which)).rowcount
