"""Reads and writes the rows of runs. An item that is a run of one has no such row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa

from papayya._fences import Fence, FenceViolation
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import notification_rows
from papayya._ledger.rows.item_rows import exist, starts_with
from papayya._ledger.tables import insert_new, items, runs
from papayya._statuses import OPEN
from papayya._util.clock import timestamp
from papayya.errors import UnknownRun, WrongState

PART_MARK = "//"
"""It comes between a workbook's path and a sheet's name, in a run's `source`. No resolved path has it."""


@dataclass(frozen=True, kw_only=True)
class RunRow:
    """A run of items. Either it was submitted and has a workflow, or a caller feeds it its items."""

    id: str
    agent: str
    name: str | None = None
    source: str | None = None
    """The file or dataset that a command read the inputs from."""
    app: str | None = None
    """The APP argument that the command was given."""
    task_queue: str | None = None
    """The queue of the run's workflow, or `None` for a run that its caller feeds."""
    host_id: str | None = None
    """The caller that is feeding the run."""
    resubmitted: bool = False
    """A second submitter has used the same key, so the first may not withdraw the run."""
    exhausted: bool = False
    """All of the run's items are in the ledger."""
    delivered: bool = False
    """The caller has seen every item completed, or the run's workflow has ended."""
    cancelled: bool = False
    fence: Fence | None = None
    """What has paused the run."""
    pause_reason: str | None = None
    cap_nanos: int | None = None
    """The spending cap."""
    given_cap_nanos: int | None = None
    """The cap that the caller last asked for. Asking for it again does not undo a cap that a resume set."""
    planned: int | None = None
    """How many items the caller has for the run, if that is known."""
    spent_nanos: int = 0
    """What the run has spent. It is kept up to date only while the run has a cap."""
    needs_repricing: bool = False
    """Unpriced steps must be priced again before more money is reserved."""
    refused_nanos: int | None = None
    """What the call that the cap last refused could have cost."""
    inexact_reason: str | None = None
    """Why the cap can be exceeded, if a call of the run had no upper bound."""
    exceeds_ceilings: bool = False
    """A call has cost more than its ceiling, so no ceiling is trusted to be above the estimate."""
    concurrency_cap: int | None = None
    replayed_from: str | None = None
    callback_url: str | None = None
    callback_status: str | None = None
    created_at: str = field(default_factory=timestamp)
    parent_id: str | None = None
    """For a run of child items, their parent."""
    batch: bool = False
    """Whether new model requests are to go in providers' batches."""
    batch_since: float | None = None
    """When the run first asked for batches. It may still have some out after `batch` was turned off."""
    batch_seconds: float | None = None
    """How long after that time whatever is left is sent live."""
    trial: Literal["sample", "limit"] | None = None
    """A trial is a run of only some of a file's rows. This names the option that picked them."""
    reuses: str | None = None
    """A JSON list of the runs whose replies its items take. The user named the first of them."""
    samples: str | None = None
    """A JSON object with the trials whose work it keeps. For each, it says if the code is still the same."""
    code_digest: str | None = None
    """What `code_digest` gave when the run began."""
    rows_digest: str | None = None
    """A digest of the rows of its file, which tells whether the file has changed."""

    @property
    def source_path(self) -> Path | None:
        return Path(self.source.partition(PART_MARK)[0]) if self.source else None

    @property
    def reused_ids(self) -> list[str]:
        return list(json.loads(self.reuses or "[]"))

    @property
    def same_code_by_sample(self) -> dict[str, bool]:
        return dict(json.loads(self.samples or "{}"))

    def has_other_code(self, code_digest: str | None) -> bool:
        """Whether the run is known to have begun with other source code than that digest's."""
        one, other = ((each or "").partition(":")[0] for each in (self.code_digest, code_digest))
        return bool(one and other) and one != other

    def reusing(self, ids: Sequence[str]) -> "RunRow":
        """A copy that takes the replies of these runs too."""
        return replace(
            self, reuses=json.dumps([*dict.fromkeys([*self.reused_ids, *ids])]) if ids else self.reuses
        )

    @property
    def violation(self) -> FenceViolation | None:
        """Why the run is paused, if it is."""
        fence = self.fence
        return FenceViolation(fence, self.pause_reason or str(fence), shared=True) if fence else None


_GET = sa.select(runs).where(runs.c.id == sa.bindparam("key"))
_LOCK = _GET.with_for_update(key_share=True)


def to_run(found: sa.Row[*tuple[Any, ...]]) -> RunRow:
    return RunRow(**found._asdict())


def get(db: sa.Connection, id: str) -> RunRow | None:
    found = db.execute(_GET, {"key": id}).first()
    return to_run(found) if found else None


def lock(db: sa.Connection, id: str) -> RunRow:
    """Lock the run until the transaction ends. To avoid deadlock, lock an item before its run."""
    if found := db.execute(_LOCK, {"key": id}).first():
        return to_run(found)
    raise UnknownRun(id)


def update(db: sa.Connection, id: str, /, **fields: Any) -> None:
    db.execute(runs.update().where(runs.c.id == id), fields)


def create(db: sa.Connection, run: RunRow) -> bool:
    """Store a new run. Returns False if its id is taken."""
    since = {"batch_since": hosts.now(db)} if run.batch else {}
    return db.execute(insert_new(db, runs), vars(run) | since).rowcount > 0


def _create_or_lock(db: sa.Connection, new: RunRow) -> RunRow | None:
    """Create a run that its caller feeds. If it exists, check that the caller may feed it, and return it."""
    if create(db, new):
        return None
    run = lock(db, new.id)
    if run.agent != new.agent:
        raise WrongState(f"Run {run.id!r} belongs to agent {run.agent!r}. Use a new run id.")
    if run.parent_id is not None:
        raise WrongState(f"Run {run.id!r} has the children of item {run.parent_id!r}. Use a new run id.")
    if (run.cancelled and not has_replies_to_collect(db, run)) or run.task_queue:
        why = "was cancelled" if run.cancelled else "was submitted to workers"
        raise WrongState(f"Run {run.id!r} {why}. Use a new run id.")
    return run


def has_replies_to_collect(db: sa.Connection, run: RunRow) -> bool:
    """Whether a cancelled run has items left that may finish with what their batches had answered."""
    still_open = (items.c.run_id == run.id) & items.c.status.in_(OPEN) & ~items.c.superseded
    return run.cancelled and run.batch_since is not None and exist(db, still_open)


def begin_pass(db: sa.Connection, new: RunRow) -> bool:
    """Start a caller's pass over a run's inputs, creating the run if need be. Returns True if it is new.

    This does not wait for another caller. A command that must be the only one calls `claim_for_caller` first.
    """
    if (run := _create_or_lock(db, new)) is None:
        return True
    update(db, run.id, exhausted=False, delivered=run.cancelled, host_id=new.host_id, planned=new.planned)
    if new.reuses:
        update(db, run.id, reuses=run.reusing(new.reused_ids).reuses)
    set_batching(db, run, batch=new.batch, seconds=new.batch_seconds)
    for fence in (Fence.OUTAGE, Fence.BATCH):  # Whoever makes another pass means to try again.
        clear_fence(db, run.id, fence)
    apply_given_cap(db, run, new.cap_nanos)
    notification_rows.forget_run(db, run.id)
    return False


def set_batching(db: sa.Connection, run: RunRow, *, batch: bool, seconds: float | None) -> None:
    """Say whether a locked run's further requests go in batches. Those that are out are left to finish."""
    since = run.batch_since or (hosts.now(db) if batch else None)
    update(db, run.id, batch=batch, batch_since=since, batch_seconds=seconds)


def apply_given_cap(db: sa.Connection, run: RunRow, cap_nanos: int | None) -> None:
    """Set the cap that a locked run's caller asks for, unless it asked for the same one before."""
    if cap_nanos not in (None, run.given_cap_nanos):
        update(db, run.id, given_cap_nanos=cap_nanos)
        set_cap(db, run, cap_nanos)
        clear_fence(db, run.id, Fence.CAP)


def claim_for_caller(db: sa.Connection, new: RunRow) -> str | None:
    """Make `new.host_id` the run's caller. If another live caller has the run, return its id instead."""
    if run := _create_or_lock(db, new):
        if run.host_id not in (None, new.host_id) and hosts.is_alive(db, run.host_id):
            return run.host_id
        update(db, run.id, host_id=new.host_id, source=new.source, name=new.name, app=new.app)
    return None


def release_from_caller(db: sa.Connection, id: str, host_id: str) -> None:
    """Record that this caller has stopped feeding the run, unless another caller has begun to."""
    db.execute(runs.update().filter_by(id=id, host_id=host_id), {"host_id": None})


def mark_undelivered(db: sa.Connection, id: str) -> None:
    """Make the next command over the same inputs continue this run, rather than pay for it all again."""
    ended = runs.c.id == id, runs.c.delivered, runs.c.source.is_not(None), runs.c.task_queue.is_(None)
    db.execute(runs.update().where(*ended), {"delivered": False})


def pause(db: sa.Connection, id: str, fence: Fence, reason: str) -> None:
    """Pause the run, unless it is paused already.

    The rate fence only keeps items from starting. Every other fence also stops model calls, and so
    replaces it.
    """
    unpaused = runs.update().where(runs.c.id == id, runs.c.fence.is_(None) | (runs.c.fence == Fence.RATE))
    db.execute(unpaused, {"fence": fence, "pause_reason": reason})


def clear_fence(db: sa.Connection, id: str, fence: Fence) -> None:
    """End the run's pause, if this fence is what paused it."""
    paused = runs.update().filter_by(id=id, fence=fence)
    db.execute(paused, {"fence": None, "pause_reason": None, "needs_repricing": True})


def check_start_fences(db: sa.Connection, id: str, agent: str) -> FenceViolation | None:
    """Return why no further item of this run may start. If the agent is paused, this pauses the run too."""
    if (run := get(db, id)) and run.violation:
        return run.violation
    return check_agent_fence(db, id, agent)


def check_agent_fence(db: sa.Connection, id: str, agent: str) -> FenceViolation | None:
    """If the agent is paused, pause this run too, and return why."""
    if (reason := rate_fence.pause_reason(db, agent)) is None:
        return None
    pause(db, id, Fence.RATE, reason)
    return FenceViolation(Fence.RATE, reason, shared=True)


def set_cap(db: sa.Connection, run: RunRow, cap_nanos: int | None) -> None:
    """Set a locked run's cap. If it had none, what it has spent so far is first added up from its items."""
    if run.cap_nanos is None:
        spent = db.scalar(sa.select(sa.func.sum(items.c.cost_nanos)).where(items.c.run_id == run.id))
        update(db, run.id, spent_nanos=int(spent or 0), needs_repricing=True)
    update(db, run.id, cap_nanos=cap_nanos)


def newest(db: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int | None = None) -> list[RunRow]:
    """Return the runs that meet the conditions, newest first."""
    query = sa.select(runs).where(*conditions).order_by(runs.c.created_at.desc()).limit(limit)
    return [to_run(found) for found in db.execute(query)]


def latest(db: sa.Connection, agent: str, source: str, trial: str | None = None) -> RunRow | None:
    """Return the latest run of that kind which a command or an evaluation fed from this source."""
    own = runs.c.agent == agent, runs.c.source == source, runs.c.task_queue.is_(None)
    return next(iter(newest(db, *own, runs.c.trial.is_not_distinct_from(trial), limit=1)), None)


def with_workflows(db: sa.Connection, task_queue: str) -> list[RunRow]:
    """Return the submitted runs that should have an open workflow."""
    return newest(db, runs.c.task_queue == task_queue, runs.c.exhausted, ~runs.c.delivered)[::-1]


def paused(db: sa.Connection, limit: int | None = None) -> list[RunRow]:
    return newest(db, runs.c.fence.is_not(None), ~runs.c.cancelled, ~runs.c.delivered, limit=limit)


def ids_starting(db: sa.Connection, prefix: str, limit: int) -> list[str]:
    return list(db.scalars(sa.select(runs.c.id).where(starts_with(runs.c.id, prefix)).limit(limit)))
