"""How a worker's slots are shared between offers and polls."""

import asyncio
from types import SimpleNamespace

import virtual_time
from virtual_time import advance

from papayya.worker.slots import ItemSlots


class Worker:
    """Eight slots, which items from the queue have filled."""

    async def fill(self, *, queue_seconds):
        self.slots = ItemSlots(8, asyncio.get_running_loop())
        for _ in range(8):
            await self.slots.reserve_slot(None)
            self.slots.mark_slot_used(None)
        self.slots.note_queue_time(queue_seconds)
        self.poll = asyncio.create_task(self.slots.reserve_slot(None))
        await advance()
        return self

    async def offer(self, seconds=2):
        task = asyncio.create_task(self.slots.take_for_offer(seconds))
        await advance()
        return task

    async def free_one(self):
        self.slots.release_slot(SimpleNamespace(slot_info=object()))
        await advance()


def scenario(test):
    return lambda: virtual_time.run(test())


@scenario
async def test_offers_take_freed_slots_in_turn_and_give_up_in_time():
    worker = await Worker().fill(queue_seconds=0)
    first, second, third, too_many = [await worker.offer() for _ in range(4)]
    assert (too_many.result(), (await worker.offer(0)).result()) == (False, False)

    await worker.free_one()
    assert first.result() and not (second.done() or worker.poll.done())
    await advance(2.1)
    assert (second.result(), third.result()) == (False, False)
    await worker.free_one()
    assert worker.poll.done()


@scenario
async def test_items_that_have_waited_in_the_queue_come_first():
    worker = await Worker().fill(queue_seconds=3)
    offer = await worker.offer()
    await worker.free_one()
    assert worker.poll.done() and not offer.done()


@scenario
async def test_the_queue_is_polled_every_second_however_many_offers_wait():
    worker = await Worker().fill(queue_seconds=0)
    offer = await worker.offer()
    await advance(1.1)
    await worker.free_one()
    assert worker.poll.done() and not offer.done()

    # That poll's slot would stay idle if no item went to the queue.
    assert (await worker.offer()).result() is False
    await worker.free_one()
    assert offer.result()


@scenario
async def test_a_cancelled_offer_loses_no_slot():
    worker = await Worker().fill(queue_seconds=0)
    offer = await worker.offer()
    worker.slots.vacate()
    offer.cancel()
    await advance()
    assert offer.cancelled() and worker.poll.done()
