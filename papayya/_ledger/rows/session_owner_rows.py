"""Stores the user that each session belongs to, for a server that knows who is calling."""

import json

import sqlalchemy as sa

from papayya._ledger.people_tables import session_owners
from papayya._ledger.store_tables import sessions, traces, unsaved_turns
from papayya._ledger.tables import item_values, lock_name


def claim(db: sa.Connection, id: str, user_id: str | None, *, is_vouched_for: bool) -> bool:
    """Return whether the user may use the session. If it has no owner yet, it becomes theirs.

    A session that is already in use without an owner goes only to the user who made its turns, unless the
    caller `is_vouched_for`. Without a `user_id`, nobody becomes its owner.
    """
    lock_name(db, f"session {id}")
    if (owner := db.scalar(sa.select(session_owners.c.user_id).filter_by(session=id))) is not None:
        return bool(owner == user_id)
    if not is_vouched_for:
        users = _users_of(db, id)
        is_new = not users and db.scalar(sa.select(sessions.c.id).filter_by(id=id)) is None
        if not (is_new or users == {user_id}):
            return False
    if user_id is not None:
        db.execute(session_owners.insert(), {"session": id, "user_id": user_id})
    return True


def _users_of(db: sa.Connection, id: str) -> set[str | None]:
    """The users that the session's turns were made for, as far as the ledger still has those turns."""
    turns = sa.union(*(sa.select(table.c.item).filter_by(session=id) for table in (traces, unsaved_turns)))
    stored = db.scalars(sa.select(item_values.c.input).where(item_values.c.item.in_(turns)))
    inputs = (json.loads(text or "null") for text in stored)
    users = (each.get("user_id") if isinstance(each, dict) else None for each in inputs)
    return {user if isinstance(user, str) else None for user in users}
