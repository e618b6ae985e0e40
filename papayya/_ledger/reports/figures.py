"""Totals and charts over the items of a run, of an agent, or of the whole ledger."""

import math
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from papayya._ledger.reports.listings import ITEM_FILTERS
from papayya._ledger.reports.summaries import RunSummary, Tally
from papayya._ledger.rows import item_rows
from papayya._ledger.tables import items, runs
from papayya._statuses import FINISHED
from papayya._util.clock import timestamp

RECENT_DAYS = 7
"""How far back the figures go, unless they are of one run."""

_MAX_BARS, _MIN_BARS = 48, 12
_BAR_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 4 * 3600, 12 * 3600, 86400)
_EPOCH = "1970-01-01T00:00:00+00:00"
_LISTED = 8
_IS_FINISHED = items.c.status.in_(FINISHED)
# The arguments of `Totals.of`. An item whose input was since edited is not counted, but its cost is.
_COUNTS = [
    sa.func.sum(sa.case((ITEM_FILTERS[name] & ~items.c.superseded, 1), else_=0))
    for name in ("worked", "degraded", "failed", "all")
]


@dataclass
class Totals:
    """The outcomes and cost of a group of items, such as a tenant's or those in one bar of a chart."""

    ok: int = 0
    degraded: int = 0
    failed: int = 0
    tally: Tally = field(default_factory=Tally)

    @property
    def ran(self) -> int:
        return self.ok + self.degraded + self.failed

    @classmethod
    def of(cls, *sums: Any) -> "Totals":
        ok, degraded, failed, count, *spending = map(int, sums)
        return cls(ok, degraded, failed, Tally(count, degraded + failed, *spending))

    @classmethod
    def of_run(cls, summary: RunSummary) -> "Totals":
        ok, degraded, failed = (summary.counts.get(key, 0) for key in ("completed", "degraded", "failed"))
        return cls(ok, degraded, failed, summary.total)

    def __add__(self, other: "Totals") -> "Totals":
        tally = Tally.of([self.tally, other.tally])
        return Totals(self.ok + other.ok, self.degraded + other.degraded, self.failed + other.failed, tally)


@dataclass(frozen=True)
class Figures:
    """What a page's tiles, charts and cost tables show."""

    total: Totals
    start: float
    """When the first bar begins, in seconds since the epoch."""
    bar_seconds: int
    bars: list[Totals]
    """The finished items, grouped by when they finished."""
    tenants: list[tuple[str | None, Totals]]
    """The most expensive tenants. It is empty if no item has a tenant."""
    tenant_count: int
    most_expensive: list[item_rows.ItemRow]
    unstarted: int
    """How many inputs the callers of recent runs have not reached yet. These have no item."""


def figures(db: sa.Connection, run_id: str | None, agent: str | None) -> Figures:
    """The figures of one run or, without a `run_id`, of the last `RECENT_DAYS` days."""
    since = _start_of_recent_days()
    scope, sums = _scope(run_id, agent, since)
    finished_at = sa.case((_IS_FINISHED, items.c.updated_at))
    query = sa.select(items.c.partition_key, sa.func.min(finished_at), sa.func.max(finished_at), *sums)
    found: Any = db.execute(query.where(*scope).group_by(items.c.partition_key)).all()
    tenants = sorted(((row[0], Totals.of(*row[3:])) for row in found), key=_most_expensive_first)
    moments = [_seconds(text) for row in found for text in row[1:3] if text]
    start, bar_seconds, bars = _bars(db, scope, sums, min(moments), max(moments)) if moments else (0.0, 1, [])
    costly = sa.select(items.c.id).where(*scope, items.c.cost_nanos > 0).order_by(items.c.cost_nanos.desc())
    expensive = [row for id in db.scalars(costly.limit(_LISTED)).all() if (row := item_rows.get(db, id))]
    named = tenants[:_LISTED] if any(name for name, _ in tenants) else []
    total = sum((totals for _, totals in tenants), Totals())
    unstarted = 0 if run_id else _unstarted(db, since, agent)
    return Figures(total, start, bar_seconds, bars, named, len(tenants), expensive, unstarted)


def by_tenant(
    db: sa.Connection, run_id: str | None, agent: str | None, is_recent: bool
) -> list[tuple[str | None, Totals]]:
    """Every tenant of a run or else of the ledger, with its totals. The most expensive comes first."""
    scope, sums = _scope(run_id, agent, _start_of_recent_days() if is_recent else _EPOCH)
    query = sa.select(items.c.partition_key, *sums).where(*scope).group_by(items.c.partition_key)
    found: Any = db.execute(query)
    return sorted(((name, Totals.of(*amounts)) for name, *amounts in found), key=_most_expensive_first)


def by_agent(db: sa.Connection) -> dict[str, tuple[str, Totals]]:
    """For each agent, when one of its items last changed, and its totals."""
    query = sa.select(items.c.agent, sa.func.max(items.c.updated_at), *_COUNTS, *item_rows.OWN_SPENDING)
    found: Any = db.execute(query.group_by(items.c.agent))
    return {name: (latest, Totals.of(*sums)) for name, latest, *sums in found}


def _start_of_recent_days() -> str:
    return timestamp(time.time() - RECENT_DAYS * 86400)


def _scope(run_id: str | None, agent: str | None, since: str) -> tuple[list[Any], list[Any]]:
    """The conditions on the items that are counted, and the arguments of `Totals.of` for them."""
    scope = [items.c.updated_at >= since if run_id is None else items.c.run_id == run_id]
    scope += [items.c.agent == agent] if agent else []
    return scope, _COUNTS + (item_rows.OWN_SPENDING if run_id is None else item_rows.SPENDING)


def _most_expensive_first(tenant: tuple[str | None, Totals]) -> tuple[int, bool, str]:
    name, totals = tenant
    return -totals.tally.nanos, name is None, name or ""


def _unstarted(db: sa.Connection, since: str, agent: str | None) -> int:
    begun = sa.select(sa.func.count()).where(items.c.run_id == runs.c.id, ~items.c.superseded)
    query = sa.select(runs.c.planned - begun.scalar_subquery()).where(
        runs.c.planned.is_not(None), ~runs.c.exhausted, runs.c.created_at >= since
    )
    return sum(max(left, 0) for left in db.scalars(query.where(runs.c.agent == agent) if agent else query))


def _bars(
    db: sa.Connection, scope: list[Any], columns: list[Any], first: float, last: float
) -> tuple[float, int, list[Totals]]:
    """Group the finished items by time. Returns when the first bar begins, a bar's seconds, and the bars."""
    least = (last - first) / (_MAX_BARS - 2)
    width = next((each for each in _BAR_SECONDS if each >= least), 86400 * math.ceil(least / 86400))
    # Times are text of a fixed length, so a prefix is the second, minute, hour or day on either database.
    length = 19 if width < 60 else 16 if width < 3600 else 13 if width < 86400 else 10
    moment = sa.func.substr(items.c.updated_at, sa.literal_column("1"), sa.literal_column(str(length)))
    query = sa.select(moment, *columns).where(*scope, item_rows.unindexed(_IS_FINISHED)).group_by(moment)
    start, bars = first // width * width, [Totals() for _ in range(_MAX_BARS)]
    found: Any = db.execute(query)
    for prefix, *sums in found:
        index = int((_seconds(prefix + _EPOCH[length:]) - start) // width)
        bars[min(max(index, 0), _MAX_BARS - 1)] += Totals.of(*sums)
    return start, width, bars[: max(int((last - start) // width) + 1, _MIN_BARS)]


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
