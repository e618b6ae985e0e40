"""Creates, changes and finds the rows of items."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.hot_statement import HotStatement
from papayya._ledger.reports import causes
from papayya._ledger.rows import notification_rows
from papayya._ledger.rows.item_row import DETACHED as DETACHED
from papayya._ledger.rows.item_row import ItemRow as ItemRow
from papayya._ledger.rows.item_row import ItemValues as ItemValues
from papayya._ledger.rows.item_row import dollars as dollars
from papayya._ledger.tables import insert_new, item_values, items
from papayya._statuses import ACTIVE, FINISHED, ITEM_TRANSITIONS, ItemStatus, Outcome
from papayya._util.clock import timestamp
from papayya.errors import UnknownItem, WrongState

ADMITTED = items.c.queue_position.is_(None)
HAS_BAD_STEPS = items.c.degraded_steps + items.c.failed_steps > sa.literal_column("0")


class IllegalTransition(RuntimeError):
    """Code tried a change of status that `ITEM_TRANSITIONS` does not allow. This is always a bug."""


_COLUMNS = [sys.intern(str.__str__(column.key)) for column in items.c]
"""The names are interned because Python matches other keyword arguments slowly, and for every row."""
SPENDING = [sa.func.sum(items.c[name]) for name in ("cost_nanos", "unpriced_steps", "tokens")]
OWN_SPENDING = [
    sa.func.sum(items.c.cost_nanos - items.c.child_nanos),
    sa.func.sum(items.c.unpriced_steps),
    sa.func.sum(items.c.tokens - items.c.child_tokens),
]
"""Like `SPENDING`, for a sum that may have both parents and their children in it."""
LEFT_TO_WORKERS = (items.c.pause_reason == DETACHED) & items.c.call_style.is_not(None)
"""Selects the items whose caller has gone, and that a worker with the agent may claim."""
HAS_NO_WAIT = items.c.wake_at.is_(None) & items.c.fence.is_distinct_from(Fence.WAIT)
"""Selects the items that are neither asleep nor parked in a wait."""
HAS_REPLAY_STYLE = items.c.call_style.is_not(None) | ((items.c.run_id != items.c.id) & ~items.c.direct)
"""Selects the items whose `ItemRow.replay_style` is not `None`."""
_GET = sa.select(items).where(items.c.id == sa.bindparam("key"))
_LOCK = _GET.with_for_update(key_share=True)
_LOCK_UNLESS_CHILD = HotStatement(_LOCK.where(items.c.root_id.is_(None)))
_UPDATE = HotStatement(items.update().where(items.c.id == sa.bindparam("key")))
_VALUES = [item_values.c[field.name] for field in dataclasses.fields(ItemValues)]
_INSERT_VALUES = HotStatement(item_values.insert())
_UPDATE_VALUES = HotStatement(item_values.update().where(item_values.c.item == sa.bindparam("key")))


def to_row(found: Sequence[Any]) -> ItemRow:
    return ItemRow(**dict(zip(_COLUMNS, found, strict=False)))


def fetch(db: sa.Connection, query: sa.Select[*tuple[Any, ...]]) -> list[ItemRow]:
    """Run a query that selects whole items."""
    return [to_row(found) for found in db.execute(query)]


def fields_of(row: ItemRow) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _COLUMNS if name != "number"}


def get(db: sa.Connection, id: str) -> ItemRow | None:
    found = db.execute(_GET, {"key": id}).first()
    return to_row(found) if found else None


def lock(db: sa.Connection, id: str) -> ItemRow:
    """Lock the item until the transaction ends, and return it. Raises `UnknownItem`."""
    if row := lock_if_exists(db, id):
        return row
    raise UnknownItem(id)


def lock_if_exists(db: sa.Connection, id: str) -> ItemRow | None:
    """Like `lock`. A child's root is locked first, so a family's transactions never deadlock each other."""
    found = next(iter(_LOCK_UNLESS_CHILD.run(db, {"key": id})), None)
    if found is None and (child := get(db, id)) is not None:
        db.execute(_LOCK, {"key": child.root_id})
        found = db.execute(_LOCK, {"key": id}).first()
    return to_row(found) if found else None


def create(db: sa.Connection, row: ItemRow, input: str | None) -> bool:
    """Store a new item. Returns False if its id is taken."""
    if not db.execute(insert_new(db, items), fields_of(row)).rowcount:
        return False
    _INSERT_VALUES.run(db, {"item": row.id, "input": input})
    return True


def get_or_create(db: sa.Connection, row: ItemRow, input: str | None) -> tuple[ItemRow, bool]:
    """Return the locked item, and whether it is new. Raises `WrongState` if its id belongs to other work."""
    if create(db, row, input):
        return row, True
    found = lock(db, row.id)
    if found.agent != row.agent:
        raise WrongState(f"The id {row.id!r} belongs to an item of agent {found.agent!r}. Use a new id.")
    if row.input_fingerprint and found.input_fingerprint not in (None, row.input_fingerprint):
        raise WrongState(f"The id {row.id!r} was already used with a different input. Use a new id.")
    return found, False


def delete_unstarted(db: sa.Connection, id: str) -> bool:
    return db.execute(items.delete().where(items.c.id == id, items.c.epoch == 0)).rowcount > 0


def update(db: sa.Connection, row: ItemRow, **fields: Any) -> ItemRow:
    """Write fields other than the status, and return the changed item."""
    fields.setdefault("updated_at", timestamp())
    _UPDATE.run(db, {"key": row.id, **fields})
    return ItemRow(**{**vars(row), **fields})


def change_status(
    db: sa.Connection, row: ItemRow, status: ItemStatus, reason: str | None = None, **fields: Any
) -> ItemRow:
    """Change a locked item's status or host. Raises `IllegalTransition` unless the change is allowed."""
    if status not in ITEM_TRANSITIONS[row.status]:
        raise IllegalTransition(f"Item {row.id!r} cannot go from {row.status} to {status}.")
    return overwrite_status(db, row, status, reason=reason, **fields)


def overwrite_status(db: sa.Connection, row: ItemRow, status: str, **fields: Any) -> ItemRow:
    """Write any status, raise the revision, and clear what described the old status.

    Only `SQLiteStore` calls this directly, because a checkpoint store accepts any status at any time.
    """
    cleared = dict.fromkeys(("reason", "pause_reason", "fence", "wake_at", "error_code", "cluster", "cause"))
    changes = {**cleared, **fields, "status": status, "revision": row.revision + 1}
    if status in FINISHED:
        changes.update(approvals=None, waits=None)
    if status == ItemStatus.QUARANTINE:
        changes["quarantine_disposition"] = None
    if status not in (*ACTIVE, ItemStatus.CANCELLED):
        changes.update(_cluster_fields(ItemRow(**{**vars(row), **changes})))
    changed = update(db, row, **changes)
    if row.submitted and row.run_id == row.id and changed.status != row.status:
        _notify_of_run_of_one(db, changed)
    return changed


def _notify_of_run_of_one(db: sa.Connection, row: ItemRow) -> None:
    """A wait for an approval or an answer has a notification of its own."""
    if row.status not in ACTIVE and row.fence not in (Fence.APPROVAL, Fence.QUESTION):
        counts = {
            Outcome.DEGRADED if row.status == ItemStatus.COMPLETED and not row.worked else row.status: 1
        }
        data: dict[str, Any] = {"id": row.id, "agent": row.agent, "name": row.item_id, "status": row.status}
        data |= {"reason": row.full_reason, "item_count": 1, "counts": counts}
        data |= {"cost_usd": row.cost_usd, "cost_priced": not row.unpriced_steps}
        notification_rows.add(db, "run.ended" if row.status in FINISHED else "run.paused", row.id, data)


def cancel(db: sa.Connection, row: ItemRow, reason: str, **fields: Any) -> ItemRow:
    return change_status(db, row, ItemStatus.CANCELLED, reason, queue_position=None, **fields)


def raise_revision_above(db: sa.Connection, id: str, revision: int) -> ItemRow:
    """Raise the item's revision above its workflow's, so that the workflow follows a restored ledger."""
    row = lock(db, id)
    return update(db, row, revision=max(row.revision, revision) + 1)


def _cluster_fields(row: ItemRow) -> dict[str, str]:
    """Work out the cause and cluster of an item, if it needs a person."""
    # A parent stands for its children that did not work, and for those that its limits have stopped.
    is_parents_concern = row.parent_id and (row.status in FINISHED or row.fence == Fence.PARENT)
    if row.dlq_disposition or row.worked or is_parents_concern:
        return {}
    cause = causes.fold(row.cause or row.reason or row.outcome_reason or row.outcome, row.item_id)
    # Whatever exceptions a root cause leads to, the items belong together.
    code, step = (
        (None, causes.unnumbered(row.outcome_step or "")) if row.cause else (row.error_code, row.blamed_step)
    )
    traits = (row.agent, row.status, row.fence, code, step, cause)
    return {"cause": cause, "cluster": causes.cluster_id(*traits)}


def set_result(db: sa.Connection, id: str, result: ItemValues) -> None:
    fields = {name: value for name, value in vars(result).items() if name != "input"}
    _UPDATE_VALUES.run(db, {"key": id, **fields})


def values_of(db: sa.Connection, id: str) -> ItemValues:
    return ItemValues(*db.execute(sa.select(*_VALUES).where(item_values.c.item == id)).one())


def search(
    db: sa.Connection,
    /,
    *,
    limit: int | None = None,
    statuses: Sequence[str] = (),
    item_id_prefix: str | None = None,
    before: int | None = None,
    admitted: bool = False,
    where: sa.ColumnElement[bool] | None = None,
    **equal: str | bool | None,
) -> list[ItemRow]:
    """Return the items that match every filter, newest first. `before` is an item's `number`."""
    query = sa.select(items).order_by(items.c.number.desc()).limit(limit)
    query = query.where(*(items.c[name] == value for name, value in equal.items() if value is not None))
    if statuses:
        query = query.where(items.c.status.in_(statuses))
    if where is not None:
        query = query.where(where)
    if admitted:
        query = query.where(ADMITTED)
    if item_id_prefix:
        query = query.where(starts_with(items.c.item_id, item_id_prefix))
    if before is not None:
        query = query.where(items.c.number < before)
    return fetch(db, query)


def of_run(db: sa.Connection, run_id: str, after: int, limit: int) -> list[sa.Row[int, str]]:
    """Return the number and id of each item in one page of a run, oldest first."""
    query = sa.select(items.c.number, items.c.id).where(items.c.run_id == run_id, items.c.number > after)
    return list(db.execute(query.where(~items.c.superseded).order_by(items.c.number).limit(limit)))


def count(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(items).where(*conditions)).scalar_one()


def exist(db: sa.Connection, condition: sa.ColumnElement[bool]) -> bool:
    return bool(db.scalar(sa.select(sa.exists().where(condition))))


def unindexed(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """Keep a condition from using an index, for a query in which another condition is far more selective."""
    return sa.func.coalesce(condition, sa.false(), type_=sa.Boolean)


def with_values(db: sa.Connection, ids: Sequence[str]) -> list[tuple[ItemRow, ItemValues]]:
    """Return these items, in this order, each with its values."""
    found = {}
    for start in range(0, len(ids), 500):
        query = sa.select(items, *_VALUES).join(item_values).where(items.c.id.in_(ids[start : start + 500]))
        for row in db.execute(query):
            found[row.id] = (to_row(row), ItemValues(*row[len(_COLUMNS) :]))
    return [found[id] for id in ids if id in found]


def find(db: sa.Connection, key: str, run_id: str | None = None) -> ItemRow | None:
    """Find an item by its id, else the newest by `item_id`, preferring one that is not superseded.

    With `run_id`, an `item_id` is looked for only in that run.
    """
    if row := get(db, key):
        return row
    current = search(db, item_id=key, run_id=run_id, superseded=False, limit=1)
    return next(iter(current or search(db, item_id=key, run_id=run_id, limit=1)), None)


def ids_starting(db: sa.Connection, prefix: str, limit: int) -> list[str]:
    return list(db.scalars(sa.select(items.c.id).where(starts_with(items.c.id, prefix)).limit(limit)))


def starts_with(column: sa.Column[str], prefix: str) -> sa.ColumnElement[bool]:
    # SQLite's LIKE ignores case, and the prefix may hold wildcards.
    text = sa.literal(prefix, column.type)
    return sa.func.substr(column, 1, sa.func.length(text), type_=column.type) == text
