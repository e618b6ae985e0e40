"""Waits and children through kills, deploys, continue-as-new and large numbers."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from billing_provider import Say
from databases import on_one_database
from servers import FULL_SIZE, Temporal, until
from waiting_app import APP, effects_of, until_parked

from papayya.worker._dev_server.supervisor import TUNING

pytestmark = pytest.mark.usefixtures("short_timeouts")


@pytest.fixture
def project(each_project, billing):
    each_project.write(APP)
    return each_project


def signal(project, id, **body):
    project.handle(id, lambda handle: handle.signal("event", body))


def test_events_that_are_sent_with_no_process_up_reach_the_next_deploy(project):
    workers, items = project.workers(2), project.client.items
    plain = items.create("collect", {"tag": "plain", "count": 2})["id"]
    signalled, late = (items.create("collect", {"tag": tag, "timeout": 8})["id"] for tag in "ab")
    held = items.create("unrepeatable", "held")["id"]
    parked = [until_parked(project, id, "waiting for event") for id in (plain, signalled, late)]
    until(lambda: items.get(held)["waits"])
    for worker in workers:
        worker.crash()
    assert (
        items.send(plain, "go", "first")["delivered"] and not items.send(plain, "go", "second")["delivered"]
    )
    signal(project, signalled, name="go", data="in time")
    deadline = max(datetime.fromisoformat(each["waits"][0]["expires_at"]) for each in parked[1:])
    until(lambda: time.time() > deadline.timestamp())
    assert not items.send(late, "go", "too late")["delivered"]
    # The deploy moves the wait into a step, which gives it another identity.
    moved = 'got.append(papayya.wait_for("go") if tag != "plain" else step(receive)())'
    deployed = APP.replace('got.append(papayya.wait_for("go", timeout))', moved)
    project.write(deployed + '\ndef receive(): return papayya.wait_for("go")')
    project.workers(2)

    outputs = [items.wait(id)["output"] for id in (plain, signalled, late)]
    assert outputs == [["first", "second"], ["in time"], ["timed out"]]
    assert project.wait_until(held, status="quarantine") and effects_of(project, "held") == ["top"]


def test_a_worker_stops_at_once_although_a_tool_sleeps_beside_other_work(make_project, temporal, billing):
    project = make_project(temporal)
    project.write("""
        @step
        async def nap():
            did("asleep")
            await papayya.sleep.aio(86400)

        @agent
        async def job(n):
            await asyncio.gather(nap(), asyncio.sleep(86400))
    """)
    worker = project.worker()
    id = project.client.items.create("job", 1)["id"]
    project.wait_until(id, reason="sleeping until")
    worker.terminate()

    worker.finish()
    assert project.client.items.get(id)["status"] == "queued"


def test_a_caller_waits_in_place_and_its_restart_finds_the_same_wait(make_project, temporal):
    project = make_project(temporal)
    project.write("""
        with papayya.Papayya().item("job", run_id=ID):
            print("got", papayya.wait_for("go"), papayya.wait_for("name", question="Who?"))
    """)
    first, items = project.start("app.py"), project.client.items
    until(lambda: f"papayya send {project.id} NAME DATA" in first.output)
    project.wait_until(project.id, reason="waiting for event 'go'")
    first.crash()
    signal(project, project.id, name="go", data=1)
    second = project.start("app.py")
    until(lambda: "Who?" in str(items.get(project.id)["waits"]))
    items.answer(project.id, "Ada")

    assert "got 1 Ada" in second.finish()


@on_one_database("sqlite")
def test_a_wait_and_its_deadline_survive_a_continue_as_new(make_project, database_url, billing, tmp_path):
    server = Temporal(tmp_path, *TUNING, "--dynamic-config-value=limit.historyCount.suggestContinueAsNew=40")
    try:
        project = make_project(server, database_url)
        project.write(APP)
        project.workers(2)
        items = project.client.items
        id = items.create("collect", {"tag": "long", "count": 2, "timeout": 7})["id"]
        until_parked(project, id, "waiting for event")
        describe = lambda: project.handle(id, lambda handle: handle.describe()).run_id  # noqa: E731
        first_run = describe()
        until(lambda: signal(project, id, name="other") or describe() != first_run)
        assert not items.steps(id)
        until(lambda: items.steps(id))
        signal(project, id, name="go", data="at last")

        assert items.wait(id)["output"] == ["timed out", "at last"]
    finally:
        project.close()
        server.kill()


@pytest.mark.timeout(800)
@on_one_database("sqlite")
def test_waiting_items_hold_no_thread_or_slot_and_cause_no_work(project, set_timings):
    count = 1000 if FULL_SIZE else 30
    set_timings(sweep=1)
    counting = """
from temporalio.client import WorkflowHandle
describe = WorkflowHandle.describe
def counted(self, **options):
    did(f"{os.getpid()} described {self.id}")
    return describe(self, **options)
WorkflowHandle.describe = counted
"""
    project.write(APP + counting)
    workers, client = project.workers(2, "--concurrency", "2"), project.client
    threads = lambda: sum(len(list(Path(f"/proc/{each.pid}/task").iterdir())) for each in workers)  # noqa: E731
    client.items.wait(client.items.create("collect", {"tag": "warm", "timeout": 0})["id"])
    before = threads()
    inputs = [{"input": {"tag": f"n{n}", "timeout": 86400}} for n in range(count)]
    run = client.runs.create("collect", inputs)["id"]
    until(lambda: sum(each.output.count("waiting for event") for each in workers) == count, seconds=600)
    ids = [each["id"] for each in client.items.list(run_id=run)]
    histories = lambda: [  # noqa: E731
        project.handle(id, lambda handle: handle.describe()).history_length for id in ids[:: count // 10]
    ]
    sweeps = {f"{worker.pid} described {run}" for worker in workers}

    def three_sweeps():
        seen = len(project.effects)
        until(
            lambda: all(project.effects[seen:].count(each) >= 3 for each in sweeps), "both workers to sweep"
        )
        return set(project.effects[seen:])

    # A sweep that woke a slow item as it started is followed by a pass over every item, 100 at a time.
    for _ in range(1 + count // 300):
        three_sweeps()
    until(lambda: histories() == histories())
    lengths = histories()

    assert three_sweeps() == sweeps
    assert histories() == lengths and threads() < before + 10
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda id: client.items.send(id, "go", id), ids))
    assert client.runs.wait(run)["counts"] == {"completed": count}
    assert all(each["output"] == [each["id"]] for each in client.items.list(run_id=run))


@pytest.mark.timeout(800)
@on_one_database("postgres")
def test_more_parents_than_slots_finish_through_a_kill_and_repeat_no_finished_call(project, billing):
    parents, children = (20, 50) if FULL_SIZE else (6, 6)
    billing.brain = lambda turn: Say(turn.prompt.upper())
    workers, client = project.workers(2, "--concurrency", "2"), project.client
    words = [f"w{n}" for n in range(children)]
    inputs = [
        {"input": {"tag": f"p{n}", "words": words, "options": {"concurrency": 4}}} for n in range(parents)
    ]
    run = client.runs.create("parent", inputs)["id"]
    until(lambda: len(billing.answered) > parents * children // 3, seconds=600)
    finished = [each["input"] for each in client.items.list(agent="child", status="completed")]
    workers[0].crash()
    project.worker("--concurrency", "2")
    record = client.runs.wait(run)

    assert record["counts"] == {"completed": parents} and finished
    for each in client.items.list(run_id=run):
        assert each["output"] == [f"{each['input']['tag']} {word}".upper() for word in words]
    asked = collections.Counter(turn.prompt for turn in billing.received)
    assert len(asked) == parents * (children + 2)
    assert asked.total() - len(asked) <= 4, "only the calls in flight on the dead worker may be repeated"
    assert {asked[prompt] for prompt in finished} == {1}
