"""Finds the items that need a person. Such an item has a `cluster`, until it moves on or is dealt with."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.reports.summaries import Tally
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import HAS_BAD_STEPS, ItemRow
from papayya._ledger.tables import items as table
from papayya._statuses import (
    FINISHED,
    PARKED,
    QUARANTINABLE,
    ItemStatus,
)
from papayya._util.options import whole_number
from papayya.errors import (
    BadArgument,
    WrongState,
)

_DLQ = ("completed", "failed")
KINDS = {
    "dlq": table.c.status.in_(_DLQ),
    "quarantine": table.c.status == ItemStatus.QUARANTINE,
    "paused": (table.c.status == ItemStatus.PAUSED) & table.c.fence.is_distinct_from(Fence.APPROVAL),
    "approval": table.c.fence == Fence.APPROVAL,
}
_FAILED = (table.c.status == ItemStatus.FAILED) | (table.c.failed_steps > 0)
OUTCOMES = {
    "not_ok": (table.c.status == ItemStatus.FAILED) | HAS_BAD_STEPS,
    "any": sa.true(),
    "degraded": HAS_BAD_STEPS & ~_FAILED,
    "failed": _FAILED,
    "cancelled": table.c.status == ItemStatus.CANCELLED,
}
_PAGE = 500


@dataclass(frozen=True, kw_only=True)
class Slice:
    """Items that match every field given."""

    agent: str | None = None
    partition_key: str | None = None
    run_id: str | None = None
    cluster: str | None = None
    since: str | None = None
    until: str | None = None
    kind: str | None = None
    """Of those in a cluster: one of `KINDS`, `detached`, `waiting` (neither that nor `dlq`) or `all`."""
    outcome: str | None = None
    """Of those that are finished or quarantined: one of `OUTCOMES`."""
    include_triaged: bool = False
    has_open_calls: bool = False
    """Only unquarantined items with a call that waits for approval, even while another call runs."""
    finished: bool = False
    """Leaves out the quarantined."""
    numbers: tuple[int, ...] | None = None
    """Only the items with these numbers."""

    @property
    def conditions(self) -> list[sa.ColumnElement[bool]]:
        equal = ((name, getattr(self, name)) for name in ("agent", "partition_key", "run_id", "cluster"))
        conditions = [~table.c.superseded, *(table.c[name] == value for name, value in equal if value)]
        if self.since is not None:
            conditions.append(table.c.created_at >= self.since)
        if self.until is not None:
            conditions.append(table.c.created_at < self.until)
        if self.kind is not None:
            conditions.append(table.c.cluster.is_not(None))
        if self.kind in KINDS:
            conditions.append(KINDS[self.kind])
        if self.kind == "waiting":
            conditions.append(table.c.status.in_(PARKED))
            conditions.append(table.c.pause_reason.is_distinct_from(item_rows.DETACHED))
        if self.kind == "detached":
            conditions.append(table.c.pause_reason == item_rows.DETACHED)
        if self.outcome is not None:
            conditions += [table.c.status.in_((*FINISHED, "quarantine")), OUTCOMES[self.outcome]]
            if not self.include_triaged:
                kept = table.c.quarantine_disposition.is_distinct_from("discarded")
                conditions += [table.c.dlq_disposition.is_(None), kept]
        if self.numbers is not None:  # They are written into the SQL, which takes only so many parameters.
            listed = sa.bindparam(None, self.numbers, sa.BigInteger, expanding=True, literal_execute=True)
            conditions.append(table.c.number.in_(listed))
        if self.has_open_calls:
            conditions += [
                table.c.status.in_(QUARANTINABLE),
                table.c.approvals.is_not(None),
            ]
        if self.finished:
            conditions.append(table.c.status != ItemStatus.QUARANTINE)
        return conditions


@dataclass(frozen=True, kw_only=True)
class Cluster:
    example: ItemRow
    """Its first item."""
    tally: Tally
    runs: int
    shown: str
    """Stands for exactly the items that were counted. `as_shown` finds them again."""


def kind_of(row: ItemRow) -> str:
    return "dlq" if row.status in _DLQ else "approval" if row.fence == Fence.APPROVAL else row.status


def total(db: sa.Connection, slice: Slice) -> int:
    return item_rows.count(db, *slice.conditions)


def size(db: sa.Connection, slice: Slice) -> tuple[int, Tally]:
    """How many clusters there are, and the sum of them."""
    query = sa.select(sa.func.count(table.c.cluster.distinct()), sa.func.count(), *item_rows.SPENDING).where(
        *slice.conditions
    )
    found: Any = db.execute(query).one()
    return found[0], Tally(found[1], found[1], *(int(amount or 0) for amount in found[2:]))


def page(db: sa.Connection, slice: Slice, *, before: int | None = None, limit: int | None) -> list[ItemRow]:
    """Newest first."""
    query = sa.select(table).where(*slice.conditions).order_by(table.c.number.desc()).limit(limit)
    query = query if before is None else query.where(table.c.number < before)
    return [item_rows.to_row(found) for found in db.execute(query)]


def page_after(db: sa.Connection, slice: Slice, after: int) -> list[ItemRow]:
    """A page of items, oldest first."""
    query = sa.select(table).where(*slice.conditions, table.c.number > after).order_by(table.c.number)
    return [item_rows.to_row(found) for found in db.execute(query.limit(_PAGE))]


def clusters(db: sa.Connection, slice: Slice, limit: int | None) -> list[Cluster]:
    """The largest first."""
    count, first = sa.func.count(), sa.func.min(table.c.number)
    checksum = sa.func.sum(_scrambled(table.c.number))
    query = sa.select(first, sa.func.count(table.c.run_id.distinct()), count, checksum, *item_rows.SPENDING)
    query = query.where(*slice.conditions)
    found: Iterable[Any] = db.execute(
        query.group_by(table.c.cluster).order_by(count.desc(), first).limit(limit)
    )
    return [
        Cluster(
            example=item_rows.to_row(db.execute(sa.select(table).where(table.c.number == number)).one()),
            tally=Tally(size, size, *map(int, amounts)),
            runs=runs,
            shown=_mark(size, int(checksum)),
        )
        for number, runs, size, checksum, *amounts in list(found)
    ]


def as_shown(db: sa.Connection, cluster: Slice, shown: str) -> Slice:
    """Narrow a cluster to the items that a person was shown, given that `Cluster`'s `shown`.

    Items that have joined since were changed last, whatever their numbers, so they are left out.
    If the rest are not exactly those that were shown, it raises `PapayyaAPIError`.
    """
    if not (size := whole_number(shown.partition("-")[0])) or size >= 10**9:
        raise BadArgument(f"{shown!r} does not stand for a list of items. Copy it whole.")
    oldest = sa.select(table.c.number).where(*cluster.conditions).order_by(table.c.updated_at, table.c.number)
    numbers = tuple(db.scalars(oldest.limit(size)))
    if not numbers:
        raise WrongState("No item has that problem any more.")
    if _mark(len(numbers), sum(map(_scrambled, numbers))) != shown:
        raise WrongState(
            f"The items with that problem have changed: {size:,} were shown, and there are "
            f"{total(db, cluster):,} now. Nothing was done. Look at the problem again.",
        )
    return dataclasses.replace(cluster, numbers=numbers)


def _scrambled(number: Any) -> Any:
    """A hash of an item's number that Python and both databases work out alike, within 64 bits."""
    mixed = number * 1_103_515_245 % 2_147_483_647
    return mixed * mixed % 2_147_483_629


def _mark(size: int, checksum: int) -> str:
    return f"{size}-{checksum % 16**6:06x}"


def dispose(db: sa.Connection, id: str, disposition: str) -> ItemRow:
    """Take a failed or degraded item off the list, leaving its status as it is."""
    row = item_rows.lock(db, id)
    if row.dlq_disposition is not None:
        raise WrongState(f"Item {id!r} has already been triaged: it was {row.dlq_disposition}.")
    if row.status not in _DLQ or row.outcome == "ok":
        state = "completed and ok" if row.status == ItemStatus.COMPLETED else row.status
        raise WrongState(f"Item {id!r} is {state}. Only a failed or degraded item can be triaged.")
    # A finished item's `updated_at` says when it finished, which is what the dashboard's charts go by.
    return item_rows.update(db, row, dlq_disposition=disposition, cluster=None, updated_at=row.updated_at)


def dispose_all(db: sa.Connection, slice: Slice, disposition: str) -> int:
    members = table.update().where(*slice.conditions)
    return db.execute(members, {"dlq_disposition": disposition, "cluster": None}).rowcount
