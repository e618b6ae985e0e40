"""Renews hosts' leases, and says which hosts are alive and which queues they serve."""

import collections
import json
import os
import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from papayya import _runtime
from papayya._ledger.tables import hosts
from papayya._util.processes import is_running, is_suspended, machine, process_mark

_POSTGRES_CLOCK = sa.extract("epoch", sa.func.clock_timestamp())


def now(db: sa.Connection) -> float:
    """Return the time by the database's clock, which every machine shares."""
    if db.dialect.name == "sqlite":
        return time.time()
    return float(db.execute(sa.select(_POSTGRES_CLOCK)).scalar_one())


def renew(db: sa.Connection, host_id: str, queues: Mapping[str, int]) -> None:
    """Extend a host's lease. `queues` are the agents' queues that it serves, with its slots for each.

    It needs no transaction. Postgres reads its clock as it writes, so a delay cannot shorten the lease.
    """
    moment = sa.literal(time.time()) if db.dialect.name == "sqlite" else _POSTGRES_CLOCK
    lease = {"lease_until": moment + _runtime.current().timings.lease_seconds, "queues": json.dumps(queues)}
    if not db.execute(hosts.update().where(hosts.c.id == host_id).values(lease)).rowcount:
        db.execute(hosts.delete().where(hosts.c.lease_until < moment - 3600))
        host = {"id": host_id, "machine": machine(), "process": process_mark(os.getpid())}
        db.execute(hosts.insert().values({**host, **lease}))


def retire(db: sa.Connection, host_id: str) -> None:
    """End a host's lease at once, when the host stops."""
    db.execute(hosts.delete().where(hosts.c.id == host_id))


def _living(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> dict[str, str]:
    """Return each live host's encoded queues. A host on this machine must also have a live process."""
    # A stalled host may hold SQLite's only write lock, so nothing could renew its lease for it. Instead,
    # its lease lasts up to `stall_seconds` longer, as long as its process can be seen to run.
    moment = now(db)
    grace = _runtime.current().timings.stall_seconds if db.dialect.name == "sqlite" else 0
    living = {}
    for host in db.execute(sa.select(hosts).where(hosts.c.lease_until > moment - grace, *conditions)):
        is_leased = host.lease_until > moment
        if host.machine == machine():
            is_leased = is_running(host.process) and (is_leased or not is_suspended(host.process))
        if is_leased:
            living[host.id] = host.queues
    return living


def is_alive(db: sa.Connection, host_id: str) -> bool:
    return bool(_living(db, hosts.c.id == host_id))


def alive(db: sa.Connection, among: sa.Select[Any] | None = None) -> list[str]:
    return list(_living(db) if among is None else _living(db, hosts.c.id.in_(among)))


def renewing(db: sa.Connection, among: sa.Select[Any]) -> list[str]:
    """The live hosts whose leases have not run out. That leaves out a stalled host of a SQLite ledger."""
    return list(_living(db, hosts.c.id.in_(among), hosts.c.lease_until > now(db)))


def served_queues(db: sa.Connection) -> dict[str, int]:
    """Count live workers' slots on each agent's queue. Temporal cannot, as a full worker does not poll."""
    slots: collections.Counter[str] = collections.Counter()
    for queues in _living(db, hosts.c.queues != "{}").values():
        slots.update(json.loads(queues))
    return dict(slots)
