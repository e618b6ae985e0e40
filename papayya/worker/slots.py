"""Makes a worker ask Temporal for an item only while it has a free slot."""

import asyncio
import contextlib
from collections.abc import Iterator

from temporalio import worker

from papayya._util.threads import post

POLLS = 2


class ItemSlots(worker.CustomSlotSupplier):
    """The slots of one agent. A poll holds one, and so does each claimed item until it is released."""

    def __init__(self, count: int, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._free = count
        self._polls = 0
        """How many slots are held by polls that have not been given an item."""
        self._freed = asyncio.Event()

    @property
    def has_spare(self) -> bool:
        """Whether a slot is free and the agent's queue is empty, so that every poll is waiting."""
        return self._free > 0 and self._polls >= POLLS

    def occupy(self) -> None:
        self._free -= 1

    def vacate(self) -> None:
        self._free += 1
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
        self._polls -= 1

    def tuner(self) -> worker.WorkerTuner:
        unused = worker.FixedSizeSlotSupplier(2)
        return worker.WorkerTuner.create_composite(
            workflow_supplier=unused,
            activity_supplier=self,
            local_activity_supplier=unused,
            nexus_supplier=unused,
        )
