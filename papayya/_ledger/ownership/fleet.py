"""Records what each host of a task queue can do, and which codec the task queue uses."""

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

import sqlalchemy as sa

from papayya._ledger import tables
from papayya._ledger.fleet_tables import codec_samples, members
from papayya._ledger.ownership import hosts


@dataclass(frozen=True, kw_only=True)
class Member:
    host: str
    task_queue: str
    is_worker: bool
    has_webhook: bool
    has_codec: bool
    patches: frozenset[str]


class Roster(NamedTuple):
    workers: list[Member]
    """The workers that are up, to which callers leave the shared queues."""
    in_charge: list[Member]
    """The hosts that may be given a workflow: the live workers or, with none up, all the live hosts."""


def join(db: sa.Connection, member: Member) -> None:
    """Store a host's row, and delete those of hosts that are gone."""
    gone = sa.select(members.c.host).where(members.c.host.not_in(sa.select(tables.hosts.c.id)))
    db.execute(members.delete().where(members.c.host.in_(gone.with_for_update(skip_locked=True))))
    tables.upsert_row(db, members, asdict(member) | {"patches": json.dumps(sorted(member.patches))})


def roster(db: sa.Connection, task_queue: str) -> Roster:
    """Read who runs a task queue's workflows.

    A worker that has stopped renewing its lease cannot be relied on, even while its process is alive: it is
    stalled, or this ledger is a copy of the one that it uses.
    """
    everyone = sa.select(members).filter_by(task_queue=task_queue)
    workers = everyone.filter_by(is_worker=True)
    renewing = hosts.renewing(db, among=workers.with_only_columns(members.c.host))
    query = workers if renewing else everyone
    living = hosts.alive(db, among=query.with_only_columns(members.c.host))
    rows = db.execute(query.where(members.c.host.in_(living))).mappings()
    in_charge = [Member(**{**row, "patches": frozenset(json.loads(row["patches"]))}) for row in rows]
    return Roster([each for each in in_charge if each.host in renewing], in_charge)


def codec_sample(db: sa.Connection, task_queue: str) -> bytes | None:
    sample: bytes | None = db.scalar(sa.select(codec_samples.c.payload).filter_by(task_queue=task_queue))
    return sample


def set_codec_sample(db: sa.Connection, task_queue: str, sample: bytes | None) -> None:
    if sample is None:
        db.execute(codec_samples.delete().filter_by(task_queue=task_queue))
    else:
        tables.upsert_row(db, codec_samples, {"task_queue": task_queue, "payload": sample})
