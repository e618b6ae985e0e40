"""Finds the items that need a person. Such an item has a `cluster` until it moves on or is dismissed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.reports.summaries import Tally
from papayya._ledger.rows import decision_rows, item_rows, wait_rows
from papayya._ledger.rows.item_rows import HAS_BAD_STEPS, ItemRow
from papayya._ledger.tables import items
from papayya._statuses import FINISHED, PARKED, QUARANTINABLE, RAN_TO_END, Disposition, ItemStatus, Outcome
from papayya._util.options import whole_number
from papayya.errors import BadArgument, WrongState

_DECISIONS = {"skipped": "dismiss", "acknowledged": "acknowledge"}
"""The action under which each disposition is recorded among an item's decisions."""

Kind = Literal["dlq", "quarantine", "paused", "approval", "question"]
"""Why an item is in triage. `dlq` means that it failed, or completed with a step that is not ok."""
KINDS: dict[str, sa.ColumnElement[bool]] = {
    "dlq": items.c.status.in_(RAN_TO_END),
    "quarantine": items.c.status == ItemStatus.QUARANTINE,
    "paused": (items.c.status == ItemStatus.PAUSED)
    & items.c.fence.is_distinct_from(Fence.APPROVAL)
    & items.c.fence.is_distinct_from(Fence.QUESTION),
    "approval": items.c.fence == Fence.APPROVAL,
    "question": items.c.fence == Fence.QUESTION,
}
_FAILED = (items.c.status == ItemStatus.FAILED) | (items.c.failed_steps > 0)
OUTCOMES = {
    "not_ok": (items.c.status == ItemStatus.FAILED) | HAS_BAD_STEPS,
    "any": sa.true(),
    "degraded": HAS_BAD_STEPS & ~_FAILED,
    "failed": _FAILED,
    "cancelled": items.c.status == ItemStatus.CANCELLED,
}
_PAGE = 500


@dataclass(frozen=True, kw_only=True)
class Slice:
    """A filter on items. An item must match every field that is given, and must not be superseded."""

    agent: str | None = None
    partition_key: str | None = None
    run_id: str | None = None
    cluster: str | None = None
    since: str | None = None
    until: str | None = None
    kind: str | None = None
    """Only items in triage: one of `KINDS`, `detached`, `waiting` (parked but not detached) or `all`."""
    outcome: str | None = None
    """Only finished or quarantined items with this outcome, which is one of `OUTCOMES`."""
    include_triaged: bool = False
    has_open_calls: bool = False
    """Only unquarantined items with a call that waits for approval, even while another call runs."""
    has_open_questions: bool = False
    finished: bool = False
    """Leave out quarantined items."""
    numbers: tuple[int, ...] | None = None
    """Only the items with these numbers."""
    reason: str | None = None
    """Only the items whose reason has this text in it, in any case."""
    with_replays: bool = False
    """Besides the items of `run_id`, their replays, whichever runs those are in."""

    @property
    def conditions(self) -> list[sa.ColumnElement[bool]]:
        equal = ((name, getattr(self, name)) for name in ("agent", "partition_key", "cluster"))
        conditions = [~items.c.superseded, *(items.c[name] == value for name, value in equal if value)]
        if self.run_id:
            own = items.c.run_id == self.run_id
            conditions.append(own | _replays_of(self.run_id) if self.with_replays else own)
        if self.reason is not None:
            texts = items.c.reason, items.c.outcome_reason, items.c.cause
            conditions.append(sa.or_(*(text.icontains(self.reason, autoescape=True) for text in texts)))
        if self.since is not None:
            conditions.append(items.c.created_at >= self.since)
        if self.until is not None:
            conditions.append(items.c.created_at < self.until)
        if self.kind is not None:
            conditions.append(items.c.cluster.is_not(None))
        if self.kind in KINDS:
            conditions.append(KINDS[self.kind])
        if self.kind == "waiting":
            conditions.append(items.c.status.in_(PARKED))
            conditions.append(items.c.pause_reason.is_distinct_from(item_rows.DETACHED))
        if self.kind == "detached":
            conditions.append(items.c.pause_reason == item_rows.DETACHED)
        if self.outcome is not None:
            conditions += [items.c.status.in_((*FINISHED, ItemStatus.QUARANTINE)), OUTCOMES[self.outcome]]
            if not self.include_triaged:
                kept = items.c.quarantine_disposition.is_distinct_from("discarded")
                conditions += [items.c.dlq_disposition.is_(None), kept]
        if self.numbers is not None:  # These are inlined, as a statement's parameters are limited.
            listed = sa.bindparam(None, self.numbers, sa.BigInteger, expanding=True, literal_execute=True)
            conditions.append(items.c.number.in_(listed))
        if self.has_open_calls:
            conditions += [items.c.status.in_(QUARANTINABLE), items.c.approvals.is_not(None)]
        if self.has_open_questions:
            conditions.append(wait_rows.ASKS_QUESTION)
        if self.finished:
            conditions.append(items.c.status != ItemStatus.QUARANTINE)
        return conditions


def _replays_of(run_id: str) -> sa.ColumnElement[bool]:
    source = items.alias("source")
    replayed = source.c.run_id == run_id, source.c.replayed_by.is_not(None), ~source.c.superseded
    return items.c.replay_root.in_(
        sa.select(sa.func.coalesce(source.c.replay_root, source.c.id)).where(*replayed)
    )


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The items that need a person for one cause."""

    example: ItemRow
    """The cluster's oldest item."""
    tally: Tally
    runs: int
    shown: str
    """A token for exactly the items that were counted. `as_shown` finds them again from it."""


def kind_of(row: ItemRow) -> Kind | None:
    """Return an item's kind, or `None` if it is queued, running or cancelled."""
    if row.status in RAN_TO_END:
        return "dlq"
    if row.fence == Fence.APPROVAL:
        return "approval"
    if row.fence == Fence.QUESTION:
        return "question"
    if row.status == ItemStatus.QUARANTINE:
        return "quarantine"
    return "paused" if row.status == ItemStatus.PAUSED else None


def total(db: sa.Connection, slice: Slice) -> int:
    return item_rows.count(db, *slice.conditions)


def size(db: sa.Connection, slice: Slice) -> tuple[int, Tally]:
    """Return how many clusters the slice has, and the tally of all their items."""
    query = sa.select(sa.func.count(items.c.cluster.distinct()), sa.func.count(), *item_rows.SPENDING)
    found: Any = db.execute(query.where(*slice.conditions)).one()
    return found[0], Tally(found[1], found[1], *(int(amount or 0) for amount in found[2:]))


def page(db: sa.Connection, slice: Slice, *, before: int | None = None, limit: int | None) -> list[ItemRow]:
    """Return a page of items, newest first. `before` is an item's `number`."""
    query = sa.select(items).where(*slice.conditions).order_by(items.c.number.desc()).limit(limit)
    query = query if before is None else query.where(items.c.number < before)
    return item_rows.fetch(db, query)


def page_after(db: sa.Connection, slice: Slice, after: int) -> list[ItemRow]:
    """Return the page of items after a `number`, oldest first."""
    query = sa.select(items).where(*slice.conditions, items.c.number > after).order_by(items.c.number)
    return item_rows.fetch(db, query.limit(_PAGE))


def members_by_run(db: sa.Connection, cluster: Slice, limit: int | None) -> dict[str, dict[str, int]]:
    """Map each run's id to the ids and numbers of its items in the cluster, oldest first.

    `limit` is the most items in all. Their rows are not loaded, since there may be very many.
    """
    query = sa.select(items.c.run_id, items.c.id, items.c.number).where(*cluster.conditions)
    found: dict[str, dict[str, int]] = {}
    for run_id, id, number in db.execute(query.order_by(items.c.number).limit(limit)):
        found.setdefault(run_id, {})[id] = number
    return found


def clusters(db: sa.Connection, slice: Slice, limit: int | None) -> list[Cluster]:
    """Return the slice's clusters, largest first."""
    count, first = sa.func.count(), sa.func.min(items.c.number)
    checksum = sa.func.sum(_scrambled(items.c.number))
    query = sa.select(first, sa.func.count(items.c.run_id.distinct()), count, checksum, *item_rows.SPENDING)
    query = query.where(*slice.conditions).group_by(items.c.cluster).order_by(count.desc(), first)
    found: Iterable[Any] = db.execute(query.limit(limit)).all()
    return [
        Cluster(
            example=item_rows.fetch(db, sa.select(items).filter_by(number=number))[0],
            tally=Tally(size, size, *map(int, amounts)),
            runs=runs,
            shown=_shown_token(size, int(checksum)),
        )
        for number, runs, size, checksum, *amounts in found
    ]


def as_shown(db: sa.Connection, cluster: Slice, shown: str) -> Slice:
    """Narrow a cluster to the items that a person was shown, given that `Cluster`'s `shown`.

    Items that have joined since were changed last, whatever their numbers, so they are left out.
    Raises `WrongState` if the rest are not exactly the items that were shown.
    """
    if not (size := whole_number(shown.partition("-")[0])) or size >= 10**9:
        raise BadArgument(f"{shown!r} does not stand for a list of items. Copy it whole.")
    oldest = sa.select(items.c.number).where(*cluster.conditions).order_by(items.c.updated_at, items.c.number)
    numbers = tuple(db.scalars(oldest.limit(size)))
    if not numbers:
        raise WrongState("No item has that problem any more.")
    if _shown_token(len(numbers), sum(map(_scrambled, numbers))) != shown:
        raise WrongState(
            f"The items with that problem have changed: {size:,} were shown, and there are "
            f"{total(db, cluster):,} now. Nothing was done. Look at the problem again.",
        )
    return replace(cluster, numbers=numbers)


def _scrambled(number: Any) -> Any:
    """Hash an item's number. Python and both databases get the same result, within 64 bits."""
    mixed = number * 1_103_515_245 % 2_147_483_647
    return mixed * mixed % 2_147_483_629


def _shown_token(size: int, checksum: int) -> str:
    return f"{size}-{checksum % 16**6:06x}"


def dispose(db: sa.Connection, id: str, disposition: Disposition) -> ItemRow:
    """Take a failed or degraded item out of triage, leaving its status as it is."""
    row = item_rows.lock(db, id)
    if row.dlq_disposition is not None:
        raise WrongState(f"Item {id!r} has already been triaged: it was {row.dlq_disposition}.")
    if row.status not in RAN_TO_END or row.outcome == Outcome.OK:
        state = "completed and ok" if row.status == ItemStatus.COMPLETED else row.status
        raise WrongState(f"Item {id!r} is {state}. Only a failed or degraded item can be triaged.")
    # A finished item's `updated_at` says when it finished, which is what the dashboard's charts go by.
    return item_rows.update(db, row, dlq_disposition=disposition, cluster=None, updated_at=row.updated_at)


def dispose_by(db: sa.Connection, id: str, disposition: Disposition, by: str | None) -> ItemRow:
    """Do as `dispose` does, and record it as a person's decision."""
    row = dispose(db, id, disposition)
    decision_rows.add(db, id, _DECISIONS[disposition], by)
    return row


def dispose_all(db: sa.Connection, slice: Slice, disposition: Disposition, by: str | None) -> int:
    """Take a slice's items out of triage as a person's decision, and return how many there were."""
    decision_rows.add_for_all(db, sa.and_(*slice.conditions), _DECISIONS[disposition], by)
    members = items.update().where(*slice.conditions)
    return db.execute(members, {"dlq_disposition": disposition, "cluster": None}).rowcount
