"""The limits of a nested agent hold on Temporal, where the workflow applies the fences."""

import asyncio
import uuid

import pytest
from batch_app import CALL_USD
from provider import calls, chat

import papayya
from papayya import Agent, WorkloadPaused, agent, llm, step, tool


@pytest.fixture
def asked():
    return []


@pytest.fixture
def ask(asked):
    return llm(lambda text: asked.append(text) or chat(), label="ask")


def test_its_budget_covers_its_own_steps_and_holds_until_a_resume_raises_it(here, ask, asked):
    id, items = str(uuid.uuid4()), papayya.Papayya().items

    @agent(budget_usd=1.5 * CALL_USD)
    def inner(name, count):
        return [step(ask, label="wrapped")(f"{name}{n}") for n in range(count)]

    def attempt():
        with papayya.Papayya().item("outer", run_id=id):
            ask("before"), ask("it")
            inner("a", 2), inner("b", 5)

    for _ in range(2):
        with pytest.raises(WorkloadPaused, match="budget"):
            attempt()
        assert asked == ["before", "it", "a0", "a1", "b0", "b1"]
        items.resume(id)
    with pytest.raises(WorkloadPaused, match="budget"):
        attempt()
    assert "papayya.park" in here.history(id)

    items.resume(id, budget_usd=1)
    attempt()
    assert asked[6:] == ["b2", "b3", "b4"]


def test_its_max_duration_interrupts_a_hung_step(here):
    @agent(max_duration_seconds=0.1)
    async def inner():
        await step(asyncio.Event().wait)()

    @agent
    async def outer():
        await inner()

    with pytest.raises(TimeoutError, match=r"Agent 'inner' ran for more than max_duration_seconds=0\.1"):
        asyncio.run(outer())


def test_an_agents_run_keeps_its_budget_inside_an_item_that_has_a_larger_one(here, model):
    class Looper(Agent):
        name, model, budget_usd = "looper", "gpt-4o-mini", 1.5 * CALL_USD
        tools = [tool(lambda: "again", name_override="look")]

    @agent(budget_usd=5)
    def outer():
        return Looper().run_sync("Go").error

    model.respond = lambda request: calls("look")
    with pytest.raises(WorkloadPaused, match="budget"):
        outer()
    assert len(model.requests) == 2
