"""Keeps the replies that models gave, and hands them to later items that make the very same request.

A run takes each reply at most once, so requests that were sent several times keep their different replies.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from papayya._ledger.reuse_tables import replies
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import insert_new, items, steps
from papayya._statuses import ItemStatus, Outcome

_COPIED = ("fingerprint", "origin", "is_bad", "cost_nanos", "charge", "body")


@dataclass(frozen=True, kw_only=True)
class ReplyRow:
    fingerprint: str
    """A digest of the request's address and body."""
    is_bad: bool
    """The reply was cut off, refused or empty."""
    cost_nanos: int | None
    """What was paid for it, in whichever run that was."""
    charge: str
    """Its usage, as `Charge` stores it."""
    body: str
    """Its bytes, as `RawReply` stores them."""
    origin: str = field(default_factory=lambda: uuid.uuid4().hex)
    """An id that the reply shares with every copy of it."""


@dataclass(frozen=True)
class Taken:
    body: str
    item: str
    """The item that had the reply before."""


def is_kept_for(row: ItemRow) -> bool:
    """Whether the item's replies are kept. Those of an item that belongs to no run are not."""
    return row.run_id != row.id or row.replayed_from is not None


def add(db: sa.Connection, row: ItemRow, step: str, new: Sequence[ReplyRow]) -> None:
    place = _place_of(row, _root_of(db, row), step)
    db.execute(insert_new(db, replies), [{**vars(each), **place} for each in new])


def forget(db: sa.Connection, id: str, step: str) -> None:
    """Delete the replies of a step's earlier execution, which a later one has replaced."""
    db.execute(replies.delete().filter_by(item=id, step=step))


def may_take(db: sa.Connection, row: ItemRow, run: RunRow | None) -> bool:
    """Whether `take` could find anything for an item of this run."""
    root = _root_of(db, row)
    run = run if root is row else run_rows.get(db, root.run_id)
    return bool(row.reuse_before or root.kept_from or (run and run.reuses))


def take(db: sa.Connection, id: str, step: str, fingerprint: str, request_id: str) -> Taken | None:
    """Copy an earlier reply to an item, if there is one. The same `request_id` gets the same copy again."""
    row = item_rows.lock(db, id)
    root, found = _root_of(db, row), replies.c.fingerprint == fingerprint
    if body := db.scalar(sa.select(replies.c.body).filter_by(item=id, taken_for=request_id).where(found)):
        return Taken(body, row.replayed_from or root.kept_from or id)
    copy = replies.alias("copy")
    is_free = ~sa.exists().where(copy.c.run_id == root.run_id, copy.c.origin == replies.c.origin)
    for candidates in _candidates(db, row, root):
        while reply := db.execute(candidates.where(found, is_free).limit(1)).first():
            fields = {name: getattr(reply, name) for name in _COPIED} | _place_of(row, root, step)
            if db.execute(insert_new(db, replies), {**fields, "taken_for": request_id}).rowcount:
                return Taken(reply.body, reply.item)
    return None


def _candidates(db: sa.Connection, row: ItemRow, root: ItemRow) -> Iterator[sa.Select[*tuple[Any, ...]]]:
    """Queries for the replies that an item may take, the most fitting first."""
    every = sa.select(replies)
    if row.reuse_before and (source := row.replayed_from) is not None:
        at = sa.select(steps.c.outcome).filter_by(item=source, position=row.reuse_before)
        if db.scalar(at) != Outcome.OK:  # Otherwise someone has asked for a good step to be run again.
            yield every.filter_by(item=source).where(_is_blameless(source)).order_by(replies.c.number)
    if (run := run_rows.get(db, root.run_id)) is None:
        return
    sampled = item_rows.get(db, root.kept_from) if root.kept_from else root
    if run.reuses:
        yield _of_runs(run.reused_ids, root.item_id)
    if run.samples and sampled and (root.kept_from or run.reuses):
        yield _of_runs([*run.same_code_by_sample], sampled.item_id)
    if run.reuses:
        yield _of_runs(run.reused_ids, None)


def _of_runs(run_ids: list[str], item_id: str | None) -> sa.Select[*tuple[Any, ...]]:
    """The replies of these runs and their replays. Those behind the latest completed results come first."""
    original = items.alias("original")
    owned = sa.select(replies).join(items, items.c.id == replies.c.root_item)
    found = owned.outerjoin(original, original.c.id == items.c.replay_root)
    found = found.where(items.c.run_id.in_(run_ids) | original.c.run_id.in_(run_ids))
    if item_id is not None:
        same_key = sa.select(items.c.id).filter_by(item_id=item_id).correlate(None)
        found = found.where(replies.c.root_item.in_(same_key))
    return found.order_by(items.c.status != ItemStatus.COMPLETED, items.c.number.desc(), replies.c.number)


def _is_blameless(item: str) -> sa.ColumnElement[bool]:
    """Selects an item's good replies, unless their step went wrong and no bad reply explains why."""
    outcome = sa.select(steps.c.outcome).where(steps.c.item == item, steps.c.label == replies.c.step)
    latest = outcome.order_by(steps.c.position.desc()).limit(1).scalar_subquery()
    other = replies.alias("other")
    has_bad = sa.exists().where(other.c.item == item, other.c.step == replies.c.step, other.c.is_bad)
    return ~replies.c.is_bad & ((latest == Outcome.OK) | ((latest == Outcome.DEGRADED) & has_bad))


def _root_of(db: sa.Connection, row: ItemRow) -> ItemRow:
    return (row.root_id and item_rows.get(db, row.root_id)) or row


def _place_of(row: ItemRow, root: ItemRow, step: str) -> dict[str, str]:
    return {"item": row.id, "root_item": root.id, "run_id": root.run_id, "step": step}


def sources_for(db: sa.Connection, run_id: str) -> list[str]:
    """The runs that hold a run's replies: the run itself, and those whose steps it took over."""
    if (run := run_rows.get(db, run_id)) is None:
        return [run_id]
    return [
        run_id,
        *run.same_code_by_sample,
        *(sources_for(db, run.replayed_from) if run.replayed_from else ()),
    ]


def exist_in(db: sa.Connection, run_ids: Sequence[str]) -> bool:
    return item_rows.exist(db, replies.c.run_id.in_(run_ids))


def reused_by(db: sa.Connection, run_id: str) -> tuple[int, int]:
    """How many replies a run has taken from others, and what they had cost, in nanodollars."""
    query = sa.select(sa.func.count(), sa.func.sum(replies.c.cost_nanos)).filter_by(run_id=run_id)
    count, nanos = db.execute(query.where(replies.c.taken_for.is_not(None))).one()
    return count, int(nanos or 0)


def charges_in(db: sa.Connection, run_id: str) -> list[tuple[str, str]]:
    """The root item and the charge of each reply that the run has paid for."""
    query = sa.select(replies.c.root_item, replies.c.charge).filter_by(run_id=run_id, taken_for=None)
    return [(item, charge) for item, charge in db.execute(query)]
