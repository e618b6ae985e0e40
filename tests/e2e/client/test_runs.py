"""Submitted runs, on workers."""

import asyncio
import socket
import threading

import pytest
from batch_app import rows, serve
from databases import on_one_database, postgres_project
from provider import chat, error
from servers import until

import papayya


@on_one_database("postgres")
def test_a_run_goes_through_its_statuses(each_project):
    project, runs = each_project, each_project.client.runs
    project.write("""
        @agent
        def job(run, text: str):
            wait_for("go")
            return run.step("parse", int)(text)
    """)

    def streamed():
        for n in range(600):
            yield {"input": str(n)}
        seen.append(runs.list()[0])

    seen = []
    large = runs.create("job", streamed(), name="large")
    assert (seen[0]["status"], seen[0]["item_count"]) == ("materializing", 500)
    assert (large["status"], large["total_items"], large["group_id"]) == ("queued", 600, large["id"])
    assert "waiting for a worker" in large["reason"] and large["agent_id"] == "job"
    assert runs.cancel(large["id"])["counts"] == {"cancelled": 600}

    inputs = {"completed": ["1"], "partial": ["1", "x"], "failed": ["x"]}
    made = {
        status: runs.create("job", [{"input": t, "item_id": t} for t in inputs[status]]) for status in inputs
    }
    with pytest.raises(TimeoutError, match="still queued"):
        runs.wait(made["failed"]["id"], timeout=0.1)
    project.worker()
    until(lambda: runs.get(made["partial"]["id"])["status"] == "running")
    project.open("go")

    assert [runs.wait(run["id"])["status"] for run in made.values()] == list(inputs)
    assert [run["status"] for run in runs.list(agent="job")] == [
        "failed",
        "partial",
        "completed",
        "cancelled",
    ]
    assert [run["worst_outcome_status"] for run in runs.list(item_id="1")] == ["failed", "ok"]
    assert project.handle(made["partial"]["id"], lambda h: h.result())["counts"] == {
        "completed": 1,
        "failed": 1,
    }
    assert runs.create("job", [])["status"] == "completed"
    for refused in (runs.cancel, runs.resume):
        with pytest.raises(papayya.PapayyaAPIError) as raised:
            refused(made["partial"]["id"])
        assert raised.value.status == 409

    single = project.client.items.create("job", "5")["id"]
    assert runs.wait(single)["counts"] == {"completed": 1} and runs.list(limit=1)[0]["id"] == single


def test_a_repeated_key_creates_nothing_and_completes_a_submission_that_was_cut_off(each_project):
    project, runs = each_project, each_project.client.runs
    project.write("""
        def rows():
            for n in range(700):
                if n == 600:
                    die_once()
                yield {"input": n}

        print(papayya.Papayya().runs.create("job", rows(), idempotency_key="march")["id"])
    """)
    project.python(expect=-9)
    [cut_off] = runs.list()
    assert (cut_off["status"], cut_off["item_count"]) == ("materializing", 500)

    assert (
        project.python().strip()
        == cut_off["id"]
        == runs.create("job", rows(3), idempotency_key="march")["id"]
    )
    assert [(run["status"], run["item_count"]) for run in runs.list()] == [("queued", 700)]
    assert runs.create("other", rows(1), idempotency_key="march")["id"] != cut_off["id"]


@postgres_project
def test_concurrency_cap_holds_across_workers_and_through_a_resume(each_project):
    project, runs = each_project, each_project.client.runs
    project.write("""
        @step
        def work(n):
            if not os.path.exists("mended.open"):
                raise papayya.WorkloadPaused("not yet")
            did("in"), time.sleep(0.1), did("out")
            return n

        @agent
        def job(text): return work(text)
    """)
    project.workers(2)
    id = runs.create("job", rows(10), concurrency_cap=2)["id"]
    assert runs.wait(id)["counts"] == {"paused": 10}

    project.open("mended")
    runs.resume(id)
    assert runs.wait(id)["counts"] == {"completed": 10}
    assert project.most_at_once() <= 2


@pytest.mark.parametrize(
    ("database_url", "how"),
    [
        ("sqlite", "client"),
        ("postgres", "cancel"),
        ("postgres", "terminate"),
    ],
    indirect=["database_url"],
)
def test_cancelling_stops_the_spending_and_the_ledger_agrees(each_project, provider, how):
    project, runs, never = each_project, each_project.client.runs, threading.Event()
    project.settings.update(
        PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2", PAPAYYA_SWEEP_SECONDS="1"
    )
    provider.answer = lambda text: (
        chat(text) if provider.asked.index(text) < 6 else never.wait(200) and chat()
    )
    serve(project, provider, 2, concurrency=3, is_async=True)
    id = runs.create("job", rows(300), budget_cents_cap=100)["id"]
    until(lambda: len(provider.asked) == 12 and runs.get(id)["counts"]["completed"] == 6)

    if how == "client":
        assert runs.cancel(id)["status"] == "cancelled"
    else:
        project.temporal.cli("workflow", how, "--workflow-id", id)
    run = runs.wait(id)
    until(lambda: project.open_workflows() == 0, "every workflow to close")
    never.set()

    assert (run["status"], run["counts"]) == ("cancelled", {"completed": 6, "cancelled": 294})
    assert (run["reserved_calls"], run["uncertain_calls"], len(provider.asked)) == (0, 6, 12)


def test_callbacks_are_retried_and_say_what_became_of_them(project, provider):
    project.write("@agent\ndef job(n: int): return n + 1")
    client, url = project.client, f"{provider.url}/hook?token=hush-hush"
    provider.script = [error(503, headers={"Retry-After": "0.1"}), {}]
    project.worker()

    id = client.runs.create("job", [{"input": 1}, {"input": "x"}], callback_url=url)["id"]
    until(lambda: client.runs.get(id)["callback_status"] == "delivered")
    assert [(sent["id"], sent["status"]) for sent in provider.requests] == [(id, "partial")] * 2
    assert "hush-hush" not in project.history(id)

    provider.script = [error(404)]
    id = client.items.create("job", 2, callback_url=url)["id"]
    assert project.handle(id, lambda handle: handle.result()) == 3
    assert client.items.get(id)["callback_status"] == "failed: status 404"
    assert [(sent["id"], sent["output"]) for sent in provider.requests[2:]] == [(id, 3)]


def test_a_callback_that_is_never_answered_times_out(project):
    project.write("""
        from papayya.activities import callback_sender

        callback_sender.TRY_SECONDS = 0.5

        @agent
        def job(n: int): return n
    """)
    project.worker()
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        id = project.client.items.create("job", 1, callback_url=f"http://127.0.0.1:{deaf.getsockname()[1]}")[
            "id"
        ]
        record = project.wait_until(id, callback_status="retrying: no answer")
    assert record["status"] == "completed" and "Timeout" in record["callback_status"]


def test_the_resources_as_coroutines_and_a_stream_of_steps(project):
    project.write("""
        @step
        def count(n):
            if n == 2:
                wait_for("go")
            return n

        @agent
        def job(n: int): return [count(each) for each in range(n)]
    """)
    project.worker()
    client = project.client

    async def given():
        yield {"input": 3, "item_id": "three"}

    async def main():
        run, events = await client.aio.runs.create("job", given()), []
        async for event in client.aio.items.stream("three"):
            events.append(event)
            if event.get("id") == 2:
                project.open("go")
        return await client.aio.runs.wait(run["id"]), events, [row async for row in client.aio.triage.iter()]

    run, events, troubles = asyncio.run(main())
    assert (run["status"], troubles) == ("completed", [])
    assert [(event["id"], event["data"]["result"]) for event in events[:-1]] == [(1, 0), (2, 1), (3, 2)]
    assert events[-1] == {
        "event": "terminal",
        "data": {"status": "completed", "outcome": "ok", "reason": None},
    }
    assert list(client.items.stream("three", from_step=2)) == events[2:]


def test_a_worker_on_another_task_queue_is_not_waited_for(project):
    project.write("""
        @agent
        def job(n: int):
            step(die_once)("died")

        if __name__ == "__main__":
            papayya.map(job, [1], run_id=ID)
    """)
    project.python(expect=-9)
    [item] = project.client.items.list(run_id=project.id)
    project.wait_until(item["id"], status="paused")
    project.worker(PAPAYYA_TASK_QUEUE=f"{project.queue}-other")
    assert project.client.runs.wait(project.id, timeout=60)["counts"] == {"detached": 1}
