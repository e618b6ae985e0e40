"""The streak and rate fences, for items that their caller hosts."""

import asyncio
import uuid

import pytest
from databases import sqlite_client
from provider import chat

import papayya


@pytest.fixture
def resume(any_store):
    """Without Temporal, opening the item again is all that it takes."""
    return lambda item: any_store is not None or papayya.Papayya().items.resume(item.id)


def test_a_streak_pauses_and_a_resume_runs_exactly_those_steps_again(reopen, resume):
    ran, keys = [], []

    def body(item, answer):
        def fetch(n):
            ran.append(n)
            keys.append(papayya.idempotency_key().partition(":")[2])
            return "fine" if n == 1 else answer

        return [item.step(fetch)(n) for n in range(6)]

    with pytest.raises(papayya.WorkloadPaused) as paused, reopen() as item:
        body(item, "")
    assert (paused.value.reason, paused.value.run_id) == (
        "3 consecutive degraded steps: empty_string",
        item.id,
    )
    assert ran == [0, 1, 2, 3, 4]

    assert resume(item) is True or papayya.Papayya().items.get(item.id)["degraded_count"] == 4
    item = reopen()
    assert body(item, "mended") == ["", "fine", *["mended"] * 4]
    assert keys[5:] == ["fetch#3:2", "fetch#4:2", "fetch#5:2", "fetch#6:1"]
    assert [task.attempt for task in item.complete().tasks] == [1, 1, 1, 1, 1, 2, 2, 2, 1]

    assert body(reopen(), "never asked") == ["", "fine", *["mended"] * 4]


def test_marks_and_steps_that_had_their_effect_count_but_do_not_run_again(reopen, resume, any_store):
    ran = []

    def body(item, text):
        item.step("send", lambda: ran.append("send"))()
        if not item.llm_step("ask", lambda: ran.append("ask") or chat(text))()["choices"][0]["message"][
            "content"
        ]:
            papayya.mark_degraded("no answer")
        item.step("save", lambda: ran.append("save") or True)()

    with (
        pytest.raises(papayya.WorkloadPaused, match="3 consecutive degraded steps: no answer"),
        reopen() as item,
    ):
        body(item, "")
    resumed = resume(item)
    with reopen() as item:
        body(item, "An answer.")

    assert ran == ["send", "ask", "ask", "save"]
    if any_store is None:
        assert resumed["reexecuting"] == 1
        record = papayya.Papayya().items.get(item.id)
        assert (record["degraded_count"], record["reason"]) == (1, "empty_none")


def test_a_step_that_runs_again_may_get_new_arguments_and_the_item_ends_ok(client):
    id = str(uuid.uuid4())

    def body(item, text):
        for _ in range(4):
            text = item.step("refine", lambda given: given and given + "!")(text)
        return text

    with pytest.raises(papayya.WorkloadPaused), client.item("chain", run_id=id) as item:
        body(item, "")
    assert client.items.resume(id)["reexecuting"] == 3
    with client.item("chain", run_id=id) as item:
        assert body(item, "a") == "a!!!!"

    assert client.items.get(id)["outcome"] == "ok"
    assert [(step["label"], step["attempt"]) for step in client.items.steps(id)[3:]] == [
        ("refine", 2), ("refine#2", 2), ("refine#3", 2), ("refine#4", 1),
    ]  # fmt: skip


@sqlite_client
def test_concurrent_and_inline_steps_meet_the_fence_too(client):
    async def look(n):
        return ""

    async def body():
        async with client.item("fan") as item:
            await asyncio.gather(*(item.step(look)(n) for n in range(3)))
            await asyncio.gather(*(item.step(look)(n) for n in range(3, 9)))

    with pytest.raises(papayya.WorkloadPaused) as paused:
        asyncio.run(body())
    assert client.items.get(paused.value.run_id)["step_count"] == 3

    with pytest.raises(papayya.WorkloadPaused), client.item("cheap") as item:
        for n in range(9):
            item.step("look", lambda n: "", inline=True)(n)
    assert client.items.get(item.id)["step_count"] == 3


@sqlite_client
def test_with_no_step_after_the_streak_the_item_finishes_and_keeps_the_reason(client):
    with client.item("short") as item:
        for n in range(3):
            item.step("look", lambda n: [])(n)
    record = client.items.get(item.id)
    assert (record["status"], record["pause_reason"]) == (
        "completed",
        "3 consecutive degraded steps: empty_sequence",
    )


def test_the_rate_fence_stops_map_and_iter_but_not_direct_calls(client):
    name, id, ran = str(uuid.uuid4()), str(uuid.uuid4()), []

    @papayya.agent(name)
    def job(n):
        ran.append(n)
        return papayya.step(lambda: "" if n < 5 else "fine", label="look")()

    assert [job(0) for _ in range(6)] == [""] * 6
    with pytest.raises(papayya.WorkloadPaused, match="5 of last 5 runs degraded") as paused:
        papayya.map(job, range(8), run_id=id, on_error="continue")
    assert (paused.value.run_id, ran[6:], client.runs.get(id)["status"]) == (id, [0, 1, 2, 3, 4], "paused")
    with pytest.raises(papayya.WorkloadPaused):
        next(papayya.iter([1], agent=name))
    assert job(9) == "fine"

    assert client.agents.resume(name)["pause_reason"] == "5 of last 5 runs degraded"
    assert papayya.map(job, range(8), run_id=id) == [""] * 5 + ["fine"] * 3
    with pytest.raises(papayya.PapayyaAPIError, match="No item of agent"):
        client.agents.resume("nobody")
