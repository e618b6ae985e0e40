"""Caches for your own code. No agent uses one by itself."""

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
from papayya._util.threads import result_of
from papayya.context._storage import json_text


class Cache(Protocol):
    async def get(self, key: str) -> Any:
        """`None` if it is absent or has expired."""

    async def set(self, key: str, value: Any, ttl: float | None = None) -> None:
        """`ttl` is in seconds. `None` never expires."""

    async def delete(self, key: str) -> None: ...

    async def clear(self) -> None: ...


class MemoryCache:
    """Holds any object, within the process."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Any, float]] = {}

    async def get(self, key: str) -> Any:
        value, expires_at = self._entries.get(key, (None, math.inf))
        if expires_at > time.time():
            return value
        self._entries.pop(key, None)
        return None

    async def set(self, key: str, value: Any, ttl: float | None = None) -> None:
        self._entries[key] = value, time.time() + _seconds(ttl)

    async def delete(self, key: str) -> None:
        self._entries.pop(key, None)

    async def clear(self) -> None:
        self._entries.clear()


class _StoredCache:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, key: str) -> Any:
        ledger = await self._open()
        text, has_expired = await result_of(ledger.read(_look_up, _digest(key)))
        if has_expired:
            await result_of(ledger.write(_evict, _digest(key)))
        return None if text is None or has_expired else json.loads(text)

    async def set(self, key: str, value: Any, ttl: float | None = None) -> None:
        row = {"digest": _digest(key), "key": key, "value": json_text.dumps(value, "A stored cache")}
        await result_of((await self._open()).write(_store, row, _seconds(ttl)))

    async def delete(self, key: str) -> None:
        await result_of((await self._open()).write(_remove, digest=_digest(key)))

    async def clear(self) -> None:
        await result_of((await self._open()).write(_remove))

    async def _open(self) -> Ledger:
        if (ledger := await self._database.open()) not in _ready:
            await result_of(ledger.write(_create))
            _ready.add(ledger)
        return ledger


class SQLiteCache(_StoredCache):
    """Holds JSON values in a SQLite file: `db.sqlite_path()` by default."""

    def __init__(self, db_path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(Database(db_path, sqlite=True))


def cache() -> Cache:
    """Holds JSON values in the configured database."""
    return _StoredCache(Database())


def _seconds(ttl: float | None) -> float:
    if ttl is not None and (type(ttl) not in (int, float) or math.isnan(ttl)):
        raise ValueError(f"ttl must be a number of seconds, or None, not {ttl!r}.")
    return math.inf if ttl is None else ttl


def _digest(key: str) -> str:
    """An index cannot hold a key of any length."""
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


def _create(db: sa.Connection) -> None:
    lock_name(db, "cache")
    _TABLES[db.dialect.name].create(db, checkfirst=True)


def _look_up(db: sa.Connection, digest: str) -> tuple[str | None, bool]:
    row = db.execute(_TABLES[db.dialect.name].select().filter_by(digest=digest)).first()
    return (
        (row.value, row.expires_at is not None and row.expires_at <= hosts.now(db)) if row else (None, False)
    )


def _store(db: sa.Connection, row: dict[str, str], seconds: float) -> None:
    upsert_row(
        db,
        _TABLES[db.dialect.name],
        {**row, "expires_at": None if seconds == math.inf else hosts.now(db) + seconds},
    )


def _evict(db: sa.Connection, digest: str) -> None:
    table = _TABLES[db.dialect.name]
    db.execute(table.delete().where(table.c.digest == digest, table.c.expires_at <= hosts.now(db)))


def _remove(db: sa.Connection, /, **which: str) -> None:
    db.execute(_TABLES[db.dialect.name].delete().filter_by(**which))
