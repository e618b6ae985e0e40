"""Records runs, and sums up their items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya.clock import timestamp
from papayya.db.items import DETACHED, ItemRow, dollars, starts_with, to_row
from papayya.db.tables import items, runs, steps
from papayya.errors import PapayyaAPIError


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    id: str
    agent: str
    name: str | None
    created_at: str
    status: str
    counts: dict[str, int]
    """Items by status, with `degraded` taken out of `completed`, and `detached` out of `paused`."""
    costs: dict[str, float | None]
    """Dollars, by the same keys and `superseded`."""
    tokens: int
    cost_usd: float | None
    cost_priced: bool


def begin(db: sa.Connection, id: str, agent: str, name: str | None) -> bool:
    """Create the run or reopen it. True if it is new."""
    found = db.execute(sa.select(runs.c.agent).where(runs.c.id == id)).first()
    unfinished = {"exhausted": False, "delivered": False}
    if found is None:
        run = {"id": id, "agent": agent, "name": name, "created_at": timestamp(), **unfinished}
        db.execute(runs.insert(), run)
    elif found.agent != agent:
        raise PapayyaAPIError(409, f"Run {id!r} belongs to agent {found.agent!r}. Use a new run id.")
    else:
        db.execute(runs.update().where(runs.c.id == id), unfinished)
    return found is None


def end(db: sa.Connection, id: str, superseded: Sequence[str]) -> None:
    """Note that every element has had its turn."""
    db.execute(runs.update().where(runs.c.id == id), {"exhausted": True})
    db.execute(items.update().where(items.c.run_id == id, items.c.superseded), {"superseded": False})
    for item in superseded:
        db.execute(items.update().where(items.c.id == item), {"superseded": True})


def latest(db: sa.Connection, agent: str, name: str) -> tuple[str | None, bool]:
    """The id of the latest run with this name, and whether its caller has seen it complete."""
    query = sa.select(runs.c.id, runs.c.delivered).where(runs.c.agent == agent, runs.c.name == name)
    found = db.execute(query.order_by(runs.c.created_at.desc()).limit(1)).first()
    return (found.id, found.delivered) if found else (None, False)


def deliver(db: sa.Connection, id: str) -> None:
    db.execute(runs.update().where(runs.c.id == id), {"delivered": True})


def ids_starting(db: sa.Connection, prefix: str, limit: int) -> list[str]:
    return list(db.scalars(sa.select(runs.c.id).where(starts_with(runs.c.id, prefix)).limit(limit)))


def troubles(db: sa.Connection, id: str, limit: int) -> list[tuple[ItemRow, str | None]]:
    """The run's first items that did not work or that wait for a person, each with the step to blame."""
    flawed = (items.c.status == "completed") & (items.c.degraded_steps + items.c.failed_steps > 0)
    paused = (items.c.status == "paused") & (items.c.pause_reason != DETACHED)
    stopped = items.c.status.in_(("failed", "cancelled", "quarantine")) | paused
    blamed = sa.select(steps.c.label).where(
        steps.c.item == items.c.id, steps.c.reason == items.c.outcome_reason
    )
    label = blamed.order_by(steps.c.position).limit(1).scalar_subquery()
    query = sa.select(items, label).where(items.c.run_id == id, ~items.c.superseded, flawed | stopped)
    return [(to_row(row), row[-1]) for row in db.execute(query.order_by(flawed, items.c.number).limit(limit))]


def unpriced_models(db: sa.Connection, id: str) -> list[str]:
    unpriced = items.c.run_id == id, steps.c.cost_nanos.is_(None), steps.c.model.is_not(None)
    return list(db.scalars(sa.select(steps.c.model).distinct().join(items).where(*unpriced).limit(5)))


def summary(db: sa.Connection, id: str) -> RunSummary | None:
    run = db.execute(sa.select(runs).where(runs.c.id == id)).first()
    if run is None:
        return None
    flawed = items.c.degraded_steps + items.c.failed_steps > sa.literal_column("0")
    totals = [sa.func.sum(items.c[name]) for name in ("cost_nanos", "unpriced_steps", "tokens")]
    groups = [items.c.status, items.c.pause_reason, flawed, items.c.superseded]
    query = sa.select(*groups, sa.func.count(), *totals).where(items.c.run_id == id).group_by(*groups)
    counts: dict[str, int] = {}
    spent: dict[str, tuple[int, int]] = {}
    tokens = 0
    groups_found: Sequence[Any] = db.execute(query).all()
    for status, pause, is_flawed, superseded, count, nanos, unpriced, used in groups_found:
        key = "degraded" if status == "completed" and is_flawed else DETACHED if pause == DETACHED else status
        key = "superseded" if superseded else key
        if not superseded:
            counts[key] = counts.get(key, 0) + count
        before = spent.get(key, (0, 0))
        spent[key] = (before[0] + int(nanos), before[1] + int(unpriced))
        tokens += int(used)
    unpriced = sum(steps for _, steps in spent.values())
    return RunSummary(
        id=id,
        agent=run.agent,
        name=run.name,
        created_at=run.created_at,
        status=_status(set(counts), run.exhausted),
        counts=counts,
        costs={key: dollars(*amounts) for key, amounts in spent.items()},
        tokens=tokens,
        cost_usd=dollars(sum(nanos for nanos, _ in spent.values()), unpriced),
        cost_priced=not unpriced,
    )


def _status(present: set[str], exhausted: bool) -> str:
    if "running" in present:
        return "running"
    if "queued" in present:
        return "queued"
    if present & {"paused", DETACHED, "quarantine"} or not exhausted:
        return "paused"
    if not present & {"failed", "cancelled"}:
        return "completed"
    if present & {"completed", "degraded"}:
        return "partial"
    return "failed" if "failed" in present else "cancelled"
