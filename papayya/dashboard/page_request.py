"""One request, as a page or a button sees it."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar, TypeVarTuple
from urllib.parse import parse_qsl

from sqlalchemy import Connection

from papayya._ledger.ledger import Ledger, Operation
from papayya._util.options import whole_number
from papayya._util.threads import result_of, spawn
from papayya.client.client import AsyncResources
from papayya.errors import PapayyaAPIError
from papayya.worker.connections import Connections

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_SLOW_SECONDS, _SLOW_SHARE, _STALE_SECONDS = 0.05, 0.15, 60
_KEPT = 500


@dataclass
class _Sum:
    value: Any
    at: float
    took: float
    renewal: asyncio.Task[Any] | None = None


@dataclass
class Sums:
    """Sums over many items. A slow one is reused while it is renewed, so watching costs little."""

    kept: dict[Hashable, _Sum] = field(default_factory=dict)

    async def get(self, ledger: Ledger, operation: Any, args: tuple[Hashable, ...]) -> Any:
        async def compute() -> Any:
            def timed(db: Any) -> tuple[Any, float]:
                started = time.monotonic()
                return operation(db, *args), time.monotonic() - started

            kept = self.kept
            value, took = await result_of(ledger.read(timed))
            kept.pop(key, None)
            if took > _SLOW_SECONDS:
                kept[key] = _Sum(value, time.monotonic(), took)
                for old in list(kept)[:-_KEPT]:
                    del kept[old]
            return value

        known = self.kept.get(key := (operation, args))
        if known is None or (age := time.monotonic() - known.at) > _STALE_SECONDS:
            return await compute()
        if known.renewal is None and age > known.took / _SLOW_SHARE:
            known.renewal = spawn(_later(compute))
        return known.value

    def forget(self) -> None:
        self.kept = {}


async def _later(work: Any) -> None:
    await asyncio.sleep(0.3)  # SQLite has one reader, and the page that asked goes first.
    await work()


@dataclass(frozen=True)
class PageRequest:
    project: Connections
    ledger: Ledger
    client: AsyncResources
    sums: Sums
    fields: dict[str, str]
    """From the address, and from the form."""

    def __getitem__(self, name: str) -> str:
        if name not in self.fields:
            raise PapayyaAPIError(400, f"This address lacks its {name}.")
        return self.fields[name]

    def get(self, name: str) -> str | None:
        return self.fields.get(name) or None

    def number(self, name: str) -> int | None:
        if (text := self.get(name)) is None:
            return None
        if (number := whole_number(text)) is None or number >= 10**9:
            raise PapayyaAPIError(400, f"{name} must be a whole number, not {text!r}.")
        return number

    async def read(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await result_of(self.ledger.read(operation, *args, **kwargs))

    async def sum(self, operation: Callable[[Connection, *Ts], T], /, *args: *Ts) -> T:
        value: T = await self.sums.get(self.ledger, operation, args)
        return value


def fields_in(encoded: bytes) -> dict[str, str]:
    try:
        return dict(parse_qsl(encoded.decode("latin-1"), keep_blank_values=True, errors="surrogatepass"))
    except ValueError:
        raise PapayyaAPIError(400, "This request is not encoded as UTF-8.") from None
