"""An agent that is called inside another item keeps its own limits and checks."""

import asyncio
import uuid

import pytest
from batch_app import CALL_USD
from provider import calls, chat

import papayya
from papayya import Agent, WorkloadPaused, agent, llm, step, tool
from papayya.durable import DurableRunConfig, Item, MemoryStore


@pytest.fixture
def asked():
    return []


@pytest.fixture
def ask(asked):
    return llm(lambda text: asked.append(text) or chat(), label="ask")


@pytest.fixture
def again():
    store = MemoryStore()
    return lambda: Item(DurableRunConfig("outer", "id", store=store))


def test_its_budget_covers_its_own_steps_and_holds_until_a_resume_raises_it(here, ask, asked):
    id, items = str(uuid.uuid4()), papayya.Papayya().items

    @agent(budget_usd=1.5 * CALL_USD)
    def inner(name, count):
        return [step(ask, label="wrapped")(f"{name}{n}") for n in range(count)]

    def drive():
        with papayya.Papayya().item("outer", run_id=id):
            ask("before"), ask("it")
            inner("a", 2), inner("b", 5)

    for _ in range(2):
        with pytest.raises(WorkloadPaused, match="budget"):
            drive()
        assert asked == ["before", "it", "a0", "a1", "b0", "b1"]
        items.resume(id)
    with pytest.raises(WorkloadPaused, match="budget"):
        drive()
    assert "papayya.park" in here.history(id)

    items.resume(id, budget_usd=1)
    drive()
    assert asked[6:] == ["b2", "b3", "b4"]


@pytest.mark.parametrize("kind", ["sync", "async", "sync that returns a coroutine"])
def test_its_max_steps_cannot_be_swallowed(again, ask, asked, kind):
    def work():
        for n in range(5):
            try:
                ask(n)
            except papayya.PapayyaError:
                return

    async def work_async():
        work()

    inner = agent("inner", max_steps=1)({"sync": work, "async": work_async}.get(kind, lambda: work_async()))
    with pytest.raises(papayya.PapayyaError, match="max_steps=1 of agent 'inner'"), again():
        ask("outer")
        if asyncio.iscoroutine(result := inner()):
            asyncio.run(result)
    assert asked == ["outer", 0]


def test_its_checks_and_streak_cover_only_its_own_steps(again):
    @agent(checks=[lambda result: papayya.CheckVerdict("degraded", "thin")], pause_after_degraded=2)
    def inner(count):
        for n in range(count):
            step(str, label="inside")((count, n))

    item = again()
    with pytest.raises(WorkloadPaused, match="2 consecutive degraded steps: user:thin"), item:
        inner(1)
        step(str, label="outside")(1)
        inner(3)
    outcomes = [(task.label, task.outcome_status) for task in again().complete().tasks]
    assert outcomes == [
        ("inside", "degraded"),
        ("outside", "ok"),
        ("inside#2", "degraded"),
        ("inside#3", "degraded"),
    ]


def test_its_max_duration_interrupts_a_hung_step(here):
    @agent(max_duration_seconds=0.1)
    async def inner():
        await step(asyncio.Event().wait)()

    @agent
    async def outer():
        await inner()

    with pytest.raises(TimeoutError, match=r"Agent 'inner' ran for more than max_duration_seconds=0\.1"):
        asyncio.run(outer())


def test_an_unpriced_call_under_its_budget_pauses_the_item(again):
    @agent(budget_usd=1)
    def inner():
        for n in range(2):
            llm(lambda n: {**chat(), "model": "home-made"}, label="ask")(n)

    with pytest.raises(WorkloadPaused, match="no price is known for model 'home-made'"), again():
        inner()


def test_limits_for_tenants_get_a_warning(again):
    with again(), pytest.warns(UserWarning, match="concurrency_per_key and rate_limit do not apply"):
        agent("inner", rate_limit="1/min")(lambda: 1)()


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


def test_a_call_with_other_arguments_has_limits_of_its_own(again, ask, asked):
    inner = agent("inner", max_steps=1)(lambda text: ask(text))
    for text in "ab":
        with again():
            inner(text)
    assert asked == ["a", "b"]
