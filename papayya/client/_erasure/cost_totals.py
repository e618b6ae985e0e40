"""Keeps what erased items cost, in rows of `papayya_items` that say nothing else.

Every total and cap is a sum over that table, so each stays right. Such a row is superseded, which means that
its cost counts although it is no item of its run.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items
from papayya._serialization import digests
from papayya._statuses import ItemStatus

ERASED = "erased"
"""The `reason` and the `error_code` of a row that is left by an erasure."""
IS_ERASED = items.c.error_code.is_not_distinct_from(ERASED)

_AMOUNTS = ("cost_nanos", "child_nanos", "tokens", "child_tokens", "unpriced_steps")


def add_to_run(db: sa.Connection, run: RunRow, rows: Iterable[ItemRow]) -> None:
    """Add the costs of deleted items to one row in their run."""
    _add(
        db,
        _blank(f"{ERASED}-{digests.digest([run.id, run.created_at])}", run.id, run.agent, run.created_at),
        rows,
    )


def add_to_agents(db: sa.Connection, rows: Iterable[ItemRow]) -> None:
    """Add the costs of deleted items that leave no run behind to one row for each agent and day."""
    by_day: dict[tuple[str, str], list[ItemRow]] = {}
    for row in rows:
        by_day.setdefault((row.agent, row.updated_at[:10]), []).append(row)
    for (agent, day), of_day in sorted(by_day.items()):
        id = f"{ERASED}-{digests.digest([agent, day])}"
        _add(db, _blank(id, id, agent, f"{day}T00:00:00.000000+00:00"), of_day)


def leave_blank(db: sa.Connection, row: ItemRow, run: RunRow) -> None:
    """Put an empty, cancelled item in a deleted one's place, so that nothing adds it to its run again."""
    place = ("parent_id", "root_id", "submitted", "superseded", *_AMOUNTS)
    blank = vars(_blank(row.id, run.id, row.agent, run.created_at))
    item_rows.create(db, ItemRow(**blank | {name: getattr(row, name) for name in place}), None)


def _blank(id: str, run_id: str, agent: str, time: str) -> ItemRow:
    return ItemRow(
        id=id,
        run_id=run_id,
        agent=agent,
        status=ItemStatus.CANCELLED,
        reason=ERASED,
        error_code=ERASED,
        superseded=True,
        created_at=time,
        updated_at=time,
    )


def _add(db: sa.Connection, total: ItemRow, rows: Iterable[ItemRow]) -> None:
    listed = list(rows)
    amounts = {name: sum(getattr(row, name) for row in listed) for name in _AMOUNTS}
    if any(amounts.values()):
        item_rows.create(db, total, None)
        sums = {name: items.c[name] + amount for name, amount in amounts.items()}
        db.execute(items.update().filter_by(id=total.id).values(sums))
