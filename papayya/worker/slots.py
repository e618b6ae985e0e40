"""Has a worker ask Temporal for an item only while it has room for one."""

import asyncio

from temporalio import worker

from papayya._util.threads import post

POLLS = 2


class ItemSlots(worker.CustomSlotSupplier):
    """A slot is held by a poll for an item, and then by that item's body until it is let go."""

    def __init__(self, count: int, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._free = count
        self._polls = 0
        """Slots reserved by polls that have not been given an item."""
        self._freed = asyncio.Event()

    @property
    def spare(self) -> bool:
        """Whether there is room, while the queue is so empty that every poll is left waiting."""
        return self._free > 0 and self._polls >= POLLS

    def occupy(self) -> None:
        self._free -= 1

    def vacate(self) -> None:
        self._free += 1
        self._freed.set()

    async def reserve_slot(self, ctx: worker.SlotReserveContext) -> worker.SlotPermit:
        while self._free <= 0:
            self._freed.clear()
            await self._freed.wait()
        self.occupy()
        self._polls += 1
        return worker.SlotPermit()

    def try_reserve_slot(self, ctx: worker.SlotReserveContext) -> None:
        """An agent's queue has no workflows, so nothing on it is eager."""

    def mark_slot_used(self, ctx: worker.SlotMarkUsedContext) -> None:
        post(self._loop, self._poll_ended)

    def release_slot(self, ctx: worker.SlotReleaseContext) -> None:
        if ctx.slot_info is None:
            post(self._loop, self._poll_ended)
        post(self._loop, self.vacate)

    def _poll_ended(self) -> None:
        self._polls -= 1

    def tuner(self) -> worker.WorkerTuner:
        unused = worker.FixedSizeSlotSupplier(2)
        return worker.WorkerTuner.create_composite(
            workflow_supplier=unused,
            activity_supplier=self,
            local_activity_supplier=unused,
            nexus_supplier=unused,
        )
