"""The pages of what waits for a person."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import APPROVAL, CAP
from papayya._ledger.commands import decisions
from papayya._ledger.reports import summaries, triage
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import approval_rows, item_rows
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import PAUSED
from papayya._ledger.tables import items as table
from papayya._ledger.tables import runs as runs_table
from papayya._serialization import values
from papayya.client._queries import blocked_work
from papayya.dashboard.page_request import PageRequest

SHOWN = 50

_ASKING = Slice(has_open_calls=True)
_PAUSED_RUNS = sa.select(runs_table.c.id).where(PAUSED)


@dataclass(frozen=True, kw_only=True)
class OpenCall:
    """A tool call that waits for a person."""

    row: ItemRow
    request: Approval
    message: Any
    """What the agent was asked."""
    objection: str | None
    """Why it cannot be approved now."""
    refusal: str | None
    """Why the tool refused its latest edit."""


def size(db: sa.Connection) -> int:
    """Items that wait for approval, other clusters, paused runs, and whatever else cannot move."""
    others = sa.select(sa.func.count(table.c.cluster.distinct())).where(
        *Slice(kind="all").conditions, *(table.c.fence.is_distinct_from(each) for each in (APPROVAL, CAP))
    )
    return (
        triage.total(db, _ASKING)
        + (db.scalar(others) or 0)
        + len(db.execute(_PAUSED_RUNS).all())
        + len(blocked_work.find(db))
    )


async def page(asking: PageRequest) -> dict[str, Any]:
    rows = await asking.read(triage.page, _ASKING, before=asking.number("before"), limit=SHOWN + 1)
    paused = [await asking.sum(summaries.summary, id) for id in await asking.read(_paused_runs)]
    clusters = [
        each
        for kind in ("quarantine", "paused", "dlq")
        for each in await asking.sum(triage.clusters, Slice(kind=kind), SHOWN)
    ]
    return {
        "approvals": await asking.read(open_calls, [row.id for row in rows[:SHOWN]]),
        "holdups": (await asking.sum(blocked_work.find))[:SHOWN],
        "approval_count": await asking.read(triage.total, _ASKING),
        "older": rows[SHOWN - 1].number if len(rows) > SHOWN else None,
        "paused": [each for each in paused if each and each.status not in summaries.FINISHED],
        "clusters": [each for each in clusters if each.example.fence != CAP],  # Their runs are shown instead.
    }


async def cluster(asking: PageRequest) -> dict[str, Any]:
    members = Slice(cluster=asking["id"] or "none", kind="all")
    found = await asking.read(triage.page, members, before=asking.number("before"), limit=SHOWN + 1)
    return {
        "clusters": await asking.sum(triage.clusters, members, 1),
        "items": found[:SHOWN],
        "older": found[SHOWN - 1].number if len(found) > SHOWN else None,
        "id": asking["id"],
    }


def _paused_runs(db: sa.Connection) -> list[str]:
    return list(db.scalars(_PAUSED_RUNS.order_by(runs_table.c.created_at.desc()).limit(SHOWN)))


def open_calls(db: sa.Connection, ids: list[str]) -> list[OpenCall]:
    calls = []
    for row, stored in item_rows.with_values(db, ids):
        if row.approvals:
            input = values.loads(stored.input)
            calls += [
                OpenCall(
                    row=row,
                    request=request,
                    message=input.get("message") if isinstance(input, dict) else input,
                    objection=approval_rows.why_not_approvable(row),
                    refusal=decisions.refusal_of_edit(db, row.id, request),
                )
                for request in approval_rows.pending(db, row.id)
            ]
    return calls
