"""Items that wait: for a timer, a caller or a person."""

import re

import pytest
from databases import on_one_database
from servers import until

import papayya

pytestmark = pytest.mark.usefixtures("short_timeouts")


def test_a_long_sleep_frees_its_slot_and_survives_a_restart(project):
    project.write("""
        @step
        def now(name): did(name); return time.time()

        @agent
        def job(seconds: float):
            did("attempt")
            began = now(f"before {seconds}")
            papayya.sleep(seconds)
            return now(f"after {seconds}") - began
    """)
    first = project.worker("--concurrency", "1")
    items = project.client.items
    day, short = items.create("job", 86400)["run_id"], items.create("job", 12)["run_id"]
    until(lambda: first.output.count("sleeping until") == 2, "both items to park")
    deadline = items.get(day)["reason"]
    first.crash()
    project.worker()

    assert items.wait(short)["output"] >= 12
    assert project.effects.count("attempt") == 3 and project.effects.count("before 12.0") == 1
    assert (items.get(day)["status"], items.get(day)["reason"]) == ("running", deadline)
    assert project.query(day)["reason"] == deadline
    assert not project.pending_activities(day)
    assert items.cancel(day)["status"] == "cancelled"


def test_a_worker_keeps_nothing_of_a_parked_item(project):
    project.write("""
        import gc, weakref

        gc.disable()  # Only the worker's own collections are left.

        class Document: ...
        documents = weakref.WeakSet()

        @agent
        async def job(n):
            documents.add(document := Document())
            await papayya.sleep.aio(86400)

        @agent
        def count(n):
            return {"kept": len(documents)}
    """)
    worker, items = project.worker(), project.client.items
    for n in range(3):
        items.create("job", n)
    until(lambda: worker.output.count("sleeping until") == 3, "the items to park")

    until(lambda: items.wait(items.create("count", 0)["run_id"])["output"] == {"kept": 0})


def test_a_body_parks_only_once_nothing_else_in_it_is_going_on(project):
    project.write("""
        @step
        async def work(n): return did(f"work {n}")

        async def busy(numbers):
            for n in numbers:
                await asyncio.sleep(1.5)
                await work(n)

        @agent
        async def job(n):
            branches = [asyncio.create_task(each) for each in (papayya.sleep.aio(3600), busy([0]))]
            await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
            branches[0].cancel()
            background = asyncio.create_task(busy([1, 2]))
            await papayya.sleep.aio(7200)
    """)
    worker = project.worker()
    project.client.items.create("job", 1)
    until(lambda: "sleeping until" in worker.output)

    assert project.effects == ["work 0", "work 1", "work 2"]


def test_a_restart_does_not_reset_a_callers_sleep(project):
    project.write("""
        with papayya.Papayya().item("job", run_id=ID):
            papayya.sleep(float(sys.argv[1]))
    """)
    deadlines = set()
    for seconds in ("3600", "7200"):
        caller = project.start("app.py", seconds)
        until(lambda: project.client.items.list(status="running"))
        deadlines.add(project.wait_until(project.id, reason="sleeping until")["reason"].partition(",")[0])
        caller.crash()

    assert len(deadlines) == 1
    assert [step["label"] for step in project.client.items.steps(project.id)] == ["papayya.sleep"]


def test_a_caller_that_exits_leaves_its_item_detached(project):
    project.write("""
        item = papayya.Papayya().item("job", run_id=ID)
        item.step("work", did)("work")
        if sys.argv[1:]:
            item.complete("done")
    """)
    assert project.python() == ""

    record = project.client.items.get(project.id)
    assert (record["status"], record["pause_reason"]) == ("paused", "detached")
    assert "same run_id" in project.handle(project.id, lambda handle: _memo(handle))["Outcome"]
    with pytest.raises(papayya.PapayyaAPIError, match="Only its caller"):
        project.client.items.resume(project.id)
    project.python("app.py", "finish")
    assert project.handle(project.id, lambda handle: handle.result()) == "done"
    assert project.effects == ["work"]


async def _memo(handle):
    return await (await handle.describe()).memo()


QUARANTINABLE = """
    @step
    def slow(): did("slow"); wait_for("slow"); return 1

    @step
    def after(): return did("after")

    @agent
    def job(n): return [slow(), after()]
"""


def test_quarantine_holds_an_item_after_its_step_in_flight(project):
    items = project.client.items
    project.write(QUARANTINABLE)
    worker = project.worker()
    id = items.create("job", 1)["run_id"]
    project.wait_for("slow")

    assert items.quarantine(id, "looks odd")["status"] == "quarantine"
    project.open("slow")
    until(lambda: re.search(f" quarantine.*item={id}", worker.output))
    until(lambda: project.query(id)["reason"] == "looks odd", "the workflow to learn of the quarantine")
    assert project.effects == ["slow"]
    assert items.release(id)["quarantine_disposition"] == "released"
    assert items.wait(id)["output"] == [1, "after"]
    assert project.effects == ["slow", "after"]


@on_one_database("sqlite")
def test_decisions_take_effect_with_no_worker_up(each_project):
    project, items = each_project, each_project.client.items
    project.write(QUARANTINABLE)
    project.open("slow")
    kept, dropped = (items.create("job", n)["run_id"] for n in (1, 2))
    for id in (kept, dropped):
        items.quarantine(id, "hold on")
    items.release(kept)
    assert items.discard(dropped)["quarantine_disposition"] == "discarded"
    with pytest.raises(papayya.PapayyaAPIError) as refused:
        items.release(dropped)
    assert refused.value.status == 409
    project.worker()

    assert items.wait(kept)["status"] == "completed"
    assert items.wait(dropped)["status"] == "cancelled"
    assert project.effects == ["slow", "after"]
