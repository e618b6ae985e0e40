"""Which hosts are alive, and what they serve."""

import collections
import json
import os
import time
from collections.abc import Mapping

import sqlalchemy as sa

from papayya.db.tables import hosts
from papayya.processes import is_running, machine, process_mark

LEASE_SECONDS = 8


def now(db: sa.Connection) -> float:
    """The database's clock, which every machine shares."""
    if db.dialect.name == "sqlite":
        return time.time()
    return float(db.execute(sa.select(sa.extract("epoch", sa.func.clock_timestamp()))).scalar_one())


def renew(db: sa.Connection, host_id: str, queues: Mapping[str, int]) -> None:
    """Extend a host's lease. `queues` are the agents' queues that it serves, with its slots for each."""
    moment = now(db)
    lease = {"lease_until": moment + LEASE_SECONDS, "queues": json.dumps(queues)}
    if not db.execute(hosts.update().where(hosts.c.id == host_id), lease).rowcount:
        db.execute(hosts.delete().where(hosts.c.lease_until < moment - 3600))
        host = {"id": host_id, "machine": machine(), "process": process_mark(os.getpid())}
        db.execute(hosts.insert(), {**host, **lease})


def retire(db: sa.Connection, host_id: str) -> None:
    db.execute(hosts.delete().where(hosts.c.id == host_id))


def _living(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> dict[str, str]:
    leased = db.execute(sa.select(hosts).where(hosts.c.lease_until > now(db), *conditions))
    return {host.id: host.queues for host in leased if host.machine != machine() or is_running(host.process)}


def is_alive(db: sa.Connection, host_id: str) -> bool:
    return bool(_living(db, hosts.c.id == host_id))


def alive(db: sa.Connection) -> list[str]:
    return list(_living(db))


def served_queues(db: sa.Connection) -> dict[str, int]:
    """Live workers' slots on each agent's queue. Temporal cannot tell: a full worker does not poll."""
    slots: collections.Counter[str] = collections.Counter()
    for queues in _living(db, hosts.c.queues != "{}").values():
        slots.update(json.loads(queues))
    return dict(slots)
