"""Runs inside another item."""

import asyncio
import uuid

import pytest
from provider import calls, chat, echo, play

import papayya
from papayya import Agent, WorkloadPaused, tool


@tool
def whose(ctx) -> str:
    return ctx.context["name"]


@tool
def count(ctx) -> int:
    ctx.context["n"] += 1
    return ctx.context["n"]


@tool(needs_approval=True)
def pay() -> str:
    return "paid"


class Clerk(Agent):
    name, model, tools = "clerk", "gpt-4o-mini", [whose, count, pay]


@pytest.fixture
def drive(here):
    """Runs a coroutine function as the body of one item, each time that it is called."""
    id = str(uuid.uuid4())

    def run(body):
        async def inside():
            async with papayya.Papayya().item("outer", run_id=id):
                return await body()

        return asyncio.run(inside())

    run.id = id
    return run


def test_concurrent_runs_with_one_message_keep_their_own_records(drive, model):
    model.respond = play(calls("whose"), echo)

    async def ask(*names):
        runs = await asyncio.gather(*(Clerk().run("Who?", {"name": name}) for name in names))
        return [run.output for run in runs]

    assert drive(lambda: ask("ann", "bob")) == ["ann", "bob"]
    assert drive(lambda: ask("bob", "ann")) == ["bob", "ann"]
    assert len(model.requests) == 4


def test_an_item_id_stands_in_for_a_context_that_varies(drive, model):
    async def ask():
        return await asyncio.gather(Clerk().run("Hi", {"now": uuid.uuid4()}, item_id="a"))

    assert drive(ask)[0].output == drive(ask)[0].output == "Hello."
    assert len(model.requests) == 1


def test_an_older_record_does_not_undo_another_runs_change_to_a_shared_context(drive, model):
    model.respond = play(calls("count"), echo)

    async def ask(*messages):
        shared = {"n": 0}
        for message in messages:
            await Clerk().run(message, shared)
        return shared["n"]

    assert (drive(lambda: ask("a", "b")), drive(lambda: ask("b", "a"))) == (2, 2)


def test_an_unusable_reply_is_asked_for_again_after_the_body_failed_of_it(drive, model):
    model.script = [calls("nonesuch"), chat("Fine.")]

    async def ask():
        if (run := await Clerk().run("Hi")).error:
            raise RuntimeError("no answer")
        return run.output

    with pytest.raises(RuntimeError, match="no answer"):
        drive(ask)
    assert drive(ask) == "Fine."


def test_run_sync_parks_without_waiting_for_a_step_on_the_loop_that_it_blocks(drive, model):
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
            seen.append(papayya.Papayya().items.get(drive.id)["status"])
            await asyncio.gather(task, return_exceptions=True)

    seen = []
    with pytest.raises(WorkloadPaused):
        drive(ask)
    assert seen == ["paused"]
