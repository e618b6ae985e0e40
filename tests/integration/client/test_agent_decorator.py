"""`@agent`, called directly."""

import asyncio
import uuid

import pytest
from databases import sqlite_client

import papayya
from papayya import agent, llm, step


@pytest.fixture
def key():
    return str(uuid.uuid4())


def test_a_direct_call_is_a_full_item(client, key):
    @agent("enricher", model="gpt-4o", agent_version="v7")
    def enrich(run, company, depth=2, partition_key=None):
        assert papayya.active_item() is run and papayya.active_run_id() == run.id
        return run.step("look", lambda: {"depth": depth})(), partition_key

    assert enrich(key, partition_key="acme") == ({"depth": 2}, "acme")
    record = client.items.get(key)
    assert record["input"] == {"company": key, "depth": 2, "partition_key": "acme"}
    assert record["output"] == ({"depth": 2}, "acme")
    assert [record[name] for name in ("agent", "agent_version", "model", "partition_key", "status")] == [
        "enricher", "v7", "gpt-4o", "acme", "completed",
    ]  # fmt: skip
    assert papayya.active_item() is None


@sqlite_client
def test_an_exception_fails_the_item_and_propagates(client, key):
    @papayya.durable
    async def broken(text, item_id):
        raise KeyError("billing")

    with pytest.raises(KeyError):
        asyncio.run(broken("a long prompt " * 100, item_id=key))
    record = client.items.get(key)
    assert (record["outcome"], record["error"], record["error_code"]) == (
        "failed",
        "KeyError: 'billing'",
        "logic_error",
    )


def test_an_agent_called_inside_an_item_joins_it(here, key):
    @agent
    def inner(n):
        return step(abs)(n), papayya.active_run_id()

    @agent
    def outer(key):
        return inner(-1)

    result, id = outer(key)
    assert (result, papayya.Papayya().items.get(key)["id"]) == (1, id)


def test_lineage(client, key):
    @agent
    def parent(n):
        opened = client.item("child")
        opened.complete()
        explicit = client.item("child", parent_run_id="chosen")
        explicit.complete()
        return papayya.active_run_id(), opened.id, explicit.id, client.items.create("child", 1)["run_id"]

    own, *children = parent(1)
    assert [client.items.get(id)["parent_run_id"] for id in (own, *children)] == [None, own, "chosen", own]
    [(_, in_a_run, *_)] = papayya.map(parent, [1], run_id=key)
    assert client.items.get(in_a_run)["parent_run_id"] == key


def test_max_steps_counts_model_calls_and_cannot_be_swallowed(here, key):
    calls = []

    @agent(max_steps=2)
    def chatty(key):
        for n in range(4):
            step(abs)(n)
            try:
                llm(lambda n: calls.append(n) or "reply", label="ask")(n)
            except papayya.PapayyaError:
                return "swallowed"
        return "never"

    with pytest.raises(papayya.PapayyaError, match="max_steps=2"):
        chatty(key)
    assert (calls, papayya.Papayya().items.get(key)["status"]) == ([0, 1], "failed")


def test_max_duration_interrupts_a_hung_step_but_not_a_sleep(here, key):
    @step
    async def hang():
        await asyncio.Event().wait()

    @agent(max_duration_seconds=2)
    async def slow(key):
        await papayya.sleep.aio(3)
        papayya.mark_outcome("ok", "woke")
        await hang()

    with pytest.raises(TimeoutError, match="max_duration_seconds=2"):
        asyncio.run(slow(key))
    items = papayya.Papayya().items
    assert (items.get(key)["error_code"], items.steps(key)[-1]["outcome_reason"]) == ("timeout", "woke")


def test_the_version_comes_from_the_environment(here, key, monkeypatch):
    monkeypatch.setenv("PAPAYYA_AGENT_VERSION", "release-3")
    agent("versioned")(lambda key: 1)(key)
    assert papayya.Papayya().items.get(key)["agent_version"] == "release-3"
