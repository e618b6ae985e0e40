"""Records steps, and keeps their item's totals up to date."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._ledger.hot_statement import HotStatement
from papayya._ledger.rows import item_rows, reply_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.tables import items, steps
from papayya._statuses import Outcome


@dataclass(frozen=True, kw_only=True)
class StepRow:
    """One execution of a step."""

    label: str
    execution: str
    """It tells the executions of one label apart. Saving the same execution again replaces it."""
    outcome: Outcome | None
    """The outcome as it counts for the item, or `None` for a step that has only started."""
    reason: str | None
    model: str | None
    tokens: int
    cost_nanos: int | None
    """The cost, or `None` if any of it is unknown."""
    entry: str
    """The whole `TaskEntry`, encoded."""
    item_id: str | None
    known_nanos: int = 0
    """The part of the cost that is known, if `cost_nanos` is `None`."""
    is_receipt: bool = False
    """The row has the cost of one model request of a step that has not ended. It is no step itself."""
    replaces: Sequence[str] = ()
    """The labels of the receipts whose costs this step includes."""
    unpriced_reason: str | None = None
    """Why a budget cannot count the step, if its unknown cost is to pause the work."""
    replies: Sequence[reply_rows.ReplyRow] = ()
    """What models answered in the step's last try, to be kept for later runs."""
    new_at: int | None = None
    """A `last_position` of the item at which it is known to have no row with this label."""


_COUNTERS = {Outcome.FAILED: "failed_steps", Outcome.DEGRADED: "degraded_steps"}
"""The item's counter for each bad outcome, worst first."""
_SAME_LABEL = (
    sa.select(steps.c.position, steps.c.execution, steps.c.outcome)
    .where(steps.c.item == sa.bindparam("key"), steps.c.label == sa.bindparam("name"))
    .order_by(steps.c.position)
)
_OF_LABEL = steps.c.item == sa.bindparam("key"), steps.c.label == sa.bindparam("name")
_SAME_RECEIPT = sa.select(steps.c.position).where(*_OF_LABEL, steps.c.execution == sa.bindparam("id"))
_DELETE_RECEIPTS = steps.delete().where(*_OF_LABEL).returning(steps.c.tokens, steps.c.cost_nanos)
_STORED = [each.name for each in dataclasses.fields(StepRow) if each.name in steps.c]
_INSERT = HotStatement(steps.insert())
_UPDATE = steps.update().where(steps.c.item == sa.bindparam("key"), steps.c.position == sa.bindparam("at"))


def save(db: sa.Connection, row: ItemRow, step: StepRow, **changes: Any) -> ItemRow:
    """Store a step of a locked item, and return the item with its new totals."""
    fields = {name: getattr(step, name) for name in _STORED}
    if step.is_receipt:
        return _save_receipt(db, row, step, fields, changes)
    is_new = step.new_at == row.last_position
    earlier = [] if is_new else db.execute(_SAME_LABEL, {"key": row.id, "name": step.label}).all()
    same = next((found for found in earlier if found.execution == step.execution), None)
    if same is not None and same.outcome is not None:
        return row if step.outcome is None else _amend(db, row, step, same.position, same.outcome)
    position = row.last_position + 1
    if same is None:
        _INSERT.run(db, {"item": row.id, "position": position, **fields})
    else:
        db.execute(_UPDATE, {"key": row.id, "at": same.position, "position": position, **fields})
    if step.outcome is not None and any(found.outcome for found in earlier):
        reply_rows.forget(db, row.id, step.label)
    if step.replies:
        reply_rows.add(db, row, step.label, step.replies)
    if row.item_id is None and step.item_id is not None:
        changes["item_id"] = step.item_id
    if step.outcome is not None:
        # Only a label's latest execution counts for the outcome, but every execution counts for the cost.
        replaced = next((found.outcome for found in reversed(earlier) if found.outcome), None)
        for outcome, counter in _COUNTERS.items():
            changes[counter] = getattr(row, counter) + (step.outcome == outcome) - (replaced == outcome)
        deleted = (db.execute(_DELETE_RECEIPTS, {"key": row.id, "name": label}) for label in step.replaces)
        receipts = [tuple(each) for of_label in deleted for each in of_label]
        changes.update(_totals(row, step, receipts), step_count=row.step_count + 1)
        if replaced not in (None, Outcome.OK):
            changes.update(_worst(db, row.id))
        elif step.outcome not in (Outcome.OK, row.step_outcome) and not row.failed_steps:
            changes.update(outcome_reason=step.reason, outcome_step=step.label)
    return _update_totals(db, row, last_position=position, **changes)


def _save_receipt(
    db: sa.Connection, row: ItemRow, step: StepRow, fields: dict[str, Any], changes: dict[str, Any]
) -> ItemRow:
    same = {"key": row.id, "name": step.label, "id": step.execution}
    if step.new_at != row.last_position and (position := db.scalar(_SAME_RECEIPT, same)) is not None:
        db.execute(_UPDATE, {"key": row.id, "at": position, "entry": step.entry})
        return row
    _INSERT.run(db, {"item": row.id, "position": row.last_position + 1, **fields})
    return _update_totals(db, row, last_position=row.last_position + 1, **changes, **_totals(row, step, []))


def _update_totals(db: sa.Connection, row: ItemRow, **changes: Any) -> ItemRow:
    """Write a locked item's new totals, and add the same amounts to those of its ancestors."""
    changed, parent_id = item_rows.update(db, row, **changes), row.parent_id
    nanos, tokens = changed.cost_nanos - row.cost_nanos, changed.tokens - row.tokens
    unpriced = changed.unpriced_steps - row.unpriced_steps
    while parent_id is not None and (nanos or tokens or unpriced):
        added = {"cost_nanos": nanos, "child_nanos": nanos, "tokens": tokens, "child_tokens": tokens}
        sums = {
            name: items.c[name] + amount for name, amount in (added | {"unpriced_steps": unpriced}).items()
        }
        parent_id = db.scalar(
            items.update().filter_by(id=parent_id).values(sums).returning(items.c.parent_id)
        )
    return changed


def _totals(row: ItemRow, step: StepRow, receipts: list[tuple[Any, ...]]) -> dict[str, int]:
    """The item's totals with this step, and without the tokens and costs of the receipts that it replaces."""
    nanos = step.known_nanos if step.cost_nanos is None else step.cost_nanos
    return {
        "tokens": row.tokens + step.tokens - sum(tokens for tokens, _ in receipts),
        "cost_nanos": row.cost_nanos + nanos - sum(cost or 0 for _, cost in receipts),
        "unpriced_steps": row.unpriced_steps
        + (step.cost_nanos is None)
        - sum(c is None for _, c in receipts),
    }


def _amend(db: sa.Connection, row: ItemRow, step: StepRow, position: int, outcome_before: Outcome) -> ItemRow:
    """Replace the entry of an execution that has already ended. Its cost is not counted again."""
    db.execute(_UPDATE, {"key": row.id, "at": position, "entry": step.entry, "outcome": step.outcome})
    if outcome_before == Outcome.OK or step.outcome != Outcome.OK:
        return row
    counter = _COUNTERS[outcome_before]
    return item_rows.update(db, row, **{counter: getattr(row, counter) - 1}, **_worst(db, row.id))


def _worst(db: sa.Connection, id: str) -> dict[str, Any]:
    """Find the reason and label of the first step that has the worst outcome."""
    query = sa.select(steps.c.label, steps.c.outcome, steps.c.reason).order_by(steps.c.position)
    latest = {step.label: step for step in db.execute(query.where(steps.c.item == id)) if step.outcome}
    bad = (s for outcome in _COUNTERS for s in latest.values() if s.outcome == outcome)
    worst = next(bad, None)
    return {"outcome_reason": worst and worst.reason, "outcome_step": worst and worst.label}


def entries(db: sa.Connection, id: str) -> list[str]:
    """Return the item's encoded entries, in execution order."""
    return list(db.scalars(sa.select(steps.c.entry).where(steps.c.item == id).order_by(steps.c.position)))


def ended_after(db: sa.Connection, id: str, position: int, limit: int | None = None) -> list[tuple[int, str]]:
    """Return the position and encoded entry of each ended step after a position."""
    later = steps.c.item == id, steps.c.position > position, steps.c.outcome.is_not(None)
    query = sa.select(steps.c.position, steps.c.entry).where(*later).order_by(steps.c.position).limit(limit)
    return [(position, entry) for position, entry in db.execute(query)]


def unpriced(db: sa.Connection, id: str) -> list[tuple[int, str]]:
    """Return the position and encoded entry of each step that has no cost."""
    query = sa.select(steps.c.position, steps.c.entry).where(steps.c.item == id, steps.c.cost_nanos.is_(None))
    return [(position, entry) for position, entry in db.execute(query)]


def price(db: sa.Connection, row: ItemRow, position: int, step: StepRow, added_nanos: int) -> ItemRow:
    """Record the cost of those calls of a locked item's step that could not be priced before."""
    db.execute(_UPDATE, {"key": row.id, "at": position, "entry": step.entry, "cost_nanos": step.cost_nanos})
    unpriced = row.unpriced_steps - (step.cost_nanos is not None)
    return _update_totals(db, row, cost_nanos=row.cost_nanos + added_nanos, unpriced_steps=unpriced)
