"""Reserves money against a run's cap before each model call, and closes the reservation afterwards."""

import asyncio
import collections
import contextlib
import functools
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from papayya._control.operator_actions import record_cancellation
from papayya._fences import NANOS, FenceViolation
from papayya._ledger.commands.decisions import RUN_CANCELLED
from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.limits import quick_budget, run_budget
from papayya._ledger.limits.run_budget import Bill, BudgetAnswer, Reservation
from papayya._ledger.rows import item_rows, run_rows
from papayya._util.log import logger
from papayya._util.recent import Recent
from papayya._util.threads import AwaitableFuture, post
from papayya.durable._records import ledger_rows
from papayya.durable._steps.step_call import Call, Hold
from papayya.models.prices import cost_ceiling

_RECHECK_SECONDS = 0.2
_TRUST_SECONDS = 1
_PATIENCE_SECONDS = 30
"""How long a request waits for steps that have shown no request. It may hold a lock that they wait for."""
_UNSEEN = "is made through a library that papayya cannot see"


@dataclass
class _RunQueue:
    """This process's calls that wait for one run's money. Only the holder of the lock asks the ledger."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    reservation_closed: asyncio.Event = field(default_factory=asyncio.Event)
    is_visible: dict[str, bool] = field(default_factory=dict)
    """By label, whether every model call so far has shown its request. Such a step needs no estimate."""
    open_until: float = 0
    """Until then the run is taken to be capped and not paused, because `quick_budget` has found it so."""


_queues: weakref.WeakValueDictionary[tuple[str, str], _RunQueue] = weakref.WeakValueDictionary()
"""By the ids of the ledger and the run."""
_reservations: dict[Hold, Reservation] = {}
"""This process's open reservations."""
_inexact_runs = Recent[str, bool](1000)
"""The outermost runs that have been warned about."""


@functools.lru_cache(1000)
def _visibility_of_children(ledger: str, parents_run: str | None, agent: str) -> dict[str, bool]:
    """The `is_visible` that the children of all of a run's items share.

    Each call of `map` has a run of its own. Without sharing, each would begin by reserving estimates.
    """
    return {}


class BudgetClient:
    """Handles the reservations of one attempt. Its coroutines, and closing, need the host's loop."""

    def __init__(self, ledger: Ledger, row: item_rows.ItemRow) -> None:
        self._ledger, self._write, self._row = ledger, ledger.write_with_retry, row
        self._loop = asyncio.get_running_loop()
        self.has_run = row.run_id != row.id
        self.is_capped = False
        """Whether the run, or the run of an ancestor, had a cap when it was last read."""
        self._outer_runs: tuple[str, ...] = ()
        self._queue = _queues.setdefault((ledger.id, row.run_id), _RunQueue()) if self.has_run else None
        if self._queue is not None and row.parent_id is not None:
            self._queue.is_visible = _visibility_of_children(ledger.id, row.parent_run_id, row.agent)
        self._waiting: collections.Counter[Call] = collections.Counter()
        self._settled: collections.deque[tuple[Reservation, Bill]] = collections.deque()
        self._closing: list[AwaitableFuture[None]] = []

    def lets_through(self, hold: Hold) -> bool:
        """Whether the call may be made without asking the ledger."""
        return not self.has_run or (hold.follows_admission and not self.is_capped)

    def is_waiting(self, call: Call) -> bool:
        return self._waiting[call] > 0

    async def has_cap(self) -> bool:
        await self._read_run()
        return self.is_capped

    async def reserve(self, hold: Hold, gave_up: Callable[[], bool]) -> FenceViolation | None:
        """Reserve budget for one model call. Returns the violation if the run is paused.

        Returns `None` once the money is reserved, if none has to be, or if `gave_up()` becomes true.
        """
        if (queue := self._queue) is None:
            return None
        self.close_settled()

        # An unrepeatable step is better refused before it starts than at its request.
        def will_be_seen() -> bool:
            return hold.call.repeatable and bool(not hold.is_needed or queue.is_visible.get(hold.label))

        if time.monotonic() < queue.open_until and queue.is_visible.get(hold.label) and will_be_seen():
            self.is_capped, answer = True, None  # The ledger will be asked about the step's request.
        else:
            answer = None if hold.follows_admission else await self._read_run()
        if answer is BudgetAnswer.GO or isinstance(answer, FenceViolation):
            return answer if isinstance(answer, FenceViolation) else None

        def is_needed() -> bool:
            is_cancelled = answer is BudgetAnswer.CANCEL
            return not (gave_up() or hold.is_settled) and bool(
                hold.request or not will_be_seen() or is_cancelled
            )

        if not is_needed() or await self._reserve_quickly(hold, queue, is_needed):
            return None
        self._waiting[hold.call] += 1
        try:
            # Skip the queue if this call blocks others that hold reservations. Waiting would deadlock.
            skips_queue = _blocks_loop(hold) or hold.beside in _reservations or _blocked_by(hold, 0)
            has_to_wait = queue.lock.locked()  # The call ahead may be finding out what the step costs.
            async with contextlib.nullcontext() if skips_queue else queue.lock:
                if not is_needed() or (has_to_wait and await self._reserve_quickly(hold, queue, is_needed)):
                    return None
                return await self._ask_until_answered(hold, queue, is_needed)
        finally:
            self._waiting -= collections.Counter([hold.call])

    async def _reserve_quickly(self, hold: Hold, queue: _RunQueue, is_needed: Callable[[], bool]) -> bool:
        """Try `quick_budget`, if the call has nothing to do with any other reservation or run."""
        if self._row.parent_id is not None or hold.beside in _reservations or _blocked_by(hold, 0):
            return False
        write = self._ledger.write_statements_with_retry
        if (made := await write(quick_budget.reserve, self._reservation_for(hold))) is None:
            queue.open_until = 0
            return False
        queue.open_until = time.monotonic() + _TRUST_SECONDS
        self._keep(hold, made, is_needed)
        return True

    def _keep(self, hold: Hold, made: Reservation, is_needed: Callable[[], bool]) -> None:
        """Keep a new reservation for its call, or close it if the call has gone while it was being made."""
        _reservations[hold] = made
        if not is_needed():
            self._close_unmade(hold)

    async def _ask_until_answered(
        self, hold: Hold, queue: _RunQueue, is_needed: Callable[[], bool]
    ) -> FenceViolation | None:
        wanted, began = self._reservation_for(hold), None
        while is_needed():
            queue.reservation_closed.clear()
            stalled = _blocked_by(hold, 0 if began is None else time.monotonic() - began)
            answer = await self._write(run_budget.reserve, wanted, stalled)
            began = began or time.monotonic()
            if isinstance(answer, FenceViolation):
                return answer
            if answer is BudgetAnswer.GO:
                if wanted.takes_over and hold.beside:
                    _reservations.pop(hold.beside, None)
                self._keep(hold, wanted, is_needed)
                break
            if answer is BudgetAnswer.REPRICE:
                await self._reprice_run()
                continue
            if wanted.takes_over and hold.beside:
                # The estimate stands for this very request. If each waiting request kept its own, together
                # they could pause a run whose cap covers one of them.
                self._close_unmade(hold.beside)
            if answer is BudgetAnswer.CANCEL:
                await self._write(record_cancellation, self._row.id, RUN_CANCELLED)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(queue.reservation_closed.wait(), _RECHECK_SECONDS)
        return None

    async def _read_run(self) -> BudgetAnswer | FenceViolation | None:
        try:
            limits = await self._ledger.read(run_budget.read_limits, self._row.run_id)
        except LedgerUnavailable:
            limits = await self._write(run_budget.read_limits, self._row.run_id)
        self.is_capped, self._outer_runs = limits.is_capped, limits.outer_runs
        return limits.answer

    def _reservation_for(self, hold: Hold, *, is_held: bool = True) -> Reservation:
        row = self._row
        dollars, unbounded = cost_ceiling(hold.request) if hold.request else (None, _UNSEEN)
        # The estimate stays if the step may go on to a call that it does not show.
        hides_calls = self._queue is not None and self._queue.is_visible.get(hold.label) is False
        is_same_call = hold.request is not None and not hold.request.is_embedding and not hides_calls
        return Reservation(
            id=uuid.uuid4().hex,
            run_id=row.run_id,
            item=row.id,
            host_id=row.host_id or "",
            label=hold.label,
            ceiling_nanos=None if dollars is None else round(dollars * NANOS) + 1,
            unbounded=unbounded,
            is_held=is_held,
            beside=own.id if hold.beside and (own := _reservations.get(hold.beside)) else None,
            takes_over=is_same_call,
            outer_runs=self._outer_runs,
        )

    def settle(self, hold: Hold, bill: Bill) -> bool:
        """Note how a call ended. Returns whether that has to be written. Any thread may call this."""
        hold.is_settled = True
        reservation = _reservations.pop(hold, None)
        if hold.was_seen and self._queue is not None:
            self._queue.is_visible.setdefault(hold.label, True)
        if bill.answered and self._queue is not None and self.is_capped:
            if hold.request is None:
                self._queue.is_visible[hold.label] = False
            reservation = reservation or self._reservation_for(hold, is_held=False)
            outermost = (reservation.run_id, *reservation.outer_runs)[-1]
            if reservation.unbounded and bill.nanos is not None and not _inexact_runs.get(outermost):
                _inexact_runs.put(outermost, True)
                why = run_budget.inexact_reason(hold.label, reservation.unbounded)
                logger.warning("Run %s: %s", reservation.run_id, why)
        if reservation is not None:
            self._settled.append((reservation, bill))
        return reservation is not None

    def take_settled(self) -> list[tuple[Reservation, Bill]]:
        """Take the calls that have ended, for a caller that will close them. Any thread may call this."""
        taken = []
        with contextlib.suppress(IndexError):
            while True:
                taken.append(self._settled.popleft())
        return taken

    def close_settled(self) -> None:
        """Close the reservations of the calls that have ended, unless a commit has done so."""
        for owed in self.take_settled():
            self._closing = [each for each in self._closing if not each.done()]
            self._closing.append(write := self._write(run_budget.close_reservation, *owed))
            write.add_done_callback(lambda _: post(self._loop, self.wake_queue))

    def close_call(self, call: Call) -> None:
        """Close what a finished call still holds. If it was cut off while it ran, it may have been billed."""
        for hold in [hold for hold in list(_reservations) if hold.call is call] if self.is_capped else ():
            self.settle(hold, run_budget.LOST if call.running else run_budget.UNMADE)
        self.close_settled()

    def _close_unmade(self, hold: Hold) -> None:
        if reservation := _reservations.pop(hold, None):
            self._settled.append((reservation, run_budget.UNMADE))
        self.close_settled()

    def wake_queue(self) -> None:
        if self._queue is not None:
            self._queue.reservation_closed.set()

    async def wait_until_closed(self) -> None:
        await asyncio.gather(*self._closing)

    async def _reprice_run(self) -> None:
        """Price the run's unpriced steps again, with the prices that this process has."""
        for run_id in (self._row.run_id, *self._outer_runs):
            for id in await self._write(ledger_rows.unpriced_items, run_id):
                await self._write(ledger_rows.reprice_item, id)
            await self._write(run_rows.update, run_id, needs_repricing=False)


def _blocks_loop(hold: Hold) -> bool:
    return hold.blocks_loop or hold.call.blocks_loop


def _blocked_by(hold: Hold, seconds_waited: float) -> list[str]:
    """The ids of the reservations that cannot close, or may not, while this call waits.

    They belong to the steps that enclose the call and, if it blocks an event loop, to that loop's steps.
    Once it has had to wait, its own step's estimate is among them.
    """
    outer = hold.call.lineage[1:]
    thread = (hold.thread or hold.call.thread) if _blocks_loop(hold) else 0
    if not (outer or thread or seconds_waited):
        return []
    is_impatient = hold.request is not None and seconds_waited > _PATIENCE_SECONDS

    def is_blocked(other: Hold) -> bool:
        if other is hold.beside:
            return seconds_waited > 0
        shares_loop = thread in (other.thread, other.call.thread)
        return other.call in outer or shares_loop or (is_impatient and other.request is None)

    return [reservation.id for other, reservation in list(_reservations.items()) if is_blocked(other)]
