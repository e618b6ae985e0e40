"""The streak and rate fences, and the pause for credit."""

import asyncio
import itertools
import time
import uuid

import pytest
from batch_app import rows, serve
from provider import chat, error
from servers import FULL_SIZE

import papayya
from papayya.durable import DurableRunConfig, MemoryStore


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


def test_with_no_step_after_the_streak_the_item_finishes_and_keeps_the_reason(client):
    with client.item("short") as item:
        for n in range(3):
            item.step("look", lambda n: [])(n)
    record = client.items.get(item.id)
    assert (record["status"], record["pause_reason"]) == (
        "completed",
        "3 consecutive degraded steps: empty_sequence",
    )


@pytest.mark.parametrize(("variable", "setting", "ran"), [("", 1, 1), ("2", 5, 2), ("0", 1, 9), ("", 0, 9)])
def test_the_length_of_the_streak(monkeypatch, variable, setting, ran):
    monkeypatch.setenv("PAPAYYA_PAUSE_AFTER_DEGRADED", variable)
    item = papayya.Item(DurableRunConfig("job", store=MemoryStore(), pause_after_degraded=setting))
    try:
        for n in range(9):
            item.step("look", lambda n: "")(n)
    except papayya.WorkloadPaused as pause:
        assert pause.reason.startswith(f"{ran} consecutive")
    assert len(item.completed_tasks) == ran


def test_a_bad_fence_setting_is_named(monkeypatch):
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_PCT", "half")
    with pytest.raises(
        papayya.PapayyaError, match="PAPAYYA_WORKLOAD_PAUSE_PCT must be a whole number from 0 to 100"
    ):
        papayya.Item(DurableRunConfig("job"))


@pytest.mark.soak
def test_bad_rows_fail_alone_and_a_provider_gone_quiet_pauses_the_run(each_project, provider):
    project, count = each_project, 1000 if FULL_SIZE else 120
    client, quiet_from, inputs = project.client, count * 5 // 12, rows(count)
    for n in range(5):
        inputs[12 + n * count // 16]["input"] = f"bad {n}"
    provider.answer = lambda text: chat("" if len(provider.asked) > quiet_from else text)
    serve(project, provider, 2, concurrency=4)
    id = client.runs.create("job", inputs)["id"]

    run = client.runs.wait(id)
    assert (run["status"], run["reason"], run["failed_count"]) == ("paused", "10 of last 20 runs degraded", 5)
    assert len(provider.asked) - quiet_from == run["counts"]["degraded"] <= 20 + 2 * 4
    assert "its run is paused" in client.items.wait(inputs[-1]["item_id"])["reason"]

    provider.answer = chat
    project.temporal.cli("workflow", "signal", "--workflow-id", id, "--name", "resume")
    project.wait_until(inputs[-1]["item_id"], status="completed", seconds=200)
    run = client.runs.wait(id)
    records = client.items.list(run_id=id)
    assert (run["status"], run["failed_count"]) == ("partial", 5)
    assert sorted(record["item_id"] for record in records) == sorted(row["item_id"] for row in inputs)
    assert all(
        record["status"] == ("failed" if "bad" in record["input"] else "completed") for record in records
    )
    assert sorted(provider.asked) == sorted(row["input"] for row in inputs if "bad" not in row["input"])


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


def test_items_parked_by_a_streak_count_against_the_rate_and_single_items_are_held(project):
    project.write("""
        @step
        def look(n): return "" if n else "fine"

        @agent
        def job(n: int): return [look(n) for _ in range(4)]
    """)
    client = project.client
    project.worker(PAPAYYA_WORKLOAD_PAUSE_MIN_DEGRADED="2")
    for _ in range(2):
        assert "3 consecutive" in client.items.wait(client.items.create("job", 1)["id"])["reason"]

    held = client.items.wait(client.items.create("job", 0)["id"])
    assert (held["status"], held["reason"], held["step_count"]) == ("paused", "2 of last 2 runs degraded", 0)
    assert client.agents.resume("job")["resumed_items"] == 1
    assert client.items.wait(held["id"])["status"] == "completed"


def test_provider_errors_are_retried_exactly_and_no_credit_pauses_the_whole_run(each_project, provider):
    project, times = each_project, []
    runs, limited = project.client.runs, iter([error(429, headers={"Retry-After": "3"})])

    def answer(text):
        if text == "limited":
            times.append(time.monotonic())
            return next(limited, chat())
        return error(500, headers={"Retry-After": "0"}) if text == "down" else error(400)

    provider.answer = answer
    serve(project, provider, 2, concurrency=2)
    id = runs.create("job", [{"input": text} for text in ("down", "wrong", "limited")])["id"]
    assert runs.wait(id)["counts"] == {"failed": 2, "completed": 1}
    assert [provider.asked.count(text) for text in ("down", "wrong", "limited")] == [5, 1, 2]
    assert all(later - earlier >= 3 for earlier, later in itertools.pairwise(times))

    provider.asked.clear()
    provider.answer = lambda text: error(429, type="insufficient_quota", code="insufficient_quota")
    id = runs.create("job", rows(30))["id"]
    run = runs.wait(id)
    assert (run["status"], run["reason"], run["failed_count"]) == ("paused", "credit", 0)
    assert len(provider.asked) <= 2 * 2

    provider.answer = chat
    runs.resume(id)
    assert runs.wait(id)["counts"] == {"completed": 30}
