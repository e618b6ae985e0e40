"""Keeps a window of each agent's latest outcomes, and pauses the agent when too many are bad."""

import sqlalchemy as sa

from papayya._fences import RateRule
from papayya._ledger.tables import agents, insert_new

_GET = sa.select(agents).where(agents.c.name == sa.bindparam("key"))
_LOCK = _GET.with_for_update(key_share=True)
_UPDATE = agents.update().where(agents.c.name == sa.bindparam("key"))


def record_outcome(db: sa.Connection, agent: str, rule: RateRule, *, worked: bool) -> None:
    """Add an item to the agent's window. Once the agent is paused, the window is frozen until `reset`."""
    if not rule.window:
        return
    if worked and (found := db.execute(_GET, {"key": agent}).first()) and found.recent == "0" * rule.window:
        return  # Nothing changes, so the fleet's items need not queue for the agent's lock.
    if (found := db.execute(_LOCK, {"key": agent}).first()) is None:
        db.execute(insert_new(db, agents), {"name": agent, "recent": ""})
        found = db.execute(_LOCK, {"key": agent}).one()
    recent = (found.recent + ("0" if worked else "1"))[-rule.window :]
    if recent != found.recent and found.pause_reason is None:
        db.execute(_UPDATE, {"key": agent, "recent": recent, "pause_reason": rule.violation_reason(recent)})


def pause_reason(db: sa.Connection, agent: str) -> str | None:
    """Return why the agent is paused, or `None` if it is not."""
    found = db.execute(_GET, {"key": agent}).first()
    return found.pause_reason if found else None


def lock(db: sa.Connection, agent: str) -> None:
    db.execute(_LOCK, {"key": agent})


def reset(db: sa.Connection, agent: str) -> None:
    """End the agent's pause, and empty its window."""
    db.execute(_UPDATE, {"key": agent, "recent": "", "pause_reason": None})


def paused_agents(db: sa.Connection) -> dict[str, str]:
    """Return the reason for each agent that is paused."""
    query = sa.select(agents.c.name, agents.c.pause_reason).where(agents.c.pause_reason.is_not(None))
    return dict(db.execute(query).all())
