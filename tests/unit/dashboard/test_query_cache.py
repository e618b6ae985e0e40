"""Slow reads are reused while they are refreshed, and fast ones are never reused."""

import asyncio
import types

import pytest

from papayya._settings import Settings
from papayya.client._dashboard import query_cache


class Counter(query_cache.CachingResource):
    """Each read gives the next number, and moves a clock of its own by the seconds that it is asked to."""

    def __init__(self):
        super().__init__(Settings.load())
        self.now = self.reads = 0

    async def _read(self, operation):
        return operation(None)

    def count(self, db, seconds):
        self.now, self.reads = self.now + seconds, self.reads + 1
        return self.reads

    def get(self, seconds):
        async def read_and_let_it_refresh():
            value = await self._read_cached(self.count, seconds)
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
            return value

        return asyncio.run(read_and_let_it_refresh())


@pytest.fixture
def counter(monkeypatch):
    counter = Counter()
    monkeypatch.setattr(query_cache, "time", types.SimpleNamespace(monotonic=lambda: counter.now))
    monkeypatch.setattr(query_cache, "_REFRESH_DELAY_SECONDS", 0)
    return counter


def test_a_fast_read_is_always_current(counter):
    assert [counter.get(0.01) for _ in range(3)] == [1, 2, 3]


def test_a_slow_read_is_reused_and_then_refreshed_in_the_background(counter):
    assert [counter.get(1), counter.get(1), counter.reads] == [1, 1, 1]
    counter.now += 10
    assert [counter.get(1), counter.get(1), counter.reads] == [1, 2, 2]


def test_an_old_or_cleared_result_is_not_shown(counter):
    counter.get(1)
    counter.now += 61
    assert counter.get(1) == 2
    counter.clear_cache()
    assert counter.get(1) == 3
