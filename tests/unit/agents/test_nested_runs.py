"""Runs inside another item find their own records in each attempt."""

import asyncio
import uuid

import pytest
from counting_agent import Clerk
from provider import calls, chat, echo, play

import papayya
from papayya.durable import MemoryStore


@pytest.fixture
def attempt():
    """Each call runs a coroutine function as the body of the same item."""
    id, store = str(uuid.uuid4()), MemoryStore()

    def run(body):
        async def inside():
            async with papayya.Papayya(store=store).item("outer", run_id=id):
                return await body()

        return asyncio.run(inside())

    return run


def test_concurrent_runs_with_one_message_keep_their_own_records(attempt, model):
    model.respond = play(calls("whose"), echo)

    async def ask(*names):
        runs = await asyncio.gather(*(Clerk().run("Who?", {"name": name}) for name in names))
        return [run.output for run in runs]

    assert attempt(lambda: ask("ann", "bob")) == ["ann", "bob"]
    assert attempt(lambda: ask("bob", "ann")) == ["bob", "ann"]
    assert len(model.requests) == 4


def test_an_item_id_stands_in_for_a_context_that_varies(attempt, model):
    async def ask():
        return await asyncio.gather(Clerk().run("Hi", {"now": uuid.uuid4()}, item_id="a"))

    assert attempt(ask)[0].output == attempt(ask)[0].output == "Hello."
    assert len(model.requests) == 1


def test_an_older_record_does_not_undo_another_runs_change_to_a_shared_context(attempt, model):
    model.respond = play(calls("count"), echo)

    async def ask(*messages):
        shared = {"n": 0}
        for message in messages:
            await Clerk().run(message, shared)
        return shared["n"]

    assert (attempt(lambda: ask("a", "b")), attempt(lambda: ask("b", "a"))) == (2, 2)


def test_an_unusable_reply_is_asked_for_again_after_the_body_failed_of_it(attempt, model):
    model.script = [calls("nonesuch"), chat("Fine.")]

    async def ask():
        if (run := await Clerk().run("Hi")).error:
            raise RuntimeError("no answer")
        return run.output

    with pytest.raises(RuntimeError, match="no answer"):
        attempt(ask)
    assert attempt(ask) == "Fine."
