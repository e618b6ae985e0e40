"""An agent that is called inside another item keeps its own limits and checks."""

import asyncio

import pytest
from provider import chat

import papayya
from papayya import WorkloadPaused, agent, llm, step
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


def test_a_call_with_other_arguments_has_limits_of_its_own(again, ask, asked):
    inner = agent("inner", max_steps=1)(lambda text: ask(text))
    for text in "ab":
        with again():
            inner(text)
    assert asked == ["a", "b"]
