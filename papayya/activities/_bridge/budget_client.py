"""Reserves money against a run's cap before each model call, and closes the reservation afterwards."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from papayya._control.operator_actions import record_cancellation
from papayya._fences import FenceViolation
from papayya._ledger.commands.decisions import RUN_CANCELLED
from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.limits import run_budget
from papayya._ledger.limits.run_budget import Bill, BudgetAnswer, Reservation
from papayya._ledger.rows import item_rows, run_rows
from papayya._util.threads import AwaitableFuture
from papayya.durable._records import ledger_rows
from papayya.durable._steps.step_call import Call

_RECHECK_SECONDS = 0.2


@dataclass
class _RunQueue:
    """This process's calls that wait for one run's money. Only the holder of the lock asks the ledger."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    reservation_closed: asyncio.Event = field(default_factory=asyncio.Event)


_queues: weakref.WeakValueDictionary[tuple[str, str], _RunQueue] = weakref.WeakValueDictionary()
"""By the ids of the ledger and the run."""
_reservations: dict[str, tuple[Call, Reservation]] = {}
"""This process's open reservations, by `Call.execution`. A call has at most one at a time."""


class BudgetClient:
    """Handles the reservations of one attempt. It runs on the host's loop, except for `pop_reservation`."""

    def __init__(self, ledger: Ledger, row: item_rows.ItemRow) -> None:
        self._ledger, self._write, self._row = ledger, ledger.write_with_retry, row
        self.has_run = row.run_id != row.id
        self._queue = _queues.setdefault((ledger.id, row.run_id), _RunQueue()) if self.has_run else None
        self._closing: list[AwaitableFuture[None]] = []

    async def reserve(self, call: Call, label: str, gave_up: Callable[[], bool]) -> FenceViolation | None:
        """Reserve budget for one model call. Returns the violation if the run is paused.

        Returns `None` once the money is reserved, if the run has no cap, or if `gave_up()` becomes true.
        """
        row, queue = self._row, self._queue
        if queue is None:
            return None
        self.close_reservation(call)
        try:
            run = await self._ledger.read(run_rows.get, row.run_id)
        except LedgerUnavailable:
            run = await self._write(run_rows.get, row.run_id)
        answer = BudgetAnswer.GO if run is None else run_budget.answer_without_cap(run)
        if answer is BudgetAnswer.GO or isinstance(answer, FenceViolation):
            return answer if isinstance(answer, FenceViolation) else None
        wanted = Reservation(
            id=uuid.uuid4().hex,
            run_id=row.run_id,
            item=row.id,
            host_id=row.host_id or "",
            label=label,
            ceiling_nanos=call.part.ceiling_nanos if call.part and label == call.label else None,
        )
        # Skip the queue if this call blocks others that hold reservations. Waiting for them would deadlock.
        async with contextlib.nullcontext() if call.blocks_loop or _blocked_by(call) else queue.lock:
            while not gave_up():
                queue.reservation_closed.clear()
                answer = await self._write(run_budget.reserve, wanted, _blocked_by(call))
                if isinstance(answer, FenceViolation):
                    return answer
                if answer is BudgetAnswer.GO:
                    _reservations[call.execution] = call, wanted
                    break
                if answer is BudgetAnswer.REPRICE:
                    await self._reprice_run()
                    continue
                if answer is BudgetAnswer.CANCEL:
                    await self._write(record_cancellation, row.id, RUN_CANCELLED)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(queue.reservation_closed.wait(), _RECHECK_SECONDS)
        if gave_up():
            self.close_reservation(call)
        return None

    def pop_reservation(self, execution: str) -> tuple[Reservation, Bill] | None:
        """Take a call's reservation and its cost, for a caller that will close it. It is thread-safe."""
        call, reservation = _reservations.pop(execution, (None, None))
        return (reservation, call.bill) if call and reservation else None

    def close_reservation(self, call: Call) -> None:
        """Close the reservation of a model call that is over, unless its step's commit has done so."""
        if owed := self.pop_reservation(call.execution):
            self._closing = [each for each in self._closing if not each.done()]
            self._closing.append(self._write(run_budget.close_reservation, *owed))
        call.bill = run_budget.UNMADE
        if self._queue is not None:
            self._queue.reservation_closed.set()

    async def wait_until_closed(self) -> None:
        await asyncio.gather(*self._closing)

    async def _reprice_run(self) -> None:
        """Price the run's unpriced steps again, with the prices that this process has."""
        for id in await self._write(ledger_rows.unpriced_items, self._row.run_id):
            await self._write(ledger_rows.reprice_item, id)
        await self._write(run_rows.update, self._row.run_id, needs_repricing=False)


def _blocked_by(call: Call) -> list[str]:
    """The ids of the reservations that cannot close while this call waits.

    They belong to the steps that enclose the call and, if it blocks an event loop, to that loop's steps.
    """
    if call.blocks_loop:
        held = list(_reservations.values())
        return [each.id for owner, each in held if owner.thread == call.thread or owner in call.lineage]
    return [pair[1].id for outer in call.lineage if (pair := _reservations.get(outer.execution))]
