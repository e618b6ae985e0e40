"""Sessions and their messages, a page at a time. Messages are returned as the JSON text that is stored."""

from typing import Any

import sqlalchemy as sa

from papayya._ledger.store_tables import messages, saved_turns, sessions


def newest_sessions(db: sa.Connection, before: str | None, limit: int) -> list[dict[str, Any]]:
    """The sessions that last changed before a time, each with its size, its agents and its first message."""
    query = sa.select(sessions.c.id, sessions.c.updated_at).order_by(sessions.c.updated_at.desc())
    query = query.where(sessions.c.updated_at < before) if before else query
    first = sa.select(messages.c.item).order_by(messages.c.position).limit(1)
    return [
        {
            "id": id,
            "updated_at": updated_at,
            "size": db.scalar(sa.select(sa.func.count()).where(messages.c.session == id)),
            "agents": db.scalars(sa.select(saved_turns.c.agent).filter_by(session=id).distinct()).all(),
            "first_message": db.scalar(first.filter_by(session=id)),
        }
        for id, updated_at in db.execute(query.limit(limit)).all()
    ]


def newest_messages(db: sa.Connection, id: str, before: int | None, limit: int) -> list[Any] | None:
    """The rows of a session's messages before a position, or `None` if there is no such session."""
    if db.scalar(sessions.select().filter_by(id=id)) is None:
        return None
    query = messages.select().filter_by(session=id).order_by(messages.c.position.desc()).limit(limit)
    return list(db.execute(query if before is None else query.where(messages.c.position < before)))
