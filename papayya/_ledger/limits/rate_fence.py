"""How each agent's latest items turned out, which is what the rate fence goes by."""

import sqlalchemy as sa

from papayya._fences import RateRule
from papayya._ledger.tables import agents, insert_new

_GET = sa.select(agents).where(agents.c.name == sa.bindparam("key"))
_LOCK = _GET.with_for_update(key_share=True)
_UPDATE = agents.update().where(agents.c.name == sa.bindparam("key"))


def record_outcome(db: sa.Connection, agent: str, rule: RateRule, *, worked: bool) -> None:
    """Add an item to the window. Once tripped, the fence holds until it is reset."""
    if not rule.window:
        return
    if (found := db.execute(_LOCK, {"key": agent}).first()) is None:
        db.execute(insert_new(db, agents), {"name": agent, "recent": ""})
        found = db.execute(_LOCK, {"key": agent}).one()
    recent = (found.recent + ("0" if worked else "1"))[-rule.window :]
    if recent != found.recent and found.pause_reason is None:
        db.execute(_UPDATE, {"key": agent, "recent": recent, "pause_reason": rule.violation_reason(recent)})


def pause_reason(db: sa.Connection, agent: str) -> str | None:
    found = db.execute(_GET, {"key": agent}).first()
    return found.pause_reason if found else None


def lock(db: sa.Connection, agent: str) -> None:
    db.execute(_LOCK, {"key": agent})


def reset(db: sa.Connection, agent: str) -> None:
    db.execute(_UPDATE, {"key": agent, "recent": "", "pause_reason": None})


def paused_agents(db: sa.Connection) -> dict[str, str]:
    """The agents that the fence holds, with its reasons."""
    query = sa.select(agents.c.name, agents.c.pause_reason).where(agents.c.pause_reason.is_not(None))
    return dict(db.execute(query).all())
