"""Caches slow reads of the ledger, so that a page that refreshes itself puts little load on the database."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

from papayya._settings import Settings
from papayya._util.threads import spawn
from papayya.client.resources.base import Resource

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_SLOW_SECONDS = 0.05
"""A read that is faster than this is not cached."""
_MAX_LOAD = 0.15
"""The share of the database's time that refreshing one entry may take."""
_MAX_AGE_SECONDS = 60
_MAX_ENTRIES = 500
_REFRESH_DELAY_SECONDS = 0.3
"""SQLite has one reader, so a refresh lets the page that caused it finish first."""


@dataclass
class _Entry:
    value: Any
    read_at: float
    seconds_taken: float
    refresh: asyncio.Task[Any] | None = None


class CachingResource(Resource):
    """A resource that may answer a slow read from its cache, while it refreshes that in the background."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._cache: dict[Hashable, _Entry] = {}

    def clear_cache(self) -> None:
        # The dict is replaced, so that a read in progress stores its old result where nobody looks.
        self._cache = {}

    async def _read_cached(self, operation: Callable[[Any, *Ts], T], /, *args: *Ts) -> T:
        key = operation, args

        def timed(db: Any) -> tuple[T, float]:
            started = time.monotonic()
            return operation(db, *args), time.monotonic() - started

        async def read(delay: float = 0) -> T:
            await asyncio.sleep(delay)
            cache = self._cache
            value, seconds = await self._read(timed)
            cache.pop(key, None)
            if seconds > _SLOW_SECONDS:
                cache[key] = _Entry(value, time.monotonic(), seconds)
                for oldest in list(cache)[:-_MAX_ENTRIES]:
                    del cache[oldest]
            return value

        entry = self._cache.get(key)
        if entry is None or (age := time.monotonic() - entry.read_at) > _MAX_AGE_SECONDS:
            return await read()
        if entry.refresh is None and age > entry.seconds_taken / _MAX_LOAD:
            entry.refresh = spawn(read(_REFRESH_DELAY_SECONDS))
        cached: T = entry.value
        return cached
