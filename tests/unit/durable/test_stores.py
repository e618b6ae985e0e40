import asyncio
import dataclasses
import sqlite3
import threading

import pytest

import papayya
from papayya.durable import (
    CheckpointStore,
    DurableRunConfig,
    FileStore,
    Item,
    MemoryStore,
    RunCheckpoint,
    SQLiteStore,
    TaskEntry,
)

THEN = "2026-01-02T03:04:05+00:00"


def entry(label, outcome="ok", at=THEN):
    return TaskEntry(label, (1, 2), 5, at, outcome_status=outcome)


def test_every_field_is_preserved(store):
    full = TaskEntry(
        "ask", {"a": b"1"}, 5, THEN, "co_1", {"q": 1}, (2,), "llm", 1, 2, 3, "m", "length", "openai", "acme",
        {"k": "v"}, "degraded", "thin", "v1", 2, 1, "Busy: busy", "earlier", 0.25,
    )  # fmt: skip
    checkpoint = RunCheckpoint(
        "id", "job", [full], "running", THEN, THEN, "co_1", {"in": {1}}, "v1", {"k": "v"}, "acme", "parent",
        "degraded", 1, "run",
    )  # fmt: skip
    store.create(checkpoint)

    assert isinstance(store, CheckpointStore)
    assert store.load("id") == checkpoint
    assert store.load("unknown") is None


def test_roll_ups_follow_each_labels_latest_execution(store):
    store.create(RunCheckpoint("id", "job", [], "running"))
    for each in (entry("a", "failed"), entry("b", "degraded"), entry("c")):
        store.save_task("id", each)
    assert (store.load("id").worst_outcome_status, store.load("id").degraded_count) == ("failed", 2)

    for _ in range(2):
        store.save_task("id", entry("a", at="2026-02-02T00:00:00+00:00"))
    store.set_status("id", "completed", {"out": 1})
    loaded = store.load("id")
    assert (loaded.worst_outcome_status, loaded.degraded_count, loaded.status) == ("degraded", 1, "completed")
    assert [task.label for task in loaded.tasks] == ["a", "b", "c", "a"]


def test_writing_to_an_uncreated_id_raises(store):
    for write in (lambda: store.save_task("id", entry("a")), lambda: store.set_status("id", "failed")):
        with pytest.raises(RuntimeError, match="create"):
            write()


@pytest.mark.parametrize("id", ["../escape", "/etc/passwd", "..", "a\\b", "nul\0", "é" * 120, "\ud800"])
def test_no_id_names_a_file_outside_the_folder(tmp_path, id):
    store = FileStore(tmp_path / "inside")
    Item(DurableRunConfig("job", id, store=store)).complete(1)

    assert store.load(id).output == 1
    assert [path.parent.name for path in tmp_path.rglob("*") if path.is_file()] == ["inside"]


@pytest.mark.parametrize(("text", "says"), [("{", "not a papayya checkpoint"), ('{"format": 99}', "newer")])
def test_an_unreadable_checkpoint_is_named_and_left_alone(tmp_path, text, says):
    (tmp_path / "id.json").write_text(text)
    with pytest.raises(papayya.PapayyaError, match=says):
        Item(DurableRunConfig("job", "id", store=FileStore(tmp_path))).init()
    assert (tmp_path / "id.json").read_text() == text


def test_a_memory_store_holds_live_objects():
    store, lock = MemoryStore(), threading.Lock()
    Item(DurableRunConfig("job", "id", store=store)).step("make", lambda: lock)()

    assert Item(DurableRunConfig("job", "id", store=store)).step("make", threading.Lock)() is lock


def test_a_sqlite_store_records_runs_and_reopens(tmp_path):
    store = SQLiteStore(tmp_path / "local.db")
    assert papayya.map(abs, [-1, -2], run_id="nightly", store=store) == [1, 2]
    store.close()

    with sqlite3.connect(tmp_path / "local.db") as db:
        assert db.execute("select id, agent from papayya_runs").fetchall() == [("nightly", "abs")]
    again = papayya.map(
        lambda n: "ran", [-2], agent="abs", run_id="nightly", store=SQLiteStore(tmp_path / "local.db")
    )
    assert again == [2]


def test_a_custom_store_that_keeps_only_the_documented_fields_resumes():
    class Forgetful(MemoryStore):
        def save_task(self, run_id, entry):
            super().save_task(run_id, dataclasses.replace(entry, call=None))

    store, calls = Forgetful(), []
    for _ in range(2):
        fetch = Item(DurableRunConfig("job", "id", store=store)).step("fetch", lambda n: calls.append(n) or n)
        assert [fetch(1), fetch(2)] == [1, 2]
    assert calls == [1, 2]


def test_the_calls_store_wins_over_the_clients():
    clients, calls = MemoryStore(), MemoryStore()
    client = papayya.papayya(store=clients)
    first, second = client.item("job"), client.run("job", store=calls)
    first.complete(), second.complete()

    assert (clients.load(first.id).status, clients.load(second.id)) == ("completed", None)
    assert calls.load(second.id).status == "completed"


def test_a_store_that_drops_call_never_serves_a_step_that_gave_no_result():
    class Plain(MemoryStore):
        def save_task(self, run_id, entry):
            super().save_task(run_id, dataclasses.replace(entry, call=None))

    def fail(error):
        raise error

    client = papayya.Papayya(store=Plain())
    for id, error, options in (
        ("failed", KeyError(), {}),
        ("cut", KeyboardInterrupt(), {"repeatable": False}),
    ):
        with pytest.raises(type(error)):
            client.item("job", run_id=id).step("work", lambda error=error: fail(error), **options)()
    assert [client.item("job", run_id="failed").step("work", lambda n=n: n)() for n in (1, 2)] == [1, 1]
    with pytest.raises(papayya.WorkloadPaused, match="outcome is unknown"):
        client.item("job", run_id="cut").step("work", pytest.fail, repeatable=False)()

    def four_steps(result):
        item = client.item("job", run_id="streak")
        return [item.step("work", lambda: result)() for _ in range(4)]

    with pytest.raises(papayya.WorkloadPaused):
        four_steps("")
    assert four_steps("fine") == four_steps("other") == ["fine"] * 4


def test_a_side_effect_that_is_cut_off_while_it_runs_again_is_quarantined(store):
    client, ran = papayya.Papayya(store=store), []

    def attempt(error):
        def pay():
            ran.append(error)
            if error:
                raise error

        with client.item("job", run_id="order") as item:
            item.step("pay", pay, repeatable=False)()

    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error):
            attempt(error)
    with pytest.raises(papayya.WorkloadPaused, match="outcome is unknown"):
        attempt(None)

    assert ran == [ValueError, KeyboardInterrupt]


def test_a_task_that_outlives_its_step_leaves_the_steps_result_alone(store):
    ran, tasks = [], []

    async def attempt():
        item, has_ended = Item(DurableRunConfig(agent="job", run_id="order", store=store)), asyncio.Event()

        async def later():
            await has_ended.wait()
            await item.step("inner", asyncio.sleep)(0, "slept")

        async def outer():
            tasks.append(asyncio.create_task(later()))
            return ran.append("outer") or "done"

        await item.step("outer", outer)()
        has_ended.set()
        await asyncio.gather(*tasks)
        tasks.clear()

    asyncio.run(attempt())
    asyncio.run(attempt())

    assert ran == ["outer"]
