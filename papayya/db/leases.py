"""Which host may run an item: leases, claims, and what becomes of an item when its host lets go."""

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from papayya.db import items, steps
from papayya.db.items import DETACHED, ItemRow, ItemValues
from papayya.db.tables import hosts
from papayya.db.tables import items as items_table
from papayya.errors import ItemBusy, ItemCancelled, WorkloadPaused
from papayya.processes import is_running, machine, process_mark

LEASE_SECONDS = 8
MAX_CRASHES = 3


class LeaseLost(Exception):
    """Another drive has taken the item, so this one may write nothing."""


@dataclass(frozen=True)
class Lease:
    """One drive's right to write to an item."""

    item: str
    host_id: str
    epoch: int

    def covers(self, row: ItemRow) -> bool:
        return (row.epoch, row.host_id) == (self.epoch, self.host_id)


@dataclass(frozen=True, kw_only=True)
class Release:
    """How a drive ended. Without a status, the item goes on with whichever host takes it next."""

    status: str | None = None
    reason: str | None = None
    pause_reason: str | None = None
    error_code: str | None = None
    wake_at: float | None = None
    result: ItemValues | None = None
    amended: Sequence[steps.StepRow] = ()
    keep_from_workers: bool = False
    active_ms: int = 0


def _now(db: sa.Connection) -> float:
    """The database's clock, which every machine shares."""
    if db.dialect.name == "sqlite":
        return time.time()
    return float(db.execute(sa.select(sa.extract("epoch", sa.func.clock_timestamp()))).scalar_one())


def renew(db: sa.Connection, host_id: str, queues: Sequence[str]) -> None:
    """Extend a host's lease. `queues` are the agents' queues that it serves."""
    now = _now(db)
    lease = {"lease_until": now + LEASE_SECONDS, "queues": json.dumps(queues)}
    if not db.execute(hosts.update().where(hosts.c.id == host_id), lease).rowcount:
        db.execute(hosts.delete().where(hosts.c.lease_until < now - 3600))
        host = {"id": host_id, "machine": machine(), "process": process_mark(os.getpid())}
        db.execute(hosts.insert(), {**host, **lease})


def retire(db: sa.Connection, host_id: str) -> None:
    db.execute(hosts.delete().where(hosts.c.id == host_id))


def is_alive(db: sa.Connection, host_id: str) -> bool:
    host = db.execute(sa.select(hosts).where(hosts.c.id == host_id)).first()
    if host is None or (host.machine == machine() and not is_running(host.process)):
        return False
    return bool(host.lease_until > _now(db))


def served_queues(db: sa.Connection) -> set[str]:
    """The agents' queues that live workers serve. Temporal cannot tell: a full worker does not poll."""
    workers = db.execute(sa.select(hosts.c.id, hosts.c.queues).where(hosts.c.queues != "[]")).all()
    return {queue for id, queues in workers if is_alive(db, id) for queue in json.loads(queues)}


def still_running(db: sa.Connection, host_id: str) -> dict[str, int]:
    """The epoch of each item that this host holds and that nobody has stopped."""
    held = items_table.c.host_id == host_id, items_table.c.status == "running"
    return dict(db.execute(sa.select(items_table.c.id, items_table.c.epoch).where(*held)).all())


def evict_dead_host(db: sa.Connection, id: str, asking_host: str | None = None) -> ItemRow:
    """The item, freed from its host if that has died."""
    row = items.lock(db, id)
    return row if row.host_id == asking_host else _evict(db, row)


def _evict(db: sa.Connection, row: ItemRow) -> ItemRow:
    if row.host_id is None or is_alive(db, row.host_id):
        return row
    row = items.update(db, row, crashes=row.crashes + 1)
    if row.crashes >= MAX_CRASHES and row.status == "running":
        reason = f"its host died {row.crashes} times in a row before another step was recorded"
        return items.move(db, row, "quarantine", reason, host_id=None, quarantine_disposition=None)
    return requeue(db, row) if row.status == "running" else _unhost(db, row)


def _unhost(db: sa.Connection, row: ItemRow) -> ItemRow:
    return items.update(db, row, host_id=None, revision=row.revision + 1)


def requeue(db: sa.Connection, row: ItemRow) -> ItemRow:
    """Leave an item for its next host: a worker if it was submitted, else its caller."""
    if row.submitted:
        return items.move(db, row, "queued", host_id=None)
    reason = "detached: its caller has gone; run it again with the same run_id"
    return items.move(db, row, "paused", reason, pause_reason=DETACHED, host_id=None)


def claim_for_caller(
    db: sa.Connection, new: ItemRow, input: str | None, host_id: str
) -> tuple[ItemRow, bool]:
    """Create or reopen an item in the process that calls it. Also says whether it is new."""
    row, created = items.ensure(db, dataclasses.replace(new, host_id=host_id, epoch=1), input)
    if created:
        return row, True
    if row.host_id not in (None, host_id) and is_alive(db, row.host_id):
        raise ItemBusy(
            f"Item {row.id!r} is being run by {row.host_id}. Wait for it to finish, or stop that process."
        )
    if row.status == "cancelled":
        raise ItemCancelled(f"Item {row.id!r} was cancelled. Use a new run_id to do its work again.")
    if row.status in ("paused", "quarantine") and not row.detached:
        raise WorkloadPaused(row.reason or row.status, row.id)
    call_style = row.call_style if row.submitted else new.call_style
    return _take(db, row, host_id, crashes=0, call_style=call_style, task_queue=new.task_queue), False


def claim_for_worker(db: sa.Connection, id: str, host_id: str, version: str, *, again: bool) -> ItemRow:
    """Take an item that is on offer, and return it either way. `again` also takes a failed one."""
    row = items.lock(db, id)
    if row.host_id == host_id and row.status == "running":
        return _take(db, row, host_id)  # An earlier claim was committed, but its answer was lost.
    row = _evict(db, row)
    if row.host_id is None and (row.offered or row.wake_at is not None or (again and row.status == "failed")):
        return _take(db, row, host_id, agent_version=row.agent_version or version)
    return row


def _take(db: sa.Connection, row: ItemRow, host_id: str, **fields: object) -> ItemRow:
    if row.status in items.FINISHED:
        items.set_result(db, row.id, ItemValues())
    return items.move(db, row, "running", None, host_id=host_id, epoch=row.epoch + 1, **fields)


def hold(db: sa.Connection, lease: Lease) -> ItemRow:
    """The item, locked. A host that was given up for dead gets it back if no other drive has begun."""
    row = items.lock(db, lease.item)
    if row.epoch == lease.epoch and row.host_id is None and (row.status == "queued" or row.detached):
        return items.move(db, row, "running", host_id=lease.host_id)
    return row


def commit_step(db: sa.Connection, lease: Lease, step: steps.StepRow, active_ms: int) -> ItemRow:
    """Record a step on behalf of the drive that holds the item."""
    row = hold(db, lease)
    if not lease.covers(row):
        raise LeaseLost
    return steps.save(db, row, step, active_ms=active_ms, crashes=0 if step.outcome else row.crashes)


def release(db: sa.Connection, lease: Lease, ending: Release) -> ItemRow:
    """End a drive, and return the item as it then stands. What an operator decided meanwhile wins."""
    row = hold(db, lease)
    if not lease.covers(row):
        return row
    for step in ending.amended:
        row = steps.save(db, row, step)
    if row.status != "running":
        return _unhost(db, row)
    if ending.status is None:
        call_style = None if ending.keep_from_workers and not row.submitted else row.call_style
        return requeue(db, items.update(db, row, active_ms=ending.active_ms, call_style=call_style))
    if ending.result is not None:
        items.set_result(db, row.id, ending.result)
    return items.move(
        db,
        row,
        ending.status,
        ending.reason,
        host_id=None,
        pause_reason=ending.pause_reason,
        error_code=ending.error_code,
        wake_at=ending.wake_at,
        active_ms=ending.active_ms,
        quarantine_disposition=None if ending.status == "quarantine" else row.quarantine_disposition,
    )
