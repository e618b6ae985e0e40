"""Asks the ledger, before each model call, whether the item's run may make it."""

import asyncio
import contextlib
import uuid
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from papayya.activities.site import Site
from papayya.db import runs, spend
from papayya.db.items import ItemRow
from papayya.db.ledger import LedgerUnavailable
from papayya.db.spend import Answer, Reservation
from papayya.durable import rows
from papayya.durable.calls import Call
from papayya.fences import Trip
from papayya.threads import result_of

_RECHECK_SECONDS = 0.2


@dataclass
class _Line:
    """This process's calls that wait for one run's money. Only the first of them keeps asking."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    settled: asyncio.Event = field(default_factory=asyncio.Event)


_lines: weakref.WeakValueDictionary[tuple[str, str], _Line] = weakref.WeakValueDictionary()


class Allowance:
    """One drive's reservations. It lives on the host's loop."""

    def __init__(self, site: Site, row: ItemRow) -> None:
        self.reserved: dict[str, str] = {}
        """The id of each open one, by its call's execution."""
        self._ledger, self._row = site.ledger, row
        self._line = _lines.setdefault((site.ledger.id, row.run_id), _Line())
        self._closing: list[Future[None]] = []

    def governs(self, call: Call) -> bool:
        return call.spends and self._row.run_id != self._row.id

    async def obtain(self, call: Call, over: asyncio.Future[Any]) -> Trip | None:
        """Wait until the call's next attempt is paid for, or is refused, or is `over` unmade."""
        row, ledger, line = self._row, self._ledger, self._line
        try:
            run = await result_of(ledger.read(runs.get, row.run_id))
        except LedgerUnavailable:
            run = await result_of(ledger.insist(runs.get, row.run_id))
        answer = Answer.GO if run is None else spend.answer_without_cap(run)
        if answer is Answer.GO or isinstance(answer, Trip):
            return answer if isinstance(answer, Trip) else None
        wanted = Reservation(
            id=uuid.uuid4().hex, run_id=row.run_id, item=row.id, host_id=row.host_id or "", label=call.label
        )
        # A call inside another could otherwise wait for its own enclosing call to settle.
        nested = any(outer.execution in self.reserved for outer in call.lineage)
        async with contextlib.nullcontext() if nested else line.turn:
            while not over.done():
                line.settled.clear()
                answer = await result_of(ledger.insist(spend.reserve, wanted, may_wait=not nested))
                if isinstance(answer, Trip):
                    return answer
                if answer is Answer.GO:
                    self.reserved[call.execution] = wanted.id
                    break
                if answer is Answer.REPRICE:
                    await self._reprice()
                    continue
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(line.settled.wait(), _RECHECK_SECONDS)
        if over.done():
            self.close(call)
        return None

    def close(self, call: Call, *, paid: bool = False) -> None:
        """The call's attempt is over. A `paid` one was settled when its step was recorded."""
        lost, call.billable = call.billable, False
        if (id := self.reserved.pop(call.execution, None)) is not None:
            self._line.settled.set()
            if not paid:
                self._closing = [each for each in self._closing if not each.done()]
                self._closing.append(self._ledger.insist(spend.close, id, lost=lost))

    async def closed(self) -> None:
        await asyncio.gather(*map(result_of, self._closing))

    async def _reprice(self) -> None:
        ledger, run_id = self._ledger, self._row.run_id
        for id in await result_of(ledger.insist(rows.unpriced_items, run_id)):
            await result_of(ledger.insist(rows.reprice_item, id))
        await result_of(ledger.insist(runs.update, run_id, needs_repricing=False))
