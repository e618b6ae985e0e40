"""Concurrent steps on every backend, and more of them than Temporal is asked to run at once."""

import asyncio

import pytest
from servers import FULL_SIZE

import papayya
from papayya import step
from papayya.activities._bridge import open_steps


@pytest.fixture
def too_many(monkeypatch):
    """More steps than one level of an item may have open at once."""
    if not FULL_SIZE:
        monkeypatch.setattr(open_steps, "MAX_REQUESTED_STEPS", 5)
    return 2 * open_steps.MAX_REQUESTED_STEPS + 2


@pytest.mark.soak
def test_a_wide_gather_of_nested_steps_finishes(here, too_many):
    @step
    async def inner(n):
        return n

    @step
    async def outer(n):
        return await inner(n)

    @papayya.agent
    async def wide():
        return await asyncio.gather(*map(outer, range(too_many)))

    assert asyncio.run(wide()) == list(range(too_many))


@pytest.mark.soak
def test_a_wide_gather_may_mix_in_sync_steps(here, too_many):
    async def branch(n):
        return step(abs)(await step(asyncio.sleep)(0, -n))

    @papayya.agent
    async def wide():
        return await asyncio.gather(*map(branch, range(too_many)))

    assert asyncio.run(wide()) == list(range(too_many))


def test_after_a_corrected_concurrent_call_a_later_step_may_get_new_arguments(reopen):
    async def parse(text):
        return int(text)

    async def body(text):
        async with reopen() as item:
            parsed = await asyncio.gather(*map(item.step(parse), ["1", text]), return_exceptions=True)
            total = item.step("total", lambda numbers: sum(numbers))(
                [n for n in parsed if isinstance(n, int)]
            )
            if isinstance(parsed[1], Exception):
                raise parsed[1]
            return total

    with pytest.raises(ValueError, match="two"):
        asyncio.run(body("two"))
    assert asyncio.run(body("2")) == 3
