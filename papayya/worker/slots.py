"""Shares a worker's slots between the two ways in which it gets items.

It asks Temporal for an item from the agent's queue only while it has a free slot. And a new item is offered
to the worker that runs its first workflow task. That way is far cheaper, and lets the item's steps be local
activities. So an offer may wait a moment for a slot, but items that have waited in the queue come first.
"""

import asyncio
import collections
import contextlib
import math
from collections.abc import Iterator

from temporalio import worker

from papayya._util.threads import post

POLLS = 2
_POLL_EVERY_SECONDS = 1
"""While offers take the slots, this is how often a poll gets one, to see if items wait in the queue."""
_BACKLOG_SECONDS = 0.5
_DECLINE_EVERY_SECONDS = 0.25


class ItemSlots(worker.CustomSlotSupplier):
    """The slots of one agent. A poll holds one, and so does each claimed item until it is released."""

    def __init__(self, count: int, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._free = count
        self._polls = 0
        """How many slots are held by polls that have not been given an item."""
        self._freed = asyncio.Event()
        self._line = collections.deque[asyncio.Future[None]]()
        """The offers that wait for a slot."""
        self._longest_line = count // 4 + 1
        """It is this worker's share of what a run admits beyond the fleet's slots."""
        self._has_backlog = False
        self._polled_at = self._declined_at = -math.inf

    async def take_for_offer(self, seconds: float) -> bool:
        """Occupy a slot for an offered item, waiting up to `seconds`. If false, the item is for the queue."""
        if self._free > 0 and self._polls >= POLLS:  # Every poll is waiting, so the queue is empty.
            self.occupy()
            return True
        if not seconds or len(self._line) >= self._longest_line:
            return False
        if self._polls and self._loop.time() - self._declined_at > _DECLINE_EVERY_SECONDS:
            self._declined_at = self._loop.time()  # Only an item in the queue can use a waiting poll's slot.
            return False
        self._line.append(turn := self._loop.create_future())
        try:
            self._share_out()
            await asyncio.wait([turn], timeout=seconds)
        except asyncio.CancelledError:
            if turn.done():
                self.vacate()
            raise
        finally:
            if not turn.done():
                self._line.remove(turn)
        return turn.done()

    def note_queue_time(self, seconds: float) -> None:
        """Say how long the item that a poll has brought was in the queue."""
        self._has_backlog = seconds > _BACKLOG_SECONDS

    def occupy(self) -> None:
        self._free -= 1

    def vacate(self) -> None:
        self._free += 1
        self._share_out()

    def _share_out(self) -> None:
        """Give free slots to the offers in line, except those that polls are due."""
        if self._has_backlog:
            for_polls = POLLS - self._polls
        else:
            for_polls = not self._polls and self._loop.time() - self._polled_at > _POLL_EVERY_SECONDS
        while self._line and self._free > for_polls:
            self.occupy()
            self._line.popleft().set_result(None)
        self._freed.set()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """From any thread, free an item's slot while it waits in place for children that may need it."""
        post(self._loop, self.vacate)
        try:
            yield
        finally:
            post(self._loop, self.occupy)

    async def reserve_slot(self, ctx: worker.SlotReserveContext) -> worker.SlotPermit:
        while self._free <= 0:
            self._freed.clear()
            await self._freed.wait()
        self.occupy()
        self._polls += 1
        return worker.SlotPermit()

    def try_reserve_slot(self, ctx: worker.SlotReserveContext) -> None:
        """Decline. Only eager activities ask this way, and an agent's queue has none."""

    def mark_slot_used(self, ctx: worker.SlotMarkUsedContext) -> None:
        post(self._loop, self._poll_ended)

    def release_slot(self, ctx: worker.SlotReleaseContext) -> None:
        if ctx.slot_info is None:
            post(self._loop, self._poll_ended)
        post(self._loop, self.vacate)

    def _poll_ended(self) -> None:
        self._polls, self._polled_at = self._polls - 1, self._loop.time()

    def tuner(self) -> worker.WorkerTuner:
        unused = worker.FixedSizeSlotSupplier(2)
        return worker.WorkerTuner.create_composite(
            workflow_supplier=unused,
            activity_supplier=self,
            local_activity_supplier=unused,
            nexus_supplier=unused,
        )
