"""A run inside another item parks that item."""

import asyncio
import uuid

import pytest
from counting_agent import Clerk
from provider import calls, echo, play

import papayya
from papayya import WorkloadPaused


@pytest.fixture
def attempt(here):
    """Each call runs a coroutine function as the body of the same item."""
    id = str(uuid.uuid4())

    def run(body):
        async def inside():
            async with papayya.Papayya().item("outer", run_id=id):
                return await body()

        return asyncio.run(inside())

    run.id = id
    return run


def test_run_sync_parks_without_waiting_for_a_step_on_the_loop_that_it_blocks(attempt, model):
    model.respond = play(calls("pay"), echo)

    async def ask():
        began = asyncio.Event()

        @papayya.step
        async def beside():
            began.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(beside())
        await began.wait()
        try:
            Clerk().run_sync("Pay")
        finally:
            seen.append(papayya.Papayya().items.get(attempt.id)["status"])
            await asyncio.gather(task, return_exceptions=True)

    seen = []
    with pytest.raises(WorkloadPaused):
        attempt(ask)
    assert seen == ["paused"]
