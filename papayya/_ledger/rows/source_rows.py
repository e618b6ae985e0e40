"""Stores each item's row of its run's file, so that its results can be joined to every column."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from papayya._ledger.reuse_tables import source_rows
from papayya._ledger.tables import items, upsert_rows

ROW_ORDER = sa.func.coalesce(source_rows.c.number, items.c.number), items.c.number
"""Orders the items of a query that has `with_source`: by their rows, and without any, oldest first."""


class SourceRow(NamedTuple):
    item: str
    number: int
    """The row's place in the file, counting from 1."""
    cells: str | None
    """The encoded row, or `None` if the item's input is the whole row."""


with_source = items.outerjoin(source_rows, source_rows.c.item == items.c.id)


def save(db: sa.Connection, run_id: str, rows: Sequence[SourceRow]) -> None:
    upsert_rows(db, source_rows, [{**row._asdict(), "run_id": run_id} for row in rows])


def cells_of(db: sa.Connection, ids: Sequence[str]) -> dict[str, str | None]:
    query = sa.select(source_rows.c.item, source_rows.c.cells).where(source_rows.c.item.in_(ids))
    return dict(db.execute(query).all())
