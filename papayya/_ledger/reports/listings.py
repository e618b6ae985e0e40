"""The lists of items and runs on the dashboard's pages."""

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.commands import replays
from papayya._ledger.reports import triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import HAS_BAD_STEPS, ItemRow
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


def items_of_run(db: sa.Connection, run_id: str, show: str, before: int | None, limit: int) -> list[ItemRow]:
    """A run's items that pass the filter named `show` and are numbered below `before`, newest first."""
    wanted = items.c.run_id == run_id, item_rows.unindexed(ITEM_FILTERS[show]), ~items.c.superseded
    query = sa.select(items).where(*wanted).order_by(items.c.number.desc()).limit(limit)
    query = query if before is None else query.where(items.c.number < before)
    return [item_rows.to_row(found) for found in db.execute(query)]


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


def search(db: sa.Connection, text: str, limit: int) -> tuple[list[ItemRow], list[run_rows.RunRow]]:
    """The items whose `item_id` is this text, and the items and runs whose ids start with it."""
    found = item_rows.search(db, item_id=text, limit=limit)
    found += [row for id in item_rows.ids_starting(db, text, limit) if (row := item_rows.get(db, id))]
    found_runs = [run for id in run_rows.ids_starting(db, text, limit) if (run := run_rows.get(db, id))]
    return list({row.id: row for row in found}.values()), found_runs


def paused_run_ids(db: sa.Connection, limit: int | None) -> list[str]:
    """The runs that a fence has paused, newest first."""
    query = sa.select(runs.c.id).where(run_rows.PAUSED).order_by(runs.c.created_at.desc())
    return list(db.scalars(query.limit(limit)))


def count_waiting(db: sa.Connection) -> int:
    """How many items wait for approval, plus the number of other clusters and of paused runs."""
    # An item at its run's cap is counted through the run.
    not_counted_yet = [items.c.fence.is_distinct_from(fence) for fence in (Fence.APPROVAL, Fence.CAP)]
    query = sa.select(sa.func.count(items.c.cluster.distinct()))
    clusters = db.scalar(query.where(*triage.Slice(kind="all").conditions, *not_counted_yet)) or 0
    return triage.total(db, AWAITING_APPROVAL) + clusters + len(paused_run_ids(db, None))
