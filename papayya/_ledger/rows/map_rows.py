"""Stores each call of `map` inside an item. Its child items are the items of a run of their own."""

import uuid
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._ledger.rows import item_rows
from papayya._ledger.tables import items, runs, upsert_row
from papayya._ledger.wait_tables import maps
from papayya._statuses import ItemStatus

MAX_DEPTH = 10
"""How many generations of child items may lie below one item."""
DIVERGED = "diverged"
"""Replaces `MapRow.elements` once the parent has paused because its elements changed between attempts."""


@dataclass(frozen=True, kw_only=True)
class MapRow:
    run_id: str
    call_key: str
    """It identifies the call within the parent, and within any replay of the parent."""
    step: str
    """The numbered label of the parent's step that records how the children did."""
    concurrency: int = 1
    keeps_going: bool = False
    """Whether further children start after one has failed."""
    on_workers: bool = False
    """Whether the children are submitted to workers. Otherwise the parent's process runs them."""
    limit_nanos: int | None = None
    """The parent's cost at which its budget stops the children."""
    retried_for: str | None = None
    """The failed execution of `step` after which the failed children were last tried again."""
    elements: str | None = None
    """A digest of all the elements, once they have been submitted to workers, or else `DIVERGED`."""


def run_id_for(parent_id: str, call_key: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(["run", parent_id, call_key])))


def child_id_for(run_id: str, element_key: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(["child", run_id, element_key])))


def get(db: sa.Connection, run_id: str) -> MapRow | None:
    found = db.execute(sa.select(maps).filter_by(run_id=run_id)).mappings().first()
    return MapRow(**found) if found else None


def of_parent(db: sa.Connection, id: str) -> list[MapRow]:
    query = sa.select(maps).join(runs).where(runs.c.parent_id == id).order_by(runs.c.created_at)
    return [MapRow(**found) for found in db.execute(query).mappings()]


def save(db: sa.Connection, row: MapRow) -> None:
    upsert_row(db, maps, vars(row))


def is_child_of(id: str) -> sa.ColumnElement[bool]:
    return items.c.run_id.in_(sa.select(runs.c.id).where(runs.c.parent_id == id))


def is_unstarted(run_id: str) -> sa.ColumnElement[bool]:
    """Selects the run's children that wait for their turn. One that has failed waits to be tried again."""
    is_due = items.c.status.in_((ItemStatus.QUEUED, ItemStatus.FAILED))
    return (items.c.run_id == run_id) & is_due & ~item_rows.ADMITTED


def drop_unstarted(db: sa.Connection, run_id: str) -> None:
    """Delete the children that will not get their turn. If the call is made again, it adds them again."""
    db.execute(items.delete().where(is_unstarted(run_id), items.c.epoch == 0))
    db.execute(items.update().where(is_unstarted(run_id)), {"queue_position": None})


def close(db: sa.Connection, parent_id: str) -> None:
    """Start no more children of an item that has finished. Those that have started go on to their ends."""
    for each in of_parent(db, parent_id):
        drop_unstarted(db, each.run_id)
    db.execute(runs.update().filter_by(parent_id=parent_id), {"delivered": True})
