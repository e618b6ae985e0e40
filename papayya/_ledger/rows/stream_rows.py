"""Stores each item's stream: its tokens, tool calls, approvals and questions, numbered from 1."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from papayya._ledger.tables import items
from papayya._ledger.wait_tables import stream_events
from papayya._statuses import FINISHED
from papayya._util.clock import timestamp

KEPT_SECONDS = 24 * 3600
"""How long a stream can still be read after its item has finished."""
_PER_EPOCH = 10**9
_PAGE = 1000

Batch = tuple[int, int, Sequence[dict[str, Any]]]
"""An attempt's epoch, how many events it has written before, and its next events."""

_OWN = stream_events.c.item == sa.bindparam("key")
_LAST = (
    sa.select(stream_events.c.position, stream_events.c.sequence)
    .where(_OWN)
    .order_by(stream_events.c.position.desc())
    .limit(1)
)
_AFTER = (
    sa.select(stream_events.c.position, stream_events.c.event)
    .where(_OWN, stream_events.c.position > sa.bindparam("after"))
    .order_by(stream_events.c.position)
)
_INSERT = stream_events.insert()


def append(db: sa.Connection, id: str, event: dict[str, Any]) -> None:
    """Add an event of the ledger's own to a locked item's stream."""
    position, sequence = db.execute(_LAST, {"key": id}).first() or (0, 0)
    db.execute(_INSERT, _row(id, position + 1, sequence, event))


def append_batches(db: sa.Connection, batches: Mapping[str, Batch]) -> set[str]:
    """Add the events of a host's attempts, by item. It is safe to repeat.

    The events of an attempt that has lost its item are dropped. Returns the ids of the items that were
    locked by others, whose events must be sent again. Waiting for those locks could deadlock.
    """
    wanted = sa.select(items.c.id, items.c.epoch).where(items.c.id.in_(batches))
    epochs = dict(db.execute(wanted.with_for_update(read=True, skip_locked=True)).all())
    rows = []
    for id, (epoch, written, new) in batches.items():
        if epochs.get(id) == epoch:
            position, last = db.execute(_LAST, {"key": id}).first() or (0, 0)
            numbered = [pair for pair in enumerate(new, epoch * _PER_EPOCH + written + 1) if pair[0] > last]
            rows += [_row(id, at, *pair) for at, pair in enumerate(numbered, position + 1)]
    if rows:
        db.execute(_INSERT, rows)
    if missing := batches.keys() - epochs.keys():
        return set(db.scalars(sa.select(items.c.id).where(items.c.id.in_(missing))))
    return set()


def _row(id: str, position: int, sequence: int, event: dict[str, Any]) -> dict[str, Any]:
    stored = {"event": json.dumps(event), "created_at": timestamp()}
    return {"item": id, "position": position, "sequence": sequence, **stored}


def after(db: sa.Connection, id: str, position: int, limit: int | None = None) -> list[tuple[int, Any]]:
    """Return the events after a position, each with its own position."""
    found = db.execute(_AFTER.limit(limit), {"key": id, "after": position})
    return [(at, json.loads(event)) for at, event in found]


def delete_expired(db: sa.Connection) -> bool:
    """Delete one page of the streams whose time is up. Returns whether there may be more."""
    cutoff = timestamp(time.time() - KEPT_SECONDS)
    began_before = stream_events.c.position == 1, stream_events.c.created_at < cutoff
    ended_before = items.c.status.in_(FINISHED), items.c.updated_at < cutoff
    old = sa.select(stream_events.c.item).join(items).where(*began_before, *ended_before).limit(_PAGE)
    ids = db.scalars(old).all()
    db.execute(stream_events.delete().where(stream_events.c.item.in_(ids)))
    return len(ids) == _PAGE
