"""Sessions in papayya's own tables."""

import collections
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from papayya._ledger import store_tables as tables
from papayya._ledger.open_databases import Database
from papayya._ledger.tables import insert_new, lock_name, upsert_row
from papayya._util.clock import timestamp
from papayya._util.options import CountOrZero, check_value
from papayya.context._storage import json_text, unsaved_turns
from papayya.context.sessions import Session, SessionMessage, SessionStore, SessionSummary
from papayya.durable import active_context, item_links
from papayya.durable.item_creation import check_id
from papayya.errors import SessionNotFound, UserError
from papayya.models._protocols.fields import field
from papayya.models._wire import request_cleanup
from papayya.models.interface import ConversationItem

_MESSAGES, _EXCHANGES = tables.messages.c, tables.saved_turns


class Owner(NamedTuple):
    """Whose a message is, as far as that is known. Erasure finds messages by it."""

    user_id: str | None = None
    partition_key: str | None = None


class StoredSession(Session):
    """A session in a SQLite or Postgres database. Each method is one transaction."""

    def __init__(self, session_id: str, database: Database, user_id: str | None) -> None:
        check_id("A session's id", session_id, UserError)
        self.session_id, self.user_id, self._database = session_id, user_id, database

    async def get_items(self, limit: int | None = None) -> list[ConversationItem]:
        """Return the messages, oldest first. With `limit`, return only that many of the newest."""
        check_value("limit", limit, CountOrZero)
        return (await (await self._database.open()).read(load, self.session_id, limit))[1]

    async def add_items(self, items: list[ConversationItem]) -> None:
        """Append messages. Raises `TypeError` unless they are a list of dicts of JSON data."""
        if written := encode_messages(items):
            await self._write(_append, written)

    async def set_items(self, items: list[ConversationItem]) -> None:
        """Replace all the messages, atomically."""
        await self._write(_replace, encode_messages(items))

    async def pop_item(self) -> ConversationItem | None:
        """Remove the newest message and return it, or return `None` if there is none."""
        return await (await self._database.open()).write(_pop, self.session_id)

    async def clear_session(self) -> None:
        """Delete the session and its messages. Its turns' items and traces stay, until `client.erase`."""
        await (await self._database.open()).write(_clear, self.session_id)

    async def _write(
        self, operation: Callable[[sa.Connection, str, list[str], Owner], None], written: list[str]
    ) -> None:
        ledger, frame = await self._database.open(), active_context.current()
        user_id = None if self.user_id is None else str(self.user_id)
        owner = Owner(user_id, frame.attempt.checkpoint.partition_key if frame else None)
        write = item_links.tied(ledger, operation, lambda _: {"session": self.session_id})
        await ledger.write(write, self.session_id, written, owner)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.session_id!r})"


class SQLiteSession(StoredSession):
    """A session in a SQLite file, even when the configured database is Postgres.

    Example:
        ```python
        agent.run_sync("Hello", session=SQLiteSession("ann-1", "chats.db"))
        ```

    Args:
        session_id: The conversation's id. Its first message creates it.
        db_path: The file, by default `db.sqlite_path()`. A relative path starts from the project's root.
        user_id: The user whose memories the session's runs use.

    Raises:
        UserError: `session_id` is not a valid id.
    """

    def __init__(
        self, session_id: str, db_path: str | os.PathLike[str] | None = None, *, user_id: str | None = None
    ) -> None:
        super().__init__(session_id, Database(db_path, sqlite=True), user_id)


def session(session_id: str, *, user_id: str | None = None) -> Session:
    """Return the session with this id in the configured database. Its first message creates it.

    `user_id` is the user whose memories the session's runs use. Raises `UserError` if the id is not valid.
    """
    return StoredSession(session_id, Database(), user_id)


def is_in_configured_database(session: object) -> bool:
    """Whether any process can find this session from its id alone."""
    return type(session) is StoredSession


def sessions() -> SessionStore:
    """Return a `SessionStore` that lists and reads the sessions in the configured database."""
    return _Sessions()


class _Sessions:
    async def listing(self, *, agent: str | None = None) -> list[SessionSummary]:
        return await (await Database().open()).read(_listing, agent)

    async def messages(self, session_id: str) -> list[SessionMessage]:
        return await (await Database().open()).read(_transcript, session_id)


def encode_messages(items: Sequence[ConversationItem]) -> list[str]:
    """The messages as they are stored. Raises `TypeError` unless they are dicts of JSON data."""
    if not (isinstance(items, list | tuple) and all(isinstance(item, dict) for item in items)):
        raise TypeError('A session takes a list of messages, each like {"role": "user", "content": "Hi"}.')
    return [json_text.dumps(item, "A session's message") for item in items]


def load(db: sa.Connection, id: str, limit: int | None = None) -> tuple[int, list[ConversationItem]]:
    """The session's revision and its messages. The messages are never older than the revision."""
    revision = _revision(db, id)
    query = sa.select(_MESSAGES.item).where(_MESSAGES.session == id).order_by(_MESSAGES.position.desc())
    return revision, [json.loads(text) for text in db.scalars(query.limit(limit)).all()[::-1]]


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """What one run adds to a session."""

    key: str
    """It is stored, which makes saving the exchange a second time harmless."""
    first_agent: str
    trace: str
    owner: Owner
    messages: list[str]
    agents: list[str | None]
    """For each message, the agent that made the reply or called the tool."""
    compacted: tuple[int, list[str]] | None
    """A revision and a whole compacted conversation, which replaces a session still at that revision."""


def save_exchange(db: sa.Connection, id: str, exchange: Exchange) -> None:
    """Append the messages of one run, unless they were saved before."""
    lock_name(db, f"session {id}")
    unsaved_turns.remove(db, exchange.trace)
    if db.scalar(sa.select(_EXCHANGES.c.id).filter_by(session=id, id=exchange.key)):
        return
    revision, compacted = exchange.compacted or (0, None)
    replaces = compacted is not None and revision == _revision(db, id)
    # They are appended even before a replacement, so that those which it keeps have their origins.
    origins = [_Origin(None, agent, exchange.trace, *exchange.owner) for agent in exchange.agents]
    _insert(db, id, exchange.messages, origins)
    if replaces:
        _replace(db, id, compacted or [], exchange.owner)
    db.execute(insert_new(db, _EXCHANGES), {"session": id, "id": exchange.key, "agent": exchange.first_agent})


def time_of_message(db: sa.Connection, id: str, position: int) -> str | None:
    """When the first message at or after this position was saved, or `None` if there is none."""
    query = sa.select(_MESSAGES.created_at).where(_MESSAGES.session == id, _MESSAGES.position >= position)
    created_at: str | None = db.scalar(query.order_by(_MESSAGES.position).limit(1))
    return created_at


def _revision(db: sa.Connection, id: str) -> int:
    return db.scalar(sa.select(tables.sessions.c.revision).filter_by(id=id)) or 0


class _Origin(NamedTuple):
    """When a message was first saved, by which agent, in which turn, and for whom."""

    created_at: str | None = None
    agent: str | None = None
    trace: str | None = None
    user_id: str | None = None
    partition_key: str | None = None


def _append(db: sa.Connection, id: str, items: Sequence[str], owner: Owner) -> None:
    _insert(db, id, items, [_Origin(**owner._asdict())] * len(items))


def _insert(db: sa.Connection, id: str, items: Sequence[str], origins: Sequence[_Origin]) -> None:
    """Add messages and raise the revision, even if there are none."""
    lock_name(db, f"session {id}")
    last, now = _revision(db, id), timestamp()
    upsert_row(db, tables.sessions, {"id": id, "revision": last + max(len(items), 1), "updated_at": now})
    rows = [
        {"session": id, "position": last + n, "item": item, **origin._asdict()}
        | {"created_at": origin.created_at or now}
        for n, (item, origin) in enumerate(zip(items, origins, strict=True), 1)
    ]
    if rows:
        db.execute(tables.messages.insert(), rows)


def _replace(db: sa.Connection, id: str, items: Sequence[str], owner: Owner) -> None:
    """Replace all the messages. One that was already there keeps its origin."""
    lock_name(db, f"session {id}")
    removal = tables.messages.delete().filter_by(session=id).returning(tables.messages)
    earlier = collections.defaultdict(list)
    for row in sorted(db.execute(removal), key=lambda row: row.position):
        earlier[row.item].append(_Origin(*(getattr(row, name) for name in _Origin._fields)))
    new = _Origin(**owner._asdict())
    _insert(db, id, items, [earlier[item].pop() if earlier[item] else new for item in items[::-1]][::-1])


def _pop(db: sa.Connection, id: str) -> ConversationItem | None:
    lock_name(db, f"session {id}")
    newest = sa.select(sa.func.max(_MESSAGES.position)).where(_MESSAGES.session == id).scalar_subquery()
    removal = tables.messages.delete().where(_MESSAGES.session == id, _MESSAGES.position == newest)
    if (text := db.scalar(removal.returning(_MESSAGES.item))) is None:
        return None
    _insert(db, id, [], [])
    return dict(json.loads(text))


def _clear(db: sa.Connection, id: str) -> None:
    lock_name(db, f"session {id}")
    db.execute(tables.sessions.delete().filter_by(id=id))
    unsaved_turns.remove_finished(db, id)


def _listing(db: sa.Connection, agent: str | None) -> list[SessionSummary]:
    columns, saved = tables.sessions.c, _EXCHANGES.c
    query = sa.select(columns.id, columns.updated_at).order_by(columns.updated_at.desc())
    if agent is not None:
        query = query.where(sa.exists().where(saved.session == columns.id, saved.agent == agent))
    return [SessionSummary(*row) for row in db.execute(query)]


def _transcript(db: sa.Connection, id: str) -> list[SessionMessage]:
    if not _revision(db, id):
        remedy = "`db.sessions().listing()` gives those that exist."
        raise SessionNotFound(f"There is no session {id!r}. {remedy}")
    query = sa.select(_MESSAGES.created_at, _MESSAGES.item).filter_by(session=id).order_by(_MESSAGES.position)
    return [readable_message(*row) for row in db.execute(query)]


def readable_message(created_at: str, stored: str) -> SessionMessage:
    """A stored message in the form that is shown to people."""
    item = json.loads(stored)
    calls = (field(call, "function") for call in item.get("tool_calls") or ())
    shown = [f"{field(call, 'name')}({field(call, 'arguments')})" for call in calls]
    text = "\n".join(filter(None, [request_cleanup.text_of(item.get("content")), *shown]))
    return SessionMessage(created_at, str(item.get("role", "")), text)
