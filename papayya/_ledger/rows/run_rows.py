"""Creates runs, and pauses, resumes and cancels them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows.item_rows import starts_with
from papayya._ledger.tables import insert_new, items, runs
from papayya._util.clock import timestamp
from papayya.errors import (
    UnknownRun,
    WrongState,
)

PAUSED = runs.c.fence.is_not(None) & ~runs.c.cancelled & ~runs.c.delivered


@dataclass(frozen=True, kw_only=True)
class RunRow:
    id: str
    agent: str
    name: str | None = None
    source: str | None = None
    """What a command read its inputs from."""
    app: str | None = None
    """The APP that the command was given."""
    task_queue: str | None = None
    """The queue of its workflow; `None` for a run that its caller feeds."""
    host_id: str | None = None
    """The caller that is feeding it."""
    resubmitted: bool = False
    """A second submitter has repeated its key, so the first may not withdraw it."""
    exhausted: bool = False
    """It has all its items."""
    delivered: bool = False
    """Its caller has seen every item completed, or its workflow has ended."""
    cancelled: bool = False
    fence: Fence | None = None
    pause_reason: str | None = None
    cap_nanos: int | None = None
    given_cap_nanos: int | None = None
    """What its caller last asked for. Asking for the same again does not undo a resume's."""
    planned: int | None = None
    """How many items its caller has for it, where that is known."""
    spent_nanos: int = 0
    """Kept up only under a cap."""
    needs_repricing: bool = False
    concurrency_cap: int | None = None
    replayed_from: str | None = None
    callback_url: str | None = None
    callback_status: str | None = None
    created_at: str = dataclasses.field(default_factory=timestamp)

    @property
    def violation(self) -> FenceViolation | None:
        return (
            FenceViolation(self.fence, self.pause_reason or self.fence, shared=True) if self.fence else None
        )


_GET = sa.select(runs).where(runs.c.id == sa.bindparam("key"))
_LOCK = _GET.with_for_update(key_share=True)


def to_run(found: sa.Row[*tuple[Any, ...]]) -> RunRow:
    return RunRow(**found._asdict())


def get(db: sa.Connection, id: str) -> RunRow | None:
    found = db.execute(_GET, {"key": id}).first()
    return to_run(found) if found else None


def lock(db: sa.Connection, id: str) -> RunRow:
    """The run, locked until the transaction ends. Lock an item before its run, and never after."""
    if found := db.execute(_LOCK, {"key": id}).first():
        return to_run(found)
    raise UnknownRun(id)


def update(db: sa.Connection, id: str, /, **fields: Any) -> None:
    db.execute(runs.update().where(runs.c.id == id), fields)


def create(db: sa.Connection, run: RunRow) -> bool:
    """Store a new run. False if its id is taken."""
    return db.execute(insert_new(db, runs), vars(run)).rowcount > 0


def begin_pass(db: sa.Connection, new: RunRow) -> bool:
    """Create a run that its caller feeds, or reopen it. True if it is new."""
    if create(db, new):
        return True
    run = lock(db, new.id)
    _check_reopening(run, new)
    update(db, run.id, exhausted=False, delivered=False, host_id=new.host_id, planned=new.planned)
    if new.cap_nanos not in (None, run.given_cap_nanos):
        update(db, run.id, given_cap_nanos=new.cap_nanos)
        set_cap(db, run, new.cap_nanos)
        clear_fence(db, run.id, Fence.CAP)
    return False


def _check_reopening(run: RunRow, new: RunRow) -> None:
    if run.agent != new.agent:
        raise WrongState(f"Run {run.id!r} belongs to agent {run.agent!r}. Use a new run id.")
    if run.cancelled or run.task_queue:
        why = "was cancelled" if run.cancelled else "was submitted to workers"
        raise WrongState(f"Run {run.id!r} {why}. Use a new run id.")


def claim_for_caller(db: sa.Connection, new: RunRow) -> str | None:
    """Make `new.host_id` the run's caller, creating the run if need be. Else give the live caller's id."""
    if create(db, new):
        return None
    run = lock(db, new.id)
    _check_reopening(run, new)
    if run.host_id not in (None, new.host_id) and hosts.is_alive(db, run.host_id):
        return run.host_id
    update(db, run.id, host_id=new.host_id, source=new.source, name=new.name, app=new.app)
    return None


def release_from_caller(db: sa.Connection, id: str, host_id: str) -> None:
    """This caller feeds the run no more. Another may have begun to."""
    db.execute(runs.update().where(runs.c.id == id, runs.c.host_id == host_id), {"host_id": None})


def mark_undelivered(db: sa.Connection, id: str) -> None:
    """Have the next `papayya run` of the same input continue this run, rather than pay for it all again."""
    ended = runs.c.id == id, runs.c.delivered, runs.c.source.is_not(None), runs.c.task_queue.is_(None)
    db.execute(runs.update().where(*ended), {"delivered": False})


def pause(db: sa.Connection, id: str, fence: Fence, reason: str) -> None:
    """Start no more items. Any fence but the rate stops model calls too, and so outranks it."""
    unpaused = runs.update().where(runs.c.id == id, runs.c.fence.is_(None) | (runs.c.fence == Fence.RATE))
    db.execute(unpaused, {"fence": fence, "pause_reason": reason})


def clear_fence(db: sa.Connection, id: str, fence: Fence) -> None:
    paused = runs.update().where(runs.c.id == id, runs.c.fence == fence)
    db.execute(paused, {"fence": None, "pause_reason": None, "needs_repricing": True})


def check_start_fences(db: sa.Connection, id: str, agent: str) -> FenceViolation | None:
    """Why no further item of this run may start. A run of one item has no row, and only its agent's rate."""
    run = get(db, id)
    if run is not None and run.violation:
        return run.violation
    if (reason := rate_fence.pause_reason(db, agent)) is None:
        return None
    pause(db, id, Fence.RATE, reason)
    return FenceViolation(Fence.RATE, reason, shared=True)


def set_cap(db: sa.Connection, run: RunRow, cap_nanos: int | None) -> None:
    if run.cap_nanos is None:
        spent = db.scalar(sa.select(sa.func.sum(items.c.cost_nanos)).where(items.c.run_id == run.id))
        update(db, run.id, spent_nanos=int(spent or 0), needs_repricing=True)
    update(db, run.id, cap_nanos=cap_nanos)


def latest(db: sa.Connection, agent: str, source: str) -> RunRow | None:
    """The latest run, of `papayya run` or an evaluation, over these inputs."""
    query = sa.select(runs).where(runs.c.agent == agent, runs.c.source == source, runs.c.task_queue.is_(None))
    found = db.execute(query.order_by(runs.c.created_at.desc()).limit(1)).first()
    return to_run(found) if found else None


def with_workflows(db: sa.Connection, task_queue: str) -> list[RunRow]:
    """The submitted runs that should have an open workflow."""
    query = sa.select(runs).where(runs.c.task_queue == task_queue, runs.c.exhausted, ~runs.c.delivered)
    return [to_run(found) for found in db.execute(query)]


def paused(db: sa.Connection) -> list[RunRow]:
    query = sa.select(runs).where(PAUSED).order_by(runs.c.created_at.desc())
    return [to_run(found) for found in db.execute(query)]


def ids_starting(db: sa.Connection, prefix: str, limit: int) -> list[str]:
    return list(db.scalars(sa.select(runs.c.id).where(starts_with(runs.c.id, prefix)).limit(limit)))
