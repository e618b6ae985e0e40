"""A resumed body sees concurrent work finish in its recorded order, or stops before a side effect."""

import asyncio
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import until

import papayya
from papayya import WorkloadPaused, step
from papayya.durable import DurableRunConfig, Item, MemoryStore
from papayya.durable._matching import finish_order, mismatch_check


@pytest.fixture
def again():
    store = MemoryStore()
    return lambda: Item(DurableRunConfig("tester", "id", store=store))


async def in_finish_order(work):
    return [await each for each in asyncio.as_completed([asyncio.ensure_future(each) for each in work])]


def test_threads_finish_in_the_recorded_order(again):
    def attempt():
        finished = []

        @step
        def work(n):
            until(lambda: len(finished) == 3 - n)
            return n

        with again(), ThreadPoolExecutor(4) as pool:
            for n in range(4):
                pool.submit(contextvars.copy_context().run, lambda n=n: finished.append(work(n)))
        return finished

    assert attempt() == attempt() == [3, 2, 1, 0]


def test_a_step_that_beat_a_timer_still_beats_it_once_the_timer_is_over(again):
    async def main():
        async with again():
            timer = asyncio.create_task(papayya.sleep.aio(0.5))
            work = asyncio.create_task(step(asyncio.sleep)(0, "done"))
            return await in_finish_order([timer, work])

    assert asyncio.run(main()) == asyncio.run(main()) == ["done", None]


def test_a_new_result_follows_the_recorded_ones(again):
    async def main(names):
        async with again():
            return await in_finish_order(step(asyncio.sleep)(0, name) for name in names)

    assert asyncio.run(main("ab")) == ["a", "b"]
    assert asyncio.run(main("cba")) == ["a", "b", "c"]


def test_a_call_that_the_code_no_longer_makes_does_not_delay_the_others_for_good(again, monkeypatch):
    monkeypatch.setattr(finish_order, "_GRACE_SECONDS", 0.05)

    async def main(names):
        async with again():
            return await in_finish_order(step(asyncio.sleep)(0, name) for name in names)

    asyncio.run(main("abc"))
    assert asyncio.run(main("cb")) == ["b", "c"]


@pytest.fixture
def pay():
    def pay(amount):
        pay.made.append(amount)
        return amount

    pay.made = []
    return pay


def test_an_unrepeatable_call_in_a_branch_or_a_new_step_does_not_run_again_with_other_arguments(
    again, pay, monkeypatch
):
    monkeypatch.setattr(mismatch_check, "_GRACE_SECONDS", 0.05)

    async def order(stamp):
        return await asyncio.to_thread(step(pay, repeatable=False), 5)

    async def main(stamp):
        async with again():
            return await asyncio.gather(step(order)(stamp))

    asyncio.run(main("09:00"))
    with pytest.raises(WorkloadPaused, match="diverged: step 'order/pay'"):
        asyncio.run(main("09:01"))
    assert pay.made == [5]


def test_a_new_unrepeatable_call_runs_once_the_recorded_ones_have_been_matched(again, pay):
    def attempt(*amounts):
        def branch(amount, delay):
            time.sleep(delay)
            return step(pay, repeatable=False)(amount)

        with again():
            threads = [
                threading.Thread(target=contextvars.copy_context().run, args=(branch, amount, place / 20))
                for place, amount in enumerate(amounts)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    attempt(1, 2)
    attempt(3, 2, 1)
    assert sorted(pay.made) == [1, 2, 3]


def test_a_branch_that_is_slow_outside_its_steps_keeps_its_place(again):
    async def main():
        first = asyncio.Event()

        async def late():
            await asyncio.sleep(1.5)
            await step(asyncio.sleep)(0, "late")
            first.set()
            return "late"

        async with again():
            return await in_finish_order([step(first.wait, label="early")(), late()])

    assert asyncio.run(main()) == asyncio.run(main()) == ["late", True]
