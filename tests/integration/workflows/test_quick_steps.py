"""Quick steps are local activities, and the others are still ordinary ones."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from provider import chat
from servers import until

import papayya


def ordinary(events):
    return [
        name for each in events if (name := each.activity_task_scheduled_event_attributes.activity_type.name)
    ]


@pytest.fixture
def id():
    return f"job-{uuid.uuid4().hex}"


def test_a_slow_step_shows_as_pending_and_a_failed_try_as_a_retry(here, id):
    tries, go = [], threading.Event()

    def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError("reset by peer")
        return go.wait()

    def job():
        with papayya.Papayya().item(id, run_id=id) as item:
            item.step("quick", lambda: 1)()
            item.step("flaky", flaky)()

    with ThreadPoolExecutor() as threads:
        running = threads.submit(job)
        try:
            until(lambda: len(tries) == 2)
            [pending] = until(lambda: here.pending_activities(id))
        finally:
            go.set()
        running.result()

    assert (pending.activity_type.name, pending.attempt) == ("flaky", 2)
    assert pending.last_failure.message == "reset by peer"
    assert [name for name in here.activities(id) if name != "papayya.drive"] == ["quick", "flaky"]


def test_the_interceptor_parks_an_item_between_quick_steps(here, id):
    asked = []

    @papayya.agent(name=id, budget_usd=0.0003)
    def job(run, n):
        return [run.llm_step("ask", lambda n: asked.append(n) or chat())(n) for n in range(3)]

    def parks_after_a_local_step():
        asked.clear()
        with pytest.raises(papayya.WorkloadPaused, match=r"^budget$") as paused:
            job(1)
        events = here.events(paused.value.run_id)
        assert asked == [0, 1] and "papayya.park" in ordinary(events)
        return "ask" not in ordinary(events)

    until(parks_after_a_local_step)  # An earlier test's worker may have the workflows for another second.


def test_an_id_that_is_used_again_gets_none_of_its_earlier_steps_results(here, id):
    def workflow_result(output):
        with papayya.Papayya().item(id, run_id=id, partition_key=id) as item:
            item.complete(item.step("work", lambda: output)())
        return here.handle(id, lambda handle: handle.result())

    assert workflow_result("first") == "first"
    here.client.erase(partition_key=id, dry_run=False)
    assert workflow_result("second") == "second"
