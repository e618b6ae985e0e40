"""Bodies whose tasks and threads reach their steps in a different order in each attempt."""

import asyncio
import contextlib
import contextvars
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import papayya
from papayya import llm, step
from papayya.durable import DurableRunConfig, Item, MemoryStore


@pytest.fixture
def again():
    """Each call gives a new handle on one item, without Temporal."""
    store = MemoryStore()
    return lambda: Item(DurableRunConfig("tester", "id", store=store))


def test_a_pause_under_a_semaphore_does_not_deadlock(again):
    @llm
    async def ask(n):
        await asyncio.sleep(0.01)
        raise papayya.CreditExhausted("no credit")

    async def main():
        one_at_a_time = asyncio.Semaphore(1)

        @step
        async def outer(n):
            async with one_at_a_time:
                return await ask(n)

        async with again():
            await asyncio.gather(*map(outer, range(5)))

    with pytest.raises((papayya.CreditExhausted, papayya.WorkloadPaused)):
        asyncio.run(asyncio.wait_for(main(), 30))


def test_a_pause_does_not_let_a_task_group_cancel_steps_in_flight(again):
    async def broke():
        raise papayya.CreditExhausted("no credit")

    async def main():
        async with item, asyncio.TaskGroup() as group:
            group.create_task(step(asyncio.sleep)(0.2, "paid for"))
            group.create_task(step(broke)())

    item = again()
    with pytest.raises(ExceptionGroup):
        asyncio.run(main())
    assert item.completed_tasks == ["sleep"]


def test_an_unfinished_branch_is_not_taken_for_a_divergence(again):
    async def main(delays):
        async def branch(name, delay):
            await asyncio.sleep(delay)
            return step(str.upper)(name)

        async with again():
            return await asyncio.gather(*(branch(name, delay) for name, delay in delays.items()))

    asyncio.run(main({"b": 0}))
    assert asyncio.run(main({"a": 0, "b": 0.01})) == ["A", "B"]


def test_a_cancelled_call_is_not_taken_for_a_divergence(again):
    @step
    async def fetch(source):
        return await asyncio.sleep(60 if source == "slow" else 0, source)

    async def main():
        async with again():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.05):
                    return await fetch("slow")
            return await fetch("mirror")

    assert asyncio.run(main()) == asyncio.run(main()) == "mirror"


def test_a_sleep_is_not_given_another_branchs_timer(again):
    async def main(work):
        async def twice():
            await papayya.sleep.aio(0.01)
            await work()

        async with again():
            branches = [asyncio.create_task(each) for each in (twice(), papayya.sleep.aio(3600))]
            await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
            branches[1].cancel()

    asyncio.run(main(lambda: asyncio.sleep(0)))
    asyncio.run(asyncio.wait_for(main(lambda: papayya.sleep.aio(0.02)), 30))
    assert again().complete().tasks[-1].result < time.time()


def test_a_key_passed_as_an_argument_does_not_make_a_call_new(again):
    charged = []

    async def main(*names):
        async def branch(name):
            key = item.idempotency_key("charge")
            item.step("charge", lambda name, key: charged.append((name, key)) or name)(name, key)

        async with again() as item:
            await asyncio.gather(*map(branch, names))

    asyncio.run(main("b", "a"))
    asyncio.run(main("c", "a", "b"))
    assert charged == [("b", "id:charge:1"), ("a", "id:charge#2:1"), ("c", "id:charge#3:1")]


def test_one_resume_retries_every_step_that_an_outage_failed(again):
    def run(down):
        def call(n):
            if down:
                raise papayya.NonRetriable("down")
            return n

        with again() as item, ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(item.step(call), 0)]
            calls[
                0
            ].exception()  # The others may trip the streak fence, which would refuse a late first call.
            calls += [pool.submit(item.step(call), n) for n in range(1, 8)]
            return [each.result() for each in calls]

    with pytest.raises(papayya.NonRetriable):
        run(down=True)
    assert run(down=False) == list(range(8))


def test_one_resume_runs_a_streak_again_however_long_it_grew(again):
    async def main(answer):
        async with again():
            answers = await asyncio.gather(*(step(asyncio.sleep, key=n)(0.01, answer) for n in range(8)))
            return step(" ".join)(answers)

    with pytest.raises(papayya.WorkloadPaused, match="consecutive degraded"):
        asyncio.run(main(""))
    assert asyncio.run(main("fine")).split() == ["fine"] * 8


def test_one_resume_retries_a_step_that_failed_after_the_streak_had_paused_its_item(again):
    async def main(down):
        paused = asyncio.Event()

        @step
        async def slow():
            await paused.wait()
            if down:
                raise papayya.NonRetriable("down")
            return "slow"

        async with again():
            in_flight = asyncio.create_task(slow())
            await asyncio.sleep(0)
            for n in range(3):
                await step(asyncio.sleep, key=n)(0, "" if down else "fine")
            paused.set()
            await step(asyncio.sleep)(0, "next")
            return await in_flight

    with pytest.raises(papayya.WorkloadPaused):
        asyncio.run(main(down=True))
    assert asyncio.run(main(down=False)) == "slow"


def test_a_cleanup_step_does_not_make_a_loops_failure_stick():
    store = MemoryStore()

    def run(work):
        for n in papayya.iter([0], agent="tester", run_id="run", store=store):
            try:
                result = step(work, label="work")(n)
            finally:
                step(str, label="cleanup")(n)
        return result

    with pytest.raises(ZeroDivisionError):
        run(lambda n: 1 / n)
    assert run(lambda n: "mended") == "mended"


def test_a_retried_step_gets_its_inner_results_unchanged(again):
    seen = []

    def outer():
        numbers = step(lambda: [1, 2, 3], label="inner")()
        seen.append(numbers.pop())
        error = RuntimeError("again")
        error.headers = {"retry-after": "0"}
        raise error

    with pytest.raises(RuntimeError), again():
        step(outer, retries=2)()
    assert seen == [3, 3, 3]


def test_a_recorded_lambda_that_returned_a_coroutine_can_be_run_outside_a_loop(again):
    for _ in range(2):
        assert asyncio.run(again().step("nap", lambda: asyncio.sleep(0, "woke"))()) == "woke"


def test_a_step_in_a_thread_without_the_context_gets_a_warning(again):
    with again() as item, ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, step(abs), -1).result()
        with pytest.warns(UserWarning, match="neither recorded nor priced"):
            pool.submit(step(abs), -2).result()
    assert item.completed_tasks == ["abs"]
