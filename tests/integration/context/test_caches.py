"""Each cache."""

import asyncio
import contextlib
import sqlite3

import pytest

from papayya import MemoryCache, SQLiteCache, db


@pytest.mark.parametrize("kind", ["memory", "file", "sqlite", "postgres"])
def test_it_keeps_expires_and_clears(kind, hosted_on, tmp_path):
    if kind in ("sqlite", "postgres"):
        hosted_on(kind)
    cache = {"memory": MemoryCache(), "file": SQLiteCache(tmp_path / "cache.db")}.get(kind) or db.cache()
    key, value = "".join(map(chr, range(0, 60_000, 7))), {"a\0": ["\ud83d\ude00", 1.5, None]}

    async def use():
        await asyncio.gather(
            cache.set(key, 1, ttl=0), cache.set("gone", 2, ttl=0), cache.set("b", 0, ttl=3600)
        )
        await cache.set(key, value)
        assert [await cache.get(each) for each in (key, "gone", "b", "never")] == [value, None, 0, None]
        await cache.delete("b")
        assert (await cache.get("b"), await cache.get(key)) == (None, value)
        await cache.clear()
        assert await cache.get(key) is None
        with pytest.raises(ValueError, match="ttl"):
            await cache.set("a", 1, ttl="soon")

    asyncio.run(use())


def test_a_file_holds_only_json_and_evicts_when_it_is_asked(tmp_path):
    def rows():
        with contextlib.closing(sqlite3.connect(tmp_path / "cache.db")) as file:
            return file.execute("SELECT key FROM cache_entries").fetchall()

    cache = SQLiteCache(tmp_path / "cache.db")
    asyncio.run(cache.set("old", 1, ttl=0))
    with pytest.raises(TypeError, match="JSON"):
        asyncio.run(cache.set("live", object()))
    assert (rows(), asyncio.run(cache.get("old")), rows()) == ([("old",)], None, [])
