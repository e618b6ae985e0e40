"""A small record that every process on a ledger reads and changes."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import pydantic

from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import endpoint_rows
from papayya._util.log import logger

S = TypeVar("S")
T = TypeVar("T")


class SharedState(Generic[S]):
    """One instance of the dataclass `kind`. Without a ledger, only this process has it."""

    def __init__(
        self, kind: type[S], id: str, ledger: Ledger | None, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._adapter, self._id, self._ledger, self._loop = _adapter(kind), id, ledger, loop
        self.latest = kind()
        """The record as this process last saw it. Changing it has no effect on other processes."""
        self._offset = time.time() - loop.time()
        self._lock = asyncio.Lock()
        self._is_failing = False

    def now(self) -> float:
        """The time by the ledger's clock, as well as this process can tell. Any thread may call this."""
        return self._loop.time() + self._offset

    async def change(self, apply: Callable[[S, float], T]) -> T:
        """Call `apply` with the record and the time, and store its changes. It may be called twice."""

        def on_stored(stored: dict[str, Any], now: float) -> tuple[Any, tuple[S, float, T]]:
            state: S = self._adapter.validate_python(stored)
            result = apply(state, now)
            return self._adapter.dump_python(state), (state, now, result)

        async with self._lock:
            if (changed := await self._change_in_ledger(on_stored)) is None:
                _, changed = on_stored(self._adapter.dump_python(self.latest), self.now())
            self.latest, now, result = changed
            self._offset = now - self._loop.time()
            return result

    async def _change_in_ledger(self, change: Callable[[dict[str, Any], float], tuple[Any, T]]) -> T | None:
        """Returns `None` without a ledger, or after an error that a retry would not cure."""
        if self._ledger is None:
            return None
        try:
            changed: T = await self._ledger.write_with_retry(endpoint_rows.change, self._id, change)
        except Exception as error:  # Requests wait for this, and would otherwise wait for ever.
            if not self._is_failing:
                logger.warning("A provider's limits could not be shared through the ledger: %s", error)
            self._is_failing = True
            return None
        self._is_failing = False
        return changed


_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)
