"""The lists of items, runs and sessions on the dashboard's pages."""

from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.commands import replays
from papayya._ledger.reports import triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import HAS_BAD_STEPS, ItemRow
from papayya._ledger.store_tables import messages, saved_turns, sessions, unsaved_turns
from papayya._ledger.tables import items, runs
from papayya._statuses import PARKED, ItemStatus

ITEM_FILTERS = {
    "all": sa.true(),
    "worked": (items.c.status == ItemStatus.COMPLETED) & ~HAS_BAD_STEPS,
    "degraded": (items.c.status == ItemStatus.COMPLETED) & HAS_BAD_STEPS,
    "failed": items.c.status == ItemStatus.FAILED,
    "waiting": items.c.status.in_(PARKED),
    "running": items.c.status == ItemStatus.RUNNING,
}
AWAITING_APPROVAL = triage.Slice(has_open_calls=True)
AWAITING_ANSWER = triage.Slice(has_open_questions=True)


def replays_of(db: sa.Connection, sources: list[ItemRow]) -> dict[str, ItemRow | None]:
    """For each item that was replayed, the replay whose result replaces its own, or else its first replay."""
    found = {}
    for row in sources:
        if row.replayed_by is not None:
            current = replays.current_version(db, row)
            found[row.id] = item_rows.get(db, row.replayed_by) if current is row else current
    return found


def single_item_runs(db: sa.Connection, ids: list[str]) -> set[str]:
    """The ids among these that belong to an item created outside any run, and so have no row in `runs`."""
    return set(ids) - set(db.scalars(sa.select(runs.c.id).where(runs.c.id.in_(ids)))) if ids else set()


def count_waiting(db: sa.Connection) -> int:
    """How many items wait for approval or an answer, plus the number of other clusters and of paused runs."""
    # An item at its run's cap is counted through the run.
    not_counted_yet = [
        items.c.fence.is_distinct_from(fence) for fence in (Fence.APPROVAL, Fence.QUESTION, Fence.CAP)
    ]
    query = sa.select(sa.func.count(items.c.cluster.distinct()))
    clusters = db.scalar(query.where(*triage.Slice(kind="all").conditions, *not_counted_yet)) or 0
    asking = triage.total(db, AWAITING_APPROVAL) + triage.total(db, AWAITING_ANSWER)
    return asking + clusters + len(run_rows.paused(db))


def newest_sessions(db: sa.Connection, before: str | None, limit: int) -> list[dict[str, Any]]:
    """The sessions that last changed before a time, each with its size, its agents and its first message.

    A session that has only unsaved turns is listed too, by the time that the latest of them began.
    """
    turns = unsaved_turns.c
    only_unsaved = sa.select(turns.session, sa.func.max(turns.created_at)).group_by(turns.session)
    only_unsaved = only_unsaved.where(~sa.exists().where(sessions.c.id == turns.session))
    listed = sa.union_all(sa.select(sessions.c.id, sessions.c.updated_at), only_unsaved).subquery()
    query = sa.select(listed).order_by(listed.c.updated_at.desc())
    query = query.where(listed.c.updated_at < before) if before else query
    first = sa.select(messages.c.item).order_by(messages.c.position).limit(1)
    first_unsaved = sa.select(turns.message).order_by(turns.created_at).limit(1)

    def agents_of(id: str) -> list[str]:
        named = (sa.select(table.c.agent).filter_by(session=id) for table in (saved_turns, unsaved_turns))
        return sorted(db.scalars(sa.union(*named)))

    return [
        {
            "id": id,
            "updated_at": updated_at,
            "size": db.scalar(sa.select(sa.func.count()).where(messages.c.session == id)),
            "unsaved": db.scalar(sa.select(sa.func.count()).where(turns.session == id)),
            "agents": agents_of(id),
            "first_message": db.scalar(first.filter_by(session=id)),
            "first_unsaved": db.scalar(first_unsaved.filter_by(session=id)),
        }
        for id, updated_at in db.execute(query.limit(limit)).all()
    ]


def newest_messages(db: sa.Connection, id: str, before: int | None, limit: int) -> list[Any] | None:
    """The rows of a session's messages before a position, or `None` if there is no such session."""
    if db.scalar(sessions.select().filter_by(id=id)) is None:
        return None
    query = messages.select().filter_by(session=id).order_by(messages.c.position.desc()).limit(limit)
    return list(db.execute(query if before is None else query.where(messages.c.position < before)))
