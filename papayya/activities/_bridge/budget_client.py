"""Asks the ledger, before each model call, whether the item's run may make it."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from papayya._control.workflow_client import WorkflowClient
from papayya._fences import FenceViolation
from papayya._ledger.commands import decisions
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.limits import run_budget
from papayya._ledger.limits.run_budget import Bill, BudgetAnswer, Reservation
from papayya._ledger.rows import run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.threads import result_of
from papayya.durable._records import ledger_rows
from papayya.durable._steps.step_call import Call

_RECHECK_SECONDS = 0.2


@dataclass
class _Line:
    """This process's calls that wait for one run's money. Only the first of them keeps asking."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    settled: asyncio.Event = field(default_factory=asyncio.Event)


_lines: weakref.WeakValueDictionary[tuple[str, str], _Line] = weakref.WeakValueDictionary()
_open: dict[str, tuple[Call, Reservation]] = {}
"""This process's reservations, by their calls' executions. A call has one at a time."""


class BudgetClient:
    """One drive's dealings with its run. It lives on the host's loop."""

    def __init__(self, workflows: WorkflowClient, row: ItemRow) -> None:
        self._ledger, self._row = workflows.ledger, row
        self.has_run = row.run_id != row.id
        self._line = _lines.setdefault((workflows.ledger.id, row.run_id), _Line()) if self.has_run else None
        self._settling: list[Future[None]] = []

    async def obtain(self, call: Call, label: str, over: Callable[[], bool]) -> FenceViolation | None:
        """Wait until a model call for this step is paid for, or is refused, or is `over` unmade."""
        row, ledger, line = self._row, self._ledger, self._line
        if line is None:
            return None
        self.settle(call)
        try:
            run = await result_of(ledger.read(run_rows.get, row.run_id))
        except LedgerUnavailable:
            run = await result_of(ledger.write_with_retry(run_rows.get, row.run_id))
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
        # One that keeps others from settling cannot queue behind a call that waits for them.
        async with contextlib.nullcontext() if call.blocks_loop or _stalled_by(call) else line.turn:
            while not over():
                line.settled.clear()
                answer = await result_of(
                    ledger.write_with_retry(run_budget.reserve, wanted, _stalled_by(call))
                )
                if isinstance(answer, FenceViolation):
                    return answer
                if answer is BudgetAnswer.GO:
                    _open[call.execution] = call, wanted
                    break
                if answer is BudgetAnswer.REPRICE:
                    await self._reprice()
                    continue
                if answer is BudgetAnswer.CANCEL:
                    why = decisions.RUN_CANCELLED
                    await result_of(
                        ledger.write_with_retry(
                            decisions.apply_signal, row.id, action="cancel", request_id=why, reason=why
                        )
                    )
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(line.settled.wait(), _RECHECK_SECONDS)
        if over():
            self.settle(call)
        return None

    def take(self, execution: str) -> tuple[Reservation, Bill] | None:
        """What the call owes, for whoever will settle it. It is safe on any thread."""
        call, reservation = _open.pop(execution, (None, None))
        return (reservation, call.bill) if call and reservation else None

    def settle(self, call: Call) -> None:
        """The call's latest model call is over. Settle it, unless recording its step has done that."""
        if owed := self.take(call.execution):
            self._settling = [each for each in self._settling if not each.done()]
            self._settling.append(self._ledger.write_with_retry(run_budget.close_reservation, *owed))
        call.bill = run_budget.UNMADE
        if self._line is not None:
            self._line.settled.set()

    async def settled(self) -> None:
        await asyncio.gather(*map(result_of, self._settling))

    async def _reprice(self) -> None:
        ledger, run_id = self._ledger, self._row.run_id
        for id in await result_of(ledger.write_with_retry(ledger_rows.unpriced_items, run_id)):
            await result_of(ledger.write_with_retry(ledger_rows.reprice_item, id))
        await result_of(ledger.write_with_retry(run_rows.update, run_id, needs_repricing=False))


def _stalled_by(call: Call) -> list[str]:
    """The reservations that cannot settle while this call waits: those around it, or on a loop it blocks."""
    if call.blocks_loop:
        held = [
            pair for pair in list(_open.values()) if pair[0].thread == call.thread or pair[0] in call.lineage
        ]
    else:
        held = [pair for outer in call.lineage if (pair := _open.get(outer.execution))]
    return [reservation.id for _, reservation in held]
