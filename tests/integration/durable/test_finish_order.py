"""A resumed body sees concurrent work finish in its recorded order, or stops before a side effect."""

import asyncio
import contextlib
import contextvars
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from provider import calls, chat, echo, play
from servers import until

import papayya
from papayya import Agent, WorkloadPaused, step, tool
from papayya.durable import DurableRunConfig, Item, MemoryStore


@pytest.fixture
def again():
    store = MemoryStore()
    return lambda: Item(DurableRunConfig("tester", "id", store=store))


async def in_finish_order(work):
    return [await each for each in asyncio.as_completed([asyncio.ensure_future(each) for each in work])]


def test_as_completed_gives_the_recorded_order(reopen):
    async def main():
        turns = {name: asyncio.Event() for name in "abc"}
        turns["c"].set()

        @step
        async def work(name):
            await turns[name].wait()
            if name == "a":
                raise papayya.NonRetriable(name)
            return name

        async def branch(name, following):
            with contextlib.suppress(papayya.NonRetriable):
                await work(name)
            turns[following].set()
            return name

        async with reopen():
            return await in_finish_order([branch("a", "b"), branch("b", "b"), branch("c", "a")])

    assert asyncio.run(main()) == asyncio.run(main()) == ["c", "a", "b"]


def test_threads_finish_in_the_recorded_order(again):
    def drive():
        finished = []

        @step
        def work(n):
            until(lambda: len(finished) == 3 - n)
            return n

        with again(), ThreadPoolExecutor(4) as pool:
            for n in range(4):
                pool.submit(contextvars.copy_context().run, lambda n=n: finished.append(work(n)))
        return finished

    assert drive() == drive() == [3, 2, 1, 0]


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


def test_a_call_that_the_code_no_longer_makes_does_not_hold_the_others_for_good(again):
    async def main(names):
        async with again():
            return await in_finish_order(step(asyncio.sleep)(0, name) for name in names)

    asyncio.run(main("abc"))
    assert asyncio.run(main("cb")) == ["b", "c"]


def test_three_runs_feed_a_fourth_whose_unrepeatable_tool_runs_once(here, model):
    sent, id, finished = [], str(uuid.uuid4()), []

    @tool(repeatable=False)
    def send() -> str:
        sent.append(1)
        return "sent"

    class Writer(Agent):
        name, model = "writer", "gpt-4o-mini"

    class Sender(Agent):
        name, model, tools = "sender", "gpt-4o-mini", [send]

    def respond(request):
        if request.get("tools"):
            return play(calls("send"), echo)(request)
        topic = request["messages"][-1]["content"]
        until(lambda: len(finished) == "cba".index(topic))
        return chat(topic)

    async def write(topic):
        output = (await Writer().run(topic)).output
        finished.append(topic)
        return output

    async def main(arrange=lambda drafts: drafts):
        async with papayya.Papayya().item("outer", run_id=id):
            drafts = arrange(await in_finish_order(map(write, "abc")))
            return drafts, (await Sender().run(" ".join(drafts))).output

    model.respond = respond
    assert asyncio.run(main()) == asyncio.run(main()) == (["c", "b", "a"], "sent")
    assert (len(sent), len(model.requests)) == (1, 5)

    with pytest.raises(WorkloadPaused, match=r"diverged: step 'send'.*not repeatable"):
        asyncio.run(main(sorted))
    assert (len(sent), papayya.Papayya().items.get(id)["pause_reason"]) == (1, "diverged")
    papayya.Papayya().items.resume(id)
    assert asyncio.run(main(sorted)) == (["a", "b", "c"], "sent") and len(sent) == 2


@pytest.fixture
def pay():
    def pay(amount):
        pay.made.append(amount)
        return amount

    pay.made = []
    return pay


def test_an_unrepeatable_call_in_a_branch_or_a_new_step_does_not_run_again_with_other_arguments(again, pay):
    async def order(stamp):
        return await asyncio.to_thread(step(pay, repeatable=False), 5)

    async def main(stamp):
        async with again():
            return await asyncio.gather(step(order)(stamp))

    asyncio.run(main("09:00"))
    with pytest.raises(WorkloadPaused, match="diverged: step 'order/pay'"):
        asyncio.run(main("09:01"))
    assert pay.made == [5]


def test_a_new_unrepeatable_call_runs_once_the_recorded_ones_have_been_met(again, pay):
    def drive(*amounts):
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

    drive(1, 2)
    drive(3, 2, 1)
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
