"""Records what each host of a task queue can do, and which codec the task queue uses."""

import json
from dataclasses import asdict, dataclass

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


def join(db: sa.Connection, member: Member) -> None:
    """Store a host's row, and delete those of hosts that are gone."""
    gone = sa.select(members.c.host).where(members.c.host.not_in(sa.select(tables.hosts.c.id)))
    db.execute(members.delete().where(members.c.host.in_(gone.with_for_update(skip_locked=True))))
    tables.upsert_row(db, members, asdict(member) | {"patches": json.dumps(sorted(member.patches))})


def in_charge(db: sa.Connection, task_queue: str) -> list[Member]:
    """The hosts that run a task queue's workflows: its live workers, or without any, all its live hosts."""
    everyone = sa.select(members).filter_by(task_queue=task_queue)
    for query in (everyone.filter_by(is_worker=True), everyone):
        if living := hosts.alive(db, among=query.with_only_columns(members.c.host)):
            rows = db.execute(query.where(members.c.host.in_(living))).mappings()
            return [Member(**{**row, "patches": frozenset(json.loads(row["patches"]))}) for row in rows]
    return []


def codec_sample(db: sa.Connection, task_queue: str) -> bytes | None:
    sample: bytes | None = db.scalar(sa.select(codec_samples.c.payload).filter_by(task_queue=task_queue))
    return sample


def set_codec_sample(db: sa.Connection, task_queue: str, sample: bytes | None) -> None:
    if sample is None:
        db.execute(codec_samples.delete().filter_by(task_queue=task_queue))
    else:
        tables.upsert_row(db, codec_samples, {"task_queue": task_queue, "payload": sample})
