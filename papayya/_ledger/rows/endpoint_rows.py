"""Stores what processes share about a provider's endpoint, and what each run is waiting for there."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from papayya._ledger.ownership import hosts
from papayya._ledger.provider_tables import delays, endpoints
from papayya._ledger.rows import run_rows
from papayya._ledger.tables import insert_new, upsert_row

T = TypeVar("T")

_UNUSED_SECONDS = 7 * 86400
_LOCK = sa.select(endpoints.c.state).where(endpoints.c.id == sa.bindparam("key")).with_for_update()
_UPDATE = endpoints.update().where(endpoints.c.id == sa.bindparam("key"))


def change(db: sa.Connection, id: str, apply: Callable[[dict[str, Any], float], tuple[Any, T]]) -> T:
    """Replace an endpoint's state. `apply` takes the state and the time, and returns a state and a result."""
    if (stored := db.scalar(_LOCK, {"key": id})) is None:
        now = hosts.now(db)
        db.execute(endpoints.delete().where(endpoints.c.updated_at < now - _UNUSED_SECONDS))
        db.execute(insert_new(db, endpoints), {"id": id, "state": "{}", "updated_at": now})
        stored = db.scalar(_LOCK, {"key": id})
    state, result = apply(json.loads(stored), now := hosts.now(db))
    db.execute(_UPDATE, {"key": id, "state": json.dumps(state), "updated_at": now})
    return result


class Delay(NamedTuple):
    reason: str
    stops_admission: bool
    """The run's items park on it, so starting more of them would only park those too."""


def note_delay(db: sa.Connection, run_id: str, delay: Delay, seconds: float) -> None:
    """Record what a run is waiting for, for this long."""
    if run_rows.get(db, run_id) is not None:
        upsert_row(db, delays, {"run_id": run_id, **delay._asdict(), "until": hosts.now(db) + seconds})


def delay_of(db: sa.Connection, run_id: str) -> Delay | None:
    found = db.execute(sa.select(delays).filter_by(run_id=run_id)).first()
    return Delay(found.reason, found.stops_admission) if found and found.until > hosts.now(db) else None
