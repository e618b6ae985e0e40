"""The caches in memory and in a file."""

import asyncio
import contextlib
import sqlite3

import pytest
from cache_contract import check_keeps_expires_and_clears

from papayya import MemoryCache, SQLiteCache


def test_a_file_holds_only_json_and_evicts_when_it_is_asked(tmp_path):
    def rows():
        with contextlib.closing(sqlite3.connect(tmp_path / "cache.db")) as file:
            return file.execute("SELECT key FROM cache_entries").fetchall()

    cache = SQLiteCache(tmp_path / "cache.db")
    asyncio.run(cache.set("old", 1, ttl=0))
    with pytest.raises(TypeError, match="JSON"):
        asyncio.run(cache.set("live", object()))
    assert (rows(), asyncio.run(cache.get("old")), rows()) == ([("old",)], None, [])


def test_each_keeps_expires_and_clears(tmp_path):
    check_keeps_expires_and_clears(MemoryCache())
    check_keeps_expires_and_clears(SQLiteCache(tmp_path / "cache.db"))
