"""Creates, changes and finds the rows of items."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from papayya import _statuses
from papayya._fences import NANOS, Fence
from papayya._ledger.reports import causes
from papayya._ledger.tables import insert_new, item_values, items
from papayya._statuses import ACTIVE, FINISHED, ITEM_TRANSITIONS, RAN_TO_END, ItemStatus, Outcome
from papayya._util.clock import timestamp
from papayya.errors import UnknownItem, WrongState

DETACHED = "detached"
"""The stored `pause_reason` of an item whose caller has gone."""
ADMITTED = items.c.queue_position.is_(None)
HAS_BAD_STEPS = items.c.degraded_steps + items.c.failed_steps > sa.literal_column("0")


class IllegalTransition(RuntimeError):
    """Code tried a change of status that `ITEM_TRANSITIONS` does not allow. This is always a bug."""


@dataclasses.dataclass(kw_only=True)
class ItemRow:
    """An item without its values and steps. Never change one in place: it is unfrozen only for speed."""

    number: int = 0
    id: str
    run_id: str
    agent: str
    agent_version: str | None = None
    item_id: str | None = None
    partition_key: str | None = None
    parent_run_id: str | None = None
    metadata: str | None = None
    model: str | None = None
    max_steps: int | None = None
    budget_nanos: int | None = None
    """The item's own budget, which overrides its agent's."""
    task_queue: str | None = None
    """The shared queue of the item's workflow, or `None` for an item that runs without Temporal."""
    submitted: bool = False
    direct: bool = False
    """The item was called by hand or by an evaluation, so the rate fence neither counts nor pauses it."""
    queue_position: int | None = None
    """The item's place among its tenant's items, until its run admits it."""
    call_style: str | None = None
    """How a worker passes the input to the agent, or `None` if no worker can rebuild the call."""
    input_fingerprint: str | None = None
    status: ItemStatus = ItemStatus.RUNNING
    reason: str | None = None
    pause_reason: str | None = None
    fence: Fence | None = None
    """What paused the item, or what it is waiting for."""
    error_code: str | None = None
    cluster: str | None = None
    """An id that is shared by the items that need a person for the same cause."""
    cause: str | None = None
    dlq_disposition: _statuses.Disposition | None = None
    replayed_from: str | None = None
    replayed_by: str | None = None
    replay_root: str | None = None
    """For a replay, the original item, however many replays lie between."""
    reuse_before: int = 0
    """A replay may reuse its source's steps before this position."""
    callback_url: str | None = None
    callback_status: str | None = None
    quarantine_disposition: _statuses.QuarantineDisposition | None = None
    superseded: bool = False
    """The item's input row was edited or removed, so its run no longer counts the item."""
    wake_at: float | None = None
    host_id: str | None = None
    epoch: int = 0
    """It rises with each claim. Every write by a host checks it."""
    revision: int = 1
    """It rises with each change of status or host, so that the workflow can recognise a stale report."""
    crashes: int = 0
    """How many hosts have died while running the item, since it last recorded a step."""
    active_ms: int = 0
    last_position: int = 0
    step_count: int = 0
    degraded_steps: int = 0
    failed_steps: int = 0
    outcome_reason: str | None = None
    outcome_step: str | None = None
    tokens: int = 0
    cost_nanos: int = 0
    unpriced_steps: int = 0
    created_at: str = dataclasses.field(default_factory=timestamp)
    updated_at: str = dataclasses.field(default_factory=timestamp)
    approvals: str | None = None
    """A short JSON list of the open requests for approval, for the item's workflow to show."""

    @property
    def awaits_admission(self) -> bool:
        """Whether the item still waits for its run to admit it. Until then it has no workflow."""
        return self.queue_position is not None

    @property
    def error_type(self) -> str | None:
        """The name of the exception's class, for a failed item. Its reason is stored as `Type: message`."""
        return self.reason.partition(":")[0] if self.reason and self.status == ItemStatus.FAILED else None

    @property
    def step_outcome(self) -> Outcome:
        """The worst outcome among the latest executions of the item's steps."""
        if self.failed_steps:
            return Outcome.FAILED
        return Outcome.DEGRADED if self.degraded_steps else Outcome.OK

    @property
    def outcome(self) -> Outcome:
        return Outcome.FAILED if self.status == ItemStatus.FAILED else self.step_outcome

    @property
    def worked(self) -> bool:
        return self.status == ItemStatus.COMPLETED and self.outcome == Outcome.OK

    @property
    def cost_usd(self) -> float | None:
        return dollars(self.cost_nanos, self.unpriced_steps)

    @property
    def blamed_step(self) -> str | None:
        """The label, without its number, of the step that the item's reason comes from."""
        if self.outcome_step is None or self.status not in RAN_TO_END:
            return None
        from_step = self.reason is None or self.reason[:100] == (self.outcome_reason or "")[:100]
        return causes.unnumbered(self.outcome_step) if from_step or self._has_root_cause else None

    @property
    def full_reason(self) -> str | None:
        """Why the item needs a person. A bad reply comes before the exception that it led to."""
        if self._has_root_cause and self.reason not in (None, self.outcome_reason):
            return f"{self.outcome_reason}, and then {self.reason}"
        return self.reason or self.outcome_reason

    @property
    def _has_root_cause(self) -> bool:
        is_failed = self.status == ItemStatus.FAILED and self.outcome_reason is not None
        return is_failed and self.cause == causes.fold(self.outcome_reason or "", self.item_id)

    @property
    def replay_style(self) -> str | None:
        """How a worker would pass the input to a replay. An element of a `map` is passed as it is."""
        return self.call_style or ("element" if self.run_id != self.id and not self.direct else None)

    @property
    def detached(self) -> bool:
        """Whether the item is paused only because its caller has gone."""
        return self.status == ItemStatus.PAUSED and self.pause_reason == DETACHED

    @property
    def offered(self) -> bool:
        """Whether a worker that has the agent may claim the item now."""
        partly_decided = self.fence == Fence.APPROVAL and self.wake_at is not None
        left_to_workers = self.detached and self.call_style is not None
        return self.status == ItemStatus.QUEUED or partly_decided or left_to_workers


@dataclasses.dataclass(frozen=True)
class ItemValues:
    """An item's input and output as encoded text, and its error."""

    input: str | None = None
    output: str | None = None
    error: str | None = None
    traceback: str | None = None


def dollars(nanos: int, unpriced_steps: int) -> float | None:
    """Convert the priced part of a cost. A cost that is wholly unknown is `None`, never zero."""
    return None if unpriced_steps and not nanos else nanos / NANOS


_COLUMNS = [sys.intern(str.__str__(column.key)) for column in items.c]
"""The names are interned because Python matches other keyword arguments slowly, and for every row."""
SPENDING = [sa.func.sum(items.c[name]) for name in ("cost_nanos", "unpriced_steps", "tokens")]
LEFT_TO_WORKERS = (items.c.pause_reason == DETACHED) & items.c.call_style.is_not(None)
"""Selects the items whose caller has gone, and that a worker with the agent may claim."""
HAS_REPLAY_STYLE = items.c.call_style.is_not(None) | ((items.c.run_id != items.c.id) & ~items.c.direct)
"""Selects the items whose `ItemRow.replay_style` is not `None`."""
_GET = sa.select(items).where(items.c.id == sa.bindparam("key"))
_LOCK = _GET.with_for_update(key_share=True)
_UPDATE = items.update().where(items.c.id == sa.bindparam("key"))
_VALUES = [item_values.c[field.name] for field in dataclasses.fields(ItemValues)]
_INSERT_VALUES = item_values.insert()
_UPDATE_VALUES = item_values.update().where(item_values.c.item == sa.bindparam("key"))


def to_row(found: sa.Row[*tuple[Any, ...]]) -> ItemRow:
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
    found = db.execute(_LOCK, {"key": id}).first()
    return to_row(found) if found else None


def create(db: sa.Connection, row: ItemRow, input: str | None) -> bool:
    """Store a new item. Returns False if its id is taken."""
    if not db.execute(insert_new(db, items), fields_of(row)).rowcount:
        return False
    db.execute(_INSERT_VALUES, {"item": row.id, "input": input})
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
    db.execute(_UPDATE, {"key": row.id, **fields})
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
        changes["approvals"] = None
    if status == ItemStatus.QUARANTINE:
        changes["quarantine_disposition"] = None
    if status not in (*ACTIVE, ItemStatus.CANCELLED):
        changes.update(_cluster_fields(ItemRow(**{**vars(row), **changes})))
    return update(db, row, **changes)


def cancel(db: sa.Connection, row: ItemRow, reason: str, **fields: Any) -> ItemRow:
    return change_status(db, row, ItemStatus.CANCELLED, reason, queue_position=None, **fields)


def raise_revision_above(db: sa.Connection, id: str, revision: int) -> ItemRow:
    """Raise the item's revision above its workflow's, so that the workflow follows a restored ledger."""
    row = lock(db, id)
    return update(db, row, revision=max(row.revision, revision) + 1)


def _cluster_fields(row: ItemRow) -> dict[str, str]:
    """Work out the cause and cluster of an item, if it needs a person."""
    if row.dlq_disposition or (row.worked):
        return {}
    cause = causes.fold(row.cause or row.reason or row.outcome_reason or row.outcome, row.item_id)
    # Whatever exceptions a root cause leads to, the items belong together.
    code, step = (
        (None, causes.unnumbered(row.outcome_step or "")) if row.cause else (row.error_code, row.blamed_step)
    )
    traits = (row.agent, row.status, row.fence, code, step, cause)
    return {"cause": cause, "cluster": causes.cluster_id(*traits)}


def set_result(db: sa.Connection, id: str, result: ItemValues) -> None:
    fields = {"output": result.output, "error": result.error, "traceback": result.traceback}
    db.execute(_UPDATE_VALUES, {"key": id, **fields})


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
    **equal: str | bool | None,
) -> list[ItemRow]:
    """Return the items that match every filter, newest first. `before` is an item's `number`."""
    query = sa.select(items).order_by(items.c.number.desc()).limit(limit)
    query = query.where(*(items.c[name] == value for name, value in equal.items() if value is not None))
    if statuses:
        query = query.where(items.c.status.in_(statuses))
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
