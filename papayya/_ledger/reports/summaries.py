"""Adds up the items of runs. An item that was created by itself counts as a run of one."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import run_budget
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import batch_progress, forecast
from papayya._ledger.rows import batch_rows, endpoint_rows, item_rows, run_rows
from papayya._ledger.rows.item_rows import ADMITTED, DETACHED, HAS_BAD_STEPS, ItemRow, dollars
from papayya._ledger.tables import items, runs, steps
from papayya._statuses import OPEN, PARKED, RAN_TO_END, RUN_FINISHED, ItemStatus, Outcome, RunStatus

_SUPERSEDED = "superseded"
_COMPLETED = {ItemStatus.COMPLETED, Outcome.DEGRADED}
"""The two groups that completed items are counted in."""
_ZERO = sa.literal_column("0", sa.Integer)
"""A literal, because Postgres cannot group by an expression that has a parameter."""


@dataclass
class Tally:
    """A number of items, how many of them failed or are degraded, and what they spent."""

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
        """Add tallies together."""
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True, kw_only=True)
class ReplayReport:
    """How the items of a run of replays did, compared with the items that they replay."""

    recovered: int
    still_not_ok: int
    newly_broken: int
    still_ok: int
    source: Tally


@dataclass(frozen=True, kw_only=True)
class Replays:
    """What has become of a run's items that were replayed."""

    tally: Tally
    """`items` were replayed, and `not_ok` of them have not yet worked. The cost is that of every replay."""
    completed_by_status: dict[str, int]
    """How many items of each status, other than completed, have a replay that completed."""


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """A run, with the status and the totals that follow from its items."""

    run: run_rows.RunRow
    status: RunStatus
    reason: str | None
    groups: dict[str, Tally]
    """The items by status. `degraded`, `detached` and `superseded` items are in groups of their own."""
    tenants: dict[str | None, Tally]
    worst_outcome: Outcome
    reserved: run_budget.ReservedMoney
    replay: ReplayReport | None
    replays: Replays
    has_live_caller: bool
    """A caller that is alive is feeding the run."""
    capacity_reason: str | None
    """The limit that one of the run's items is waiting for, if there is one."""
    provider_reason: str | None = None
    """The rate limit, the outage or the batches that the run is waiting for."""
    items_per_minute: float | None = None

    @property
    def forecast(self) -> forecast.Forecast:
        if self.status in RUN_FINISHED or self.status == RunStatus.MATERIALIZING:
            return forecast.Forecast()
        ran = Tally.of(
            [Tally(), *(self.groups.get(key, Tally()) for key in (*_COMPLETED, ItemStatus.FAILED))]
        )
        # A caller that reads its elements as it goes does not know how many there are.
        is_sized = self.run.exhausted or self.run.planned is not None
        left = self.size - ran.items - self.counts.get(ItemStatus.CANCELLED, 0) if is_sized else 0
        nanos = None if ran.unpriced_steps else ran.nanos
        return forecast.project(
            self.items_per_minute, ran=ran.items, ran_nanos=nanos, left=left, spent_nanos=self.total.nanos
        )

    @property
    def outlook(self) -> str:
        """The forecast, and what holds the run back, on one line."""
        return "; ".join(filter(None, (str(self.forecast), self.provider_reason)))

    @property
    def after_replays(self) -> tuple[RunStatus, dict[str, int]]:
        """The run's status and counts, if each item with a completed replay is counted as completed."""
        counts = collections.Counter(self.counts)
        for status, count in self.replays.completed_by_status.items():
            counts.update({status: -count, str(ItemStatus.COMPLETED): count})
        recovered = self.status in (RunStatus.PARTIAL, RunStatus.FAILED) and (+counts).keys() <= _COMPLETED
        return RunStatus.COMPLETED if recovered else self.status, dict(+counts)

    @property
    def counts(self) -> dict[str, int]:
        return {key: group.items for key, group in self.groups.items() if key != _SUPERSEDED}

    @property
    def total(self) -> Tally:
        return Tally.of(self.groups.values())

    @property
    def size(self) -> int:
        """How many items the run has, including the input rows that its caller has not reached."""
        return max(self.total.items, self.run.planned or 0)

    @property
    def unstarted(self) -> int:
        return self.size - self.total.items

    @property
    def ran(self) -> int:
        """How many of the run's items completed or failed."""
        return sum(self.counts.get(key, 0) for key in (*_COMPLETED, ItemStatus.FAILED))


def find(db: sa.Connection, id: str) -> run_rows.RunRow | None:
    """Return the run's row, or a row that stands for it if it is a run of one item."""
    if run := run_rows.get(db, id):
        return run
    row = item_rows.get(db, id)
    return _run_of_one(row) if row and row.run_id == id else None


def _run_of_one(row: ItemRow) -> run_rows.RunRow:
    shared = ("id", "agent", "callback_status", "replayed_from", "created_at")
    return run_rows.RunRow(exhausted=True, **{name: getattr(row, name) for name in shared})


def newest(
    db: sa.Connection, *, agent: str | None, item_id: str | None, limit: int | None, before: str | None = None
) -> list[run_rows.RunRow]:
    """Return the latest runs of both kinds, newest first. `before` is a time of creation."""
    many: list[sa.ColumnElement[bool]] = []
    single = sa.select(items).where(items.c.run_id == items.c.id).order_by(items.c.number.desc()).limit(limit)
    if agent is not None:
        many, single = [*many, runs.c.agent == agent], single.where(items.c.agent == agent)
    if agent is None and item_id is None:  # A run of children is listed with its parent.
        many.append(runs.c.parent_id.is_(None))
    if before is not None:
        many, single = [*many, runs.c.created_at < before], single.where(items.c.created_at < before)
    if item_id is not None:
        many.append(runs.c.id.in_(sa.select(items.c.run_id).where(items.c.item_id == item_id)))
        single = single.where(items.c.item_id == item_id)
    found = [*run_rows.newest(db, *many, limit=limit), *map(_run_of_one, item_rows.fetch(db, single))]
    return sorted(found, key=lambda run: run.created_at, reverse=True)[:limit]


def is_idle(db: sa.Connection, id: str) -> bool:
    """Whether nothing more can happen in the run without a person. Unlike a summary, this is cheap."""
    run, alive = find(db, id), hosts.alive(db)
    if run is None:
        return True
    if run.host_id in alive or (run.task_queue and not run.exhausted and not run.cancelled):
        return False
    own = items.c.run_id == id
    queued = own & (items.c.status == ItemStatus.QUEUED)
    if run.batch_since and batch_rows.is_moving(db, id):
        return False
    # Requests that are stored for a batch are not sent while their run is paused.
    is_held = items.c.fence.is_not_distinct_from(Fence.WAIT) if run.batch and run.fence else sa.false()
    moving = [
        own & (items.c.status == ItemStatus.RUNNING) & ~items.c.superseded & ~is_held,
        queued & ADMITTED if run.fence else queued,
        items.c.host_id.in_(alive) & item_rows.unindexed(own),
    ]
    suffix = f"/{run.agent}"
    if served := [queue.removesuffix(suffix) for queue in hosts.served_queues(db) if queue.endswith(suffix)]:
        left = (items.c.status == ItemStatus.PAUSED) & item_rows.LEFT_TO_WORKERS
        moving.append(own & left & items.c.task_queue.in_(served))
    return not any(item_rows.exist(db, condition) for condition in moving)


def summary(db: sa.Connection, id: str) -> RunSummary | None:
    run = find(db, id)
    return summarise(db, run) if run else None


def of_children(db: sa.Connection, parent_id: str) -> list[RunSummary]:
    """The latest runs of an item's children, oldest first."""
    return [summarise(db, run) for run in run_rows.newest(db, runs.c.parent_id == parent_id, limit=20)][::-1]


def summarise(db: sa.Connection, run: run_rows.RunRow) -> RunSummary:
    keys = [items.c[name] for name in ("status", "pause_reason", "superseded", "partition_key")]
    flags = [HAS_BAD_STEPS, items.c.failed_steps > _ZERO, items.c.epoch > _ZERO]
    query = sa.select(*keys, *flags, sa.func.count(), *item_rows.SPENDING).where(items.c.run_id == run.id)
    groups: dict[str, list[Tally]] = collections.defaultdict(list)
    tenants: dict[str | None, list[Tally]] = collections.defaultdict(list)
    pauses: collections.Counter[str] = collections.Counter()
    worst, begun = Outcome.OK, False
    found: Iterable[Any] = db.execute(query.group_by(*keys, *flags))
    for status, pause, superseded, tenant, has_bad_steps, has_failed_steps, started, count, *spent in found:
        failed, key = status == ItemStatus.FAILED, DETACHED if pause == DETACHED else status
        if status == ItemStatus.COMPLETED and has_bad_steps:
            key = Outcome.DEGRADED
        counted = 0 if superseded else count
        tally = Tally(counted, counted if has_bad_steps or failed else 0, *map(int, spent))
        groups[_SUPERSEDED if superseded else str(key)].append(tally)
        tenants[tenant].append(tally)
        begun = begun or started
        if tally.not_ok and worst != Outcome.FAILED:
            worst = Outcome.FAILED if has_failed_steps or failed else Outcome.DEGRADED
        if counted and key in PARKED:
            pauses[pause or "quarantine"] += count
    has_live_caller = run.host_id is not None and hosts.is_alive(db, run.host_id)
    status = _status(run, groups.keys() - {_SUPERSEDED}, begun=begun, has_live_caller=has_live_caller)
    queued = sa.select(items.c.reason).filter_by(run_id=run.id, status=ItemStatus.QUEUED)
    at_capacity = queued.where(ADMITTED, items.c.fence.is_not(None)).limit(1)
    reason = None
    if status in (RunStatus.PAUSED, RunStatus.BUDGET_EXCEEDED):
        reason = run.pause_reason or next((text for text, _ in pauses.most_common(1)), DETACHED)
    provider_reason = rate = None
    if status not in RUN_FINISHED or (run.cancelled and run.batch_since):
        delay, in_batches = endpoint_rows.delay_of(db, run.id), batch_progress.describe(db, run)
        provider_reason = delay.reason if delay else in_batches
        if status == RunStatus.RUNNING and not in_batches:  # A batch's items all finish together.
            rate = forecast.items_per_minute(db, run.id, is_held_back=delay is not None)
    return RunSummary(
        provider_reason=provider_reason,
        items_per_minute=rate,
        run=run,
        status=status,
        reason=reason,
        groups={key: Tally.of(parts) for key, parts in groups.items()},
        tenants={key: Tally.of(parts) for key, parts in tenants.items()},
        worst_outcome=worst,
        reserved=run_budget.reserved_money(db, run.id) if run.cap_nanos else run_budget.ReservedMoney(),
        replay=_replay_report(db, run.id) if run.replayed_from else None,
        replays=_replays(db, run.id),
        has_live_caller=has_live_caller,
        capacity_reason=db.scalar(at_capacity) if ItemStatus.QUEUED in groups else None,
    )


def _status(run: run_rows.RunRow, present: set[str], *, begun: bool, has_live_caller: bool) -> RunStatus:
    """Work out a run's status. `present` names its groups, and `begun` says if any item was claimed."""
    if run.cancelled:
        return RunStatus.CANCELLED
    if run.task_queue and not run.exhausted:
        return RunStatus.MATERIALIZING
    unfinished = not run.exhausted or present & {*OPEN, DETACHED}
    if unfinished and run.fence:
        return RunStatus.BUDGET_EXCEEDED if run.fence == Fence.CAP else RunStatus.PAUSED
    if has_live_caller or ItemStatus.RUNNING in present:
        return RunStatus.RUNNING
    if ItemStatus.QUEUED in present:
        return RunStatus.RUNNING if begun and len(present) > 1 else RunStatus.QUEUED
    if unfinished:
        return RunStatus.PAUSED
    if not present & {ItemStatus.FAILED, ItemStatus.CANCELLED}:
        return RunStatus.COMPLETED
    if present & _COMPLETED:
        return RunStatus.PARTIAL
    return RunStatus.FAILED if ItemStatus.FAILED in present else RunStatus.CANCELLED


def _replays(db: sa.Connection, id: str) -> Replays:
    root = items.alias("root")
    amounts = [items.c[name] for name in ("cost_nanos", "unpriced_steps", "tokens")]
    query = sa.select(root.c.id, root.c.status, items.c.status, _worked(items), *amounts).where(
        root.c.run_id == id, root.c.replayed_by.is_not(None), items.c.replay_root.is_not(None)
    )
    tally, roots, recovered, completed = Tally(), set(), set(), {}
    found: Iterable[Any] = db.execute(query.join_from(items, root, root.c.id == items.c.replay_root))
    for root_id, root_status, status, worked, *spent in found:
        tally = Tally.of([tally, Tally(0, 0, *spent)])
        roots.add(root_id)
        if worked:
            recovered.add(root_id)
        if status == ItemStatus.COMPLETED and root_status != ItemStatus.COMPLETED:
            completed[root_id] = str(root_status)
    tally.items, tally.not_ok = len(roots), len(roots - recovered)
    return Replays(tally=tally, completed_by_status=collections.Counter(completed.values()))


def _replay_report(db: sa.Connection, id: str) -> ReplayReport:
    old = items.alias("old")
    keys = [items.c.status, _worked(old), _worked(items)]
    sums = [sa.func.count(), sa.func.sum(old.c.cost_nanos), sa.func.sum(old.c.unpriced_steps)]
    query = sa.select(*keys, *sums).where(old.c.id == items.c.replayed_from, items.c.run_id == id)
    changes: collections.Counter[tuple[bool, bool]] = collections.Counter()
    source = Tally()
    found: Iterable[Any] = db.execute(query.group_by(*keys))
    for status, worked_before, worked_now, count, nanos, unpriced in found:
        source = Tally.of([source, Tally(count, 0, int(nanos), int(unpriced))])
        if status in RAN_TO_END:
            changes[worked_before, worked_now] += count
    return ReplayReport(
        recovered=changes[False, True],
        still_not_ok=changes[False, False],
        newly_broken=changes[True, False],
        still_ok=changes[True, True],
        source=source,
    )


def _worked(table: sa.FromClause) -> sa.ColumnElement[bool]:
    """`ItemRow.worked` as SQL, without parameters so that a query can group by it."""
    completed = table.c.status == sa.literal_column(f"'{ItemStatus.COMPLETED}'")
    return completed & (table.c.degraded_steps + table.c.failed_steps == _ZERO)


def unpriced_models(db: sa.Connection, id: str) -> list[str]:
    """Name a few of the models whose calls in this run have no price."""
    unpriced = items.c.run_id == id, steps.c.cost_nanos.is_(None), steps.c.model.is_not(None)
    return list(db.scalars(sa.select(steps.c.model).distinct().join(items).where(*unpriced).limit(5)))
