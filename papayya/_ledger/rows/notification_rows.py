"""Stores each notification in the transaction that causes it, so that a crash cannot lose one.

Nothing is stored by a process that has no webhook.
"""

import json
import uuid
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import sqlalchemy as sa

from papayya._ledger.tables import insert_new
from papayya._ledger.wait_tables import notifications
from papayya._settings import has_webhook
from papayya._util.clock import timestamp

Type = Literal["approval.waiting", "question.waiting", "run.paused", "run.ended"]
NEW, STARTED = "new", "started"
"""A notification's status is one of these until it has been tried, and then says how that went."""


class _Item(Protocol):
    id: str
    run_id: str
    agent: str
    item_id: str | None
    partition_key: str | None


@dataclass(frozen=True)
class Notification:
    id: str
    type: Type
    subject: str
    """The id of the item or the run that it is about."""
    data: dict[str, Any]
    status: str
    created_at: str


def add(db: sa.Connection, type: Type, subject: str, data: dict[str, Any], key: str | None = None) -> None:
    """Store a notification, unless one has this key."""
    if has_webhook():
        row = {"id": f"msg_{uuid.uuid4().hex}", "key": key, "type": type, "subject": subject}
        stored = {"data": json.dumps(data), "status": NEW, "created_at": timestamp()}
        db.execute(insert_new(db, notifications), row | stored)


def add_for_item(
    db: sa.Connection, type: Type, item: _Item, data: dict[str, Any], expires_at: float | None
) -> None:
    """Store that an item waits for a person."""
    about = {name: getattr(item, name) for name in ("id", "agent", "item_id", "partition_key")}
    deadline = {"expires_at": expires_at and timestamp(expires_at)}
    add(db, type, item.id, {**about, "group_id": item.run_id, **data, **deadline})


def key_of(type: Type, run_id: str) -> str:
    return f"{type} {run_id}"


def forget_run(db: sa.Connection, run_id: str) -> None:
    """Note that a run goes on, so that its next pause or end is a new notification."""
    if not has_webhook():
        return
    keys = [key_of("run.paused", run_id), key_of("run.ended", run_id)]
    db.execute(notifications.update().where(notifications.c.key.in_(keys)), {"key": None})


def get(db: sa.Connection, id: str) -> Notification | None:
    found = db.execute(sa.select(notifications).filter_by(id=id)).first()
    if found is None:
        return None
    return Notification(id, found.type, found.subject, json.loads(found.data), found.status, found.created_at)


def unstarted(db: sa.Connection, limit: int) -> list[str]:
    """The ids of the oldest notifications that have no workflow yet."""
    query = sa.select(notifications.c.id).filter_by(status=NEW).order_by(notifications.c.created_at)
    return list(db.scalars(query.limit(limit)))


def mark_started(db: sa.Connection, ids: list[str]) -> None:
    started = notifications.update().where(notifications.c.id.in_(ids), notifications.c.status == NEW)
    db.execute(started, {"status": STARTED})


def any_untried(db: sa.Connection, since: str) -> bool:
    """Whether a notification that was stored since this time has not been tried once."""
    untried = notifications.c.status.in_((NEW, STARTED)), notifications.c.created_at >= since
    return bool(db.scalar(sa.select(sa.exists().where(*untried))))


def set_status(db: sa.Connection, id: str, status: str) -> None:
    db.execute(notifications.update().filter_by(id=id), {"status": status})
