"""Finds the items that a run's table of results lists, and the reasons that it can be filtered by."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._ledger.reports import causes
from papayya._ledger.reports.listings import ITEM_FILTERS
from papayya._ledger.rows import item_rows, source_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.tables import items

_MAX_REASONS = 200


@dataclass(frozen=True)
class Reason:
    """The items of a run that did not work, or are held, for one cause at one step."""

    id: str
    example: ItemRow
    count: int
    steps: tuple[str, ...]
    """The numbered labels of that step."""


@dataclass(frozen=True)
class ResultFilter:
    show: str = "all"
    """One of `ITEM_FILTERS`."""
    reason: str | None = None
    """The id of a `Reason`."""
    tenant: str | None = None


def reasons_in(db: sa.Connection, run_id: str) -> list[Reason]:
    """The run's most frequent reasons. Unlike its clusters, they include the items that were dealt with."""
    keys = items.c.cause, items.c.outcome_step
    own = items.c.run_id == run_id, ~items.c.superseded, items.c.cause.is_not(None)
    query = sa.select(*keys, sa.func.min(items.c.number), sa.func.count()).where(*own).group_by(*keys)
    found: dict[str, Reason] = {}
    groups: Any = db.execute(query.order_by(sa.func.count().desc(), *keys).limit(_MAX_REASONS)).all()
    for cause, step, number, count in groups:
        id = causes.cluster_id(cause, causes.unnumbered(step or ""))
        if (before := found.get(id)) is None:
            before = Reason(id, item_rows.fetch(db, sa.select(items).filter_by(number=number))[0], 0, ())
        found[id] = Reason(id, before.example, before.count + count, (*before.steps, step or ""))
    return sorted(found.values(), key=lambda each: -each.count)


def conditions(db: sa.Connection, run_id: str, wanted: ResultFilter) -> list[sa.ColumnElement[bool]]:
    found: list[sa.ColumnElement[bool]] = [item_rows.unindexed(ITEM_FILTERS[wanted.show])]
    if wanted.tenant is not None:
        found.append(items.c.partition_key == wanted.tenant)
    if wanted.reason is not None:
        if (
            reason := next((each for each in reasons_in(db, run_id) if each.id == wanted.reason), None)
        ) is None:
            return [sa.false()]
        step = sa.func.coalesce(items.c.outcome_step, "")
        found += [items.c.cause == reason.example.cause, step.in_(reason.steps)]
    return found


def page(
    db: sa.Connection, run_id: str, wanted: ResultFilter, start: int, size: int
) -> tuple[list[str], int]:
    """The ids of a page of the matching items, in the order of their rows, and how many match in all."""
    own = items.c.run_id == run_id, ~items.c.superseded, *conditions(db, run_id, wanted)
    query = sa.select(items.c.id).select_from(source_rows.with_source).where(*own)
    ids = db.scalars(query.order_by(*source_rows.ROW_ORDER).offset(start).limit(size))
    return list(ids), item_rows.count(db, *own)
