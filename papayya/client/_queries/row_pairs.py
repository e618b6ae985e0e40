"""Pairs the rows of two runs, and reads what each run made of them."""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from papayya._ledger.commands import replays
from papayya._ledger.rows import item_rows, source_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._ledger.tables import items
from papayya._serialization import values
from papayya._statuses import ItemStatus
from papayya.client._queries import source_cells


class RowKey(NamedTuple):
    id: str
    item_id: str | None
    fingerprint: str | None


@dataclass
class RowResult:
    """What became of one row in one run. A replay stands in for its source."""

    item: ItemRow
    stored: ItemValues
    stored_cells: str | None

    @cached_property
    def input(self) -> Any:
        return values.loads(self.stored.input)

    @cached_property
    def cells(self) -> Any:
        """The whole row of the run's file, or else the item's input."""
        return source_cells.decode(self.stored_cells, self.input)

    @cached_property
    def output(self) -> Any:
        return values.loads(self.stored.output) if self.item.status == ItemStatus.COMPLETED else None


def keys_of(db: sa.Connection, run_id: str) -> list[RowKey]:
    """The keys of a run's rows, in the order of its file. A replay has its original's fingerprint."""
    root = items.alias("root")
    fingerprint = sa.func.coalesce(items.c.input_fingerprint, root.c.input_fingerprint)
    joined = source_rows.with_source.outerjoin(root, root.c.id == items.c.replay_root)
    query = sa.select(items.c.id, items.c.item_id, fingerprint).select_from(joined)
    query = query.where(items.c.run_id == run_id, ~items.c.superseded).order_by(*source_rows.ROW_ORDER)
    return [RowKey(*found) for found in db.execute(query)]


def pair_up(a: Sequence[RowKey], b: Sequence[RowKey]) -> list[tuple[RowKey, RowKey]]:
    """Pair rows by key and content, then by content if their keys only number them, and then by key."""
    rules: list[Callable[[RowKey], Hashable]] = [
        lambda row: (row.item_id, row.fingerprint),
        lambda row: row.fingerprint if row.item_id is None or row.item_id.isdigit() else None,
        lambda row: row.item_id,
    ]
    partners: dict[str, RowKey] = {}
    for rule in rules:
        taken, free = {row.id for row in partners.values()}, collections.defaultdict(list)
        for row in reversed(a):
            if row.id not in taken and (trait := rule(row)) is not None:
                free[trait].append(row)
        for row in b if free else ():
            if row.id not in partners and (alike := free.get(rule(row))):
                partners[row.id] = alike.pop()
    return [(partners[row.id], row) for row in b if row.id in partners]


def read(db: sa.Connection, ids: Sequence[str], *, with_replays: bool = True) -> dict[str, RowResult]:
    """Return the result of each of these items that exists."""
    found, results = item_rows.with_values(db, ids), {}
    cells = source_rows.cells_of(db, [row.replay_root or row.id for row, _ in found])
    for row, stored in found:
        current = replays.current_version(db, row) if with_replays else row
        own = stored if current is row else item_rows.values_of(db, current.id)
        results[row.id] = RowResult(current, own, cells.get(row.replay_root or row.id))
    return results


def are_replays(db: sa.Connection, a: str, b: str) -> bool:
    """Whether one of two runs has replays of the other's items, or both have replays of the same ones."""
    other = items.alias("other")
    root = sa.func.coalesce(other.c.replay_root, other.c.id)
    return any(
        item_rows.exist(
            db,
            (items.c.run_id == one) & items.c.replay_root.in_(sa.select(root).where(other.c.run_id == two)),
        )
        for one, two in ((a, b), (b, a))
    )
