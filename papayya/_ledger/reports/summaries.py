"""Sums up the items of runs. An item that was created directly is a run of one."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import run_budget
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import DETACHED, HAS_BAD_STEPS, ItemRow, dollars
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items as table
from papayya._ledger.tables import runs as runs_table
from papayya._ledger.tables import steps
from papayya._statuses import (
    OPEN,
    PARKED,
    RAN_TO_END,
    RUN_FINISHED,
    Outcome,
    RunStatus,
)

FINISHED = RUN_FINISHED  # TEMPORARY

_ZERO = sa.literal_column("0", sa.Integer)
"""Postgres cannot group by an expression that has a parameter."""


@dataclass
class Tally:
    items: int = 0
    not_ok: int = 0
    nanos: int = 0
    unpriced_steps: int = 0
    tokens: int = 0

    @property
    def cost_usd(self) -> float | None:
        return dollars(self.nanos, self.unpriced_steps)

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> "Tally":
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True, kw_only=True)
class ReplayReport:
    recovered: int
    still_not_ok: int
    newly_broken: int
    still_ok: int
    source: Tally


@dataclass(frozen=True, kw_only=True)
class Replays:
    """What has become of a run's items that were replayed."""

    tally: Tally
    """`items` were replayed, and `not_ok` of them have not yet worked. The cost is of every try."""
    completed_by_status: dict[str, int]
    """Those that a replay has completed, by their own status."""


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    run: RunRow
    status: RunStatus
    reason: str | None
    groups: dict[str, Tally]
    """By status, and `superseded`. `degraded` is taken out of `completed`, and `detached` of `paused`."""
    tenants: dict[str | None, Tally]
    worst_outcome: Outcome
    reserved: run_budget.ReservedMoney
    replay: ReplayReport | None
    replays: Replays
    has_live_caller: bool
    """A live caller is feeding it."""
    capacity_reason: str | None
    """Why an item is waiting for room, if one is."""

    @property
    def after_replays(self) -> tuple[RunStatus, dict[str, int]]:
        """Its status and counts, if each item that a replay has completed is taken as completed."""
        counts = collections.Counter(self.counts)
        for status, count in self.replays.completed_by_status.items():
            counts.update({status: -count, "completed": count})
        whole = self.status in ("partial", "failed") and (+counts).keys() <= {"completed", "degraded"}
        return RunStatus.COMPLETED if whole else self.status, dict(+counts)

    @property
    def counts(self) -> dict[str, int]:
        return {key: group.items for key, group in self.groups.items() if key != "superseded"}

    @property
    def total(self) -> Tally:
        return Tally.of(self.groups.values())

    @property
    def size(self) -> int:
        """How many items it has, including the rows that its caller has not reached."""
        return max(self.total.items, self.run.planned or 0)

    @property
    def unstarted(self) -> int:
        return self.size - self.total.items

    @property
    def ran(self) -> int:
        """How many of its items completed or failed."""
        return sum(self.counts.get(key, 0) for key in ("completed", "degraded", "failed"))


def find(db: sa.Connection, id: str) -> RunRow | None:
    if run := run_rows.get(db, id):
        return run
    row = item_rows.get(db, id)
    return _run_of_one(row) if row and row.run_id == id else None


def _run_of_one(row: ItemRow) -> RunRow:
    return RunRow(
        id=row.id,
        agent=row.agent,
        exhausted=True,
        callback_status=row.callback_status,
        replayed_from=row.replayed_from,
        created_at=row.created_at,
    )


def newest(
    db: sa.Connection, *, agent: str | None, item_id: str | None, limit: int | None, before: str | None = None
) -> list[RunRow]:
    many = sa.select(runs_table).order_by(runs_table.c.created_at.desc()).limit(limit)
    single = sa.select(table).where(table.c.run_id == table.c.id).order_by(table.c.number.desc()).limit(limit)
    if agent is not None:
        many, single = many.where(runs_table.c.agent == agent), single.where(table.c.agent == agent)
    if before is not None:
        many, single = many.where(runs_table.c.created_at < before), single.where(table.c.created_at < before)
    if item_id is not None:
        many = many.where(runs_table.c.id.in_(sa.select(table.c.run_id).where(table.c.item_id == item_id)))
        single = single.where(table.c.item_id == item_id)
    found = [
        *map(run_rows.to_run, db.execute(many)),
        *(_run_of_one(item_rows.to_row(r)) for r in db.execute(single)),
    ]
    return sorted(found, key=lambda run: run.created_at, reverse=True)[:limit]


def is_idle(db: sa.Connection, id: str) -> bool:
    """Whether nothing more can happen in the run without a person. Unlike a summary, this is cheap."""
    run, alive = find(db, id), hosts.alive(db)
    if run is None:
        return True
    if run.host_id in alive or (run.task_queue and not run.exhausted and not run.cancelled):
        return False
    own = table.c.run_id == id
    queued = own & (table.c.status == "queued")
    moving = [
        own & (table.c.status == "running"),
        queued & table.c.turn.is_(None) if run.fence else queued,
        table.c.host_id.in_(alive) & item_rows.unindexed(own),
    ]
    suffix = f"/{run.agent}"
    if served := [queue.removesuffix(suffix) for queue in hosts.served_queues(db) if queue.endswith(suffix)]:
        left = (table.c.status == "paused") & item_rows.LEFT_TO_WORKERS
        moving.append(own & left & table.c.task_queue.in_(served))
    return not any(item_rows.exist(db, condition) for condition in moving)


def summary(db: sa.Connection, id: str) -> RunSummary | None:
    run = find(db, id)
    return summarise(db, run) if run else None


def summarise(db: sa.Connection, run: RunRow) -> RunSummary:
    keys = [table.c[name] for name in ("status", "pause_reason", "superseded", "partition_key")]
    flags = [HAS_BAD_STEPS, table.c.failed_steps > _ZERO, table.c.epoch > _ZERO]
    query = sa.select(*keys, *flags, sa.func.count(), *item_rows.SPENDING).where(table.c.run_id == run.id)
    groups: dict[str, list[Tally]] = collections.defaultdict(list)
    tenants: dict[str | None, list[Tally]] = collections.defaultdict(list)
    pauses: collections.Counter[str] = collections.Counter()
    worst, begun = Outcome.OK, False
    found: Iterable[Any] = db.execute(query.group_by(*keys, *flags))
    for status, pause, superseded, tenant, flawed, broken, started, count, *amounts in found:
        key = "degraded" if status == "completed" and flawed else DETACHED if pause == DETACHED else status
        counted = 0 if superseded else count
        tally = Tally(counted, counted if flawed or status == "failed" else 0, *map(int, amounts))
        groups["superseded" if superseded else key].append(tally)
        tenants[tenant].append(tally)
        begun = begun or started
        if tally.not_ok and worst != "failed":
            worst = Outcome.FAILED if broken or status == "failed" else Outcome.DEGRADED
        if counted and key in PARKED:
            pauses[pause or "quarantine"] += count
    fed = run.host_id is not None and hosts.is_alive(db, run.host_id)
    status = _status(run, groups.keys() - {"superseded"}, begun=begun, fed=fed)
    admitted = table.c.run_id == run.id, table.c.status == "queued", table.c.turn.is_(None)
    limited = sa.select(table.c.reason).where(*admitted, table.c.fence.is_not(None))
    reason = None
    if status in ("paused", "budget_exceeded"):
        reason = run.pause_reason or next((text for text, _ in pauses.most_common(1)), DETACHED)
    return RunSummary(
        run=run,
        status=status,
        reason=reason,
        groups={key: Tally.of(parts) for key, parts in groups.items()},
        tenants={key: Tally.of(parts) for key, parts in tenants.items()},
        worst_outcome=worst,
        reserved=run_budget.reserved_money(db, run.id) if run.cap_nanos else run_budget.ReservedMoney(),
        replay=_replay_report(db, run.id) if run.replayed_from else None,
        replays=_replays(db, run.id),
        has_live_caller=fed,
        capacity_reason=db.scalar(limited.limit(1)) if "queued" in groups else None,
    )


def _status(run: RunRow, present: set[str], *, begun: bool, fed: bool) -> RunStatus:
    if run.cancelled:
        return RunStatus.CANCELLED
    if run.task_queue and not run.exhausted:
        return RunStatus.MATERIALIZING
    unfinished = not run.exhausted or present & {*OPEN, DETACHED}
    if unfinished and run.fence:
        return RunStatus.BUDGET_EXCEEDED if run.fence == Fence.CAP else RunStatus.PAUSED
    if fed or "running" in present:
        return RunStatus.RUNNING
    if "queued" in present:
        return RunStatus.RUNNING if begun and len(present) > 1 else RunStatus.QUEUED
    if unfinished:
        return RunStatus.PAUSED
    if not present & {"failed", "cancelled"}:
        return RunStatus.COMPLETED
    if present & {"completed", "degraded"}:
        return RunStatus.PARTIAL
    return RunStatus.FAILED if "failed" in present else RunStatus.CANCELLED


def _replays(db: sa.Connection, id: str) -> Replays:
    root = table.alias("root")
    amounts = [table.c[name] for name in ("cost_nanos", "unpriced_steps", "tokens")]
    query = sa.select(root.c.id, root.c.status, table.c.status, HAS_BAD_STEPS, *amounts).where(
        root.c.run_id == id, root.c.replayed_by.is_not(None), table.c.replay_root.is_not(None)
    )
    tally, roots, worked, mended = Tally(), set(), set(), {}
    found: Iterable[Any] = db.execute(query.join_from(table, root, root.c.id == table.c.replay_root))
    for item, own_status, status, flawed, *spent in found:
        tally = Tally.of([tally, Tally(0, 0, *spent)])
        roots.add(item)
        if status == "completed" and not flawed:
            worked.add(item)
        if status == "completed" and own_status != "completed":
            mended[item] = own_status
    tally.items, tally.not_ok = len(roots), len(roots - worked)
    return Replays(tally=tally, completed_by_status=collections.Counter(mended.values()))


def _replay_report(db: sa.Connection, id: str) -> ReplayReport:
    old = table.alias("old")
    keys = [table.c.status, HAS_BAD_STEPS, old.c.status, old.c.degraded_steps + old.c.failed_steps > _ZERO]
    query = sa.select(
        *keys, sa.func.count(), sa.func.sum(old.c.cost_nanos), sa.func.sum(old.c.unpriced_steps)
    )
    query = query.join_from(table, old, old.c.id == table.c.replayed_from).where(table.c.run_id == id)
    moves: collections.Counter[tuple[bool, bool]] = collections.Counter()
    source = Tally()
    found: Iterable[Any] = db.execute(query.group_by(*keys))
    for status, flawed, old_status, old_flawed, count, nanos, unpriced in found:
        source = Tally.of([source, Tally(count, 0, int(nanos), int(unpriced))])
        if status in RAN_TO_END:
            moves[old_status == "completed" and not old_flawed, status == "completed" and not flawed] += count
    return ReplayReport(
        recovered=moves[False, True],
        still_not_ok=moves[False, False],
        newly_broken=moves[True, False],
        still_ok=moves[True, True],
        source=source,
    )


def unpriced_models(db: sa.Connection, id: str) -> list[str]:
    unpriced = table.c.run_id == id, steps.c.cost_nanos.is_(None), steps.c.model.is_not(None)
    return list(db.scalars(sa.select(steps.c.model).distinct().join(table).where(*unpriced).limit(5)))
