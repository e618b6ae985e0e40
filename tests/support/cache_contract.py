"""What every cache must do."""

import asyncio

import pytest


def check_keeps_expires_and_clears(cache):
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
