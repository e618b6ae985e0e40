"""Sums over the items of a run, of an agent, or of the whole ledger."""

import math
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from papayya._ledger.reports.summaries import RunSummary, Tally
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import FINISHED, HAS_BAD_STEPS, SPENDING, ItemRow
from papayya._ledger.tables import items as table
from papayya._ledger.tables import runs
from papayya._util.clock import timestamp

RECENT_DAYS = 7
BARS = 48

_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 4 * 3600, 12 * 3600, 86400)
_EPOCH = "1970-01-01T00:00:00+00:00"
_LISTED = 8
_IS_OK = (table.c.status == "completed") & ~HAS_BAD_STEPS


def _count(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    """An item whose row was since edited keeps only its cost."""
    return sa.func.sum(sa.case((condition & ~table.c.superseded, 1), else_=0))


_SUMS = [
    _count(_IS_OK),
    _count((table.c.status == "completed") & HAS_BAD_STEPS),
    _count(table.c.status == "failed"),
    _count(sa.true()),
    *SPENDING,
]


@dataclass
class Bar:
    """Items that ended within a while, or belong to one tenant or agent."""

    ok: int = 0
    degraded: int = 0
    failed: int = 0
    tally: Tally = field(default_factory=Tally)

    @property
    def ran(self) -> int:
        return self.ok + self.degraded + self.failed

    @classmethod
    def of(cls, ok: Any, degraded: Any, failed: Any, count: Any, *money: Any) -> "Bar":
        return cls(
            int(ok), int(degraded), int(failed), Tally(int(count), int(degraded + failed), *map(int, money))
        )

    @classmethod
    def of_run(cls, summary: RunSummary) -> "Bar":
        ok, degraded, failed = (summary.counts.get(key, 0) for key in ("completed", "degraded", "failed"))
        return cls(ok, degraded, failed, summary.total)

    def __add__(self, other: "Bar") -> "Bar":
        return Bar(
            self.ok + other.ok,
            self.degraded + other.degraded,
            self.failed + other.failed,
            Tally.of([self.tally, other.tally]),
        )


@dataclass(frozen=True)
class Figures:
    total: Bar
    start: float
    step: int
    bars: list[Bar]
    tenants: list[tuple[str | None, Bar]]
    """The dearest."""
    tenant_count: int
    dearest: list[ItemRow]
    unstarted: int
    """Rows that the callers of recent runs have yet to reach."""


def figures(db: sa.Connection, run: str | None, agent: str | None) -> Figures:
    """Of a run, or else of the last days."""
    since = timestamp(time.time() - RECENT_DAYS * 86400)
    recent = table.c.updated_at >= since
    scope = [recent if run is None else table.c.run_id == run, *([table.c.agent == agent] if agent else [])]
    finished_at = sa.case((table.c.status.in_(FINISHED), table.c.updated_at))
    by_tenant = sa.select(table.c.partition_key, sa.func.min(finished_at), sa.func.max(finished_at), *_SUMS)
    found: Any = db.execute(by_tenant.where(*scope).group_by(table.c.partition_key)).all()
    tenants = sorted(((row[0], Bar.of(*row[3:])) for row in found), key=lambda pair: -pair[1].tally.nanos)
    moments = [_seconds(text) for row in found for text in row[1:3] if text]
    start, step, bars = _bars(db, scope, min(moments), max(moments)) if moments else (0.0, 1, [])
    costly = sa.select(table.c.id).where(*scope, table.c.cost_nanos > 0).order_by(table.c.cost_nanos.desc())
    dearest = [row for id in db.scalars(costly.limit(_LISTED)).all() if (row := item_rows.get(db, id))]
    named = tenants[:_LISTED] if any(name for name, _ in tenants) else []
    total, unstarted = sum((bar for _, bar in tenants), Bar()), 0 if run else _unstarted(db, since, agent)
    return Figures(total, start, step, bars, named, len(tenants), dearest, unstarted)


def _unstarted(db: sa.Connection, since: str, agent: str | None) -> int:
    begun = sa.select(sa.func.count()).where(table.c.run_id == runs.c.id, ~table.c.superseded)
    query = sa.select(runs.c.planned - begun.scalar_subquery()).where(
        runs.c.planned.is_not(None), ~runs.c.exhausted, runs.c.created_at >= since
    )
    return sum(max(left, 0) for left in db.scalars(query.where(runs.c.agent == agent) if agent else query))


def _bars(db: sa.Connection, scope: list[Any], first: float, last: float) -> tuple[float, int, list[Bar]]:
    least = (last - first) / (BARS - 2)
    step = next((each for each in _STEPS if each >= least), 86400 * math.ceil(least / 86400))
    # Times are text of a fixed width, so a prefix is the second, minute, hour or day on either database.
    length: Any = sa.literal_column(
        str(19 if step < 60 else 16 if step < 3600 else 13 if step < 86400 else 10)
    )
    moment = sa.func.substr(table.c.updated_at, sa.literal_column("1"), length)
    query = (
        sa.select(moment, *_SUMS)
        .where(*scope, item_rows.unindexed(table.c.status.in_(FINISHED)))
        .group_by(moment)
    )
    start, bars = first // step * step, [Bar() for _ in range(BARS)]
    found: Any = db.execute(query)
    for text, *amounts in found:
        at = min(max(int((_seconds(text + _EPOCH[len(text) :]) - start) // step), 0), BARS - 1)
        bars[at] += Bar.of(*amounts)
    return start, step, bars[: max(int((last - start) // step) + 1, 12)]


def by_agent(db: sa.Connection) -> dict[str, tuple[str, Bar]]:
    """Each agent's latest activity, and its sums."""
    query = sa.select(table.c.agent, sa.func.max(table.c.updated_at), *_SUMS)
    found: Any = db.execute(query.group_by(table.c.agent))
    return {name: (latest, Bar.of(*amounts)) for name, latest, *amounts in found}


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
