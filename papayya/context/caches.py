"""Key-value caches for users' own code, such as tools. An agent never uses one by itself."""

import json
import math
import os
import time
import weakref
from typing import Any, Protocol

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.open_databases import Database
from papayya._ledger.ownership import hosts
from papayya._ledger.tables import AnyText, lock_name, upsert_row
from papayya._serialization import digests
from papayya.context._storage import json_text
from papayya.durable import item_links


class Cache(Protocol):
    """A key-value cache whose entries can expire, such as `MemoryCache`, `SQLiteCache` or `db.cache()`."""

    async def get(self, key: str) -> Any:
        """Return the key's value, or `None` if it is absent or has expired."""

    async def set(self, key: str, value: Any, ttl: float | None = None) -> None:
        """Store a value for `ttl` seconds, or for ever if `ttl` is `None`."""

    async def delete(self, key: str) -> None:
        """Remove the key, if it is there."""

    async def clear(self) -> None:
        """Remove every key."""


class MemoryCache:
    """A `Cache` in this process's memory. It can hold any object, and has no limit on its size."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Any, float]] = {}

    async def get(self, key: str) -> Any:
        """Return the key's value, or `None` if it is absent or has expired."""
        value, expires_at = self._entries.get(key, (None, math.inf))
        if expires_at > time.time():
            return value
        self._entries.pop(key, None)
        return None

    async def set(self, key: str, value: Any, ttl: float | None = None) -> None:
        """Store a value for `ttl` seconds, or for ever if `ttl` is `None`."""
        self._entries[key] = value, time.time() + _seconds(ttl)

    async def delete(self, key: str) -> None:
        """Remove the key, if it is there."""
        self._entries.pop(key, None)

    async def clear(self) -> None:
        """Remove every key."""
        self._entries.clear()


class _StoredCache:
    """A cache in a table that is created on first use. An expired entry is deleted when it is next read."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, key: str) -> Any:
        """Return the key's value, or `None` if it is absent or has expired."""
        ledger = await self._open()
        text, has_expired = await ledger.read(_look_up, _digest(key))
        if has_expired:
            await ledger.write(_evict, _digest(key))
        return None if text is None or has_expired else json.loads(text)

    async def set(self, key: str, value: Any, ttl: float | None = None) -> None:
        """Store a value for `ttl` seconds, or for ever if `ttl` is `None`.

        Raises:
            TypeError: The key is not a string, or the value is not JSON data.
            ValueError: `ttl` is not a number.
        """
        row = {"digest": _digest(key), "key": key, "value": json_text.dumps(value, "A stored cache")}
        ledger = await self._open()
        store = item_links.tied(ledger, _store, lambda _: {"cache": row["digest"]})
        await ledger.write(store, row, _seconds(ttl))

    async def delete(self, key: str) -> None:
        """Remove the key, if it is there."""
        await (await self._open()).write(_remove, digest=_digest(key))

    async def clear(self) -> None:
        """Remove every key."""
        await (await self._open()).write(_remove)

    async def _open(self) -> Ledger:
        if (ledger := await self._database.open()) not in _ready:
            await ledger.write(_create)
            _ready.add(ledger)
        return ledger


class SQLiteCache(_StoredCache):
    """A `Cache` of JSON values in a SQLite file, which outlives the process.

    Args:
        db_path: The file, by default `db.sqlite_path()`. A relative path starts from the project's root.
    """

    def __init__(self, db_path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(Database(db_path, sqlite=True))


def cache() -> Cache:
    """Return a `Cache` of JSON values in the configured database, shared by every process that uses it."""
    return _StoredCache(Database())


def _seconds(ttl: float | None) -> float:
    if ttl is not None and (type(ttl) not in (int, float) or math.isnan(ttl)):
        raise ValueError(f"ttl must be a number of seconds, or None, not {ttl!r}.")
    return math.inf if ttl is None else ttl


def _digest(key: str) -> str:
    """The primary key for a cache key, since an index cannot hold very long text."""
    if not isinstance(key, str):
        raise TypeError(f"A cache's key must be a string, not a {type(key).__name__}.")
    return digests.digest(key)


_ready: weakref.WeakSet[Ledger] = weakref.WeakSet()
# A Postgres database may be shared with an application that has a `cache_entries` of its own.
_TABLES = {
    dialect: sa.Table(
        name,
        sa.MetaData(),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("key", AnyText, nullable=False),
        sa.Column("value", AnyText, nullable=False),
        sa.Column("expires_at", sa.Double),
    )
    for dialect, name in (("sqlite", "cache_entries"), ("postgresql", "papayya_cache_entries"))
}


def table_in(db: sa.Connection) -> sa.Table | None:
    """The table of entries, or `None` if no cache has been used in this database."""
    table = _TABLES[db.dialect.name]
    return table if sa.inspect(db).has_table(table.name) else None


def _create(db: sa.Connection) -> None:
    lock_name(db, "cache")
    _TABLES[db.dialect.name].create(db, checkfirst=True)


def _look_up(db: sa.Connection, digest: str) -> tuple[str | None, bool]:
    """The entry's JSON text, or `None`, and whether the entry has expired."""
    row = db.execute(_TABLES[db.dialect.name].select().filter_by(digest=digest)).first()
    if row is None:
        return None, False
    return row.value, row.expires_at is not None and row.expires_at <= hosts.now(db)


def _store(db: sa.Connection, row: dict[str, str], seconds: float) -> None:
    expires_at = None if seconds == math.inf else hosts.now(db) + seconds
    upsert_row(db, _TABLES[db.dialect.name], {**row, "expires_at": expires_at})


def _evict(db: sa.Connection, digest: str) -> None:
    table = _TABLES[db.dialect.name]
    db.execute(table.delete().where(table.c.digest == digest, table.c.expires_at <= hosts.now(db)))


def _remove(db: sa.Connection, /, **which: str) -> None:
    db.execute(_TABLES[db.dialect.name].delete().filter_by(**which))
