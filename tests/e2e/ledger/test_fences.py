"""The rate fence and the pause for credit, on workers."""

import itertools
import time

import pytest
from batch_app import rows, serve
from databases import postgres_project
from provider import chat, error
from servers import FULL_SIZE


@pytest.mark.soak
@postgres_project
def test_bad_rows_fail_alone_and_a_provider_gone_quiet_pauses_the_run(each_project, provider):
    project, count = each_project, 1000 if FULL_SIZE else 72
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
    project.temporal.cli(
        "workflow", "signal", "--workflow-id", id, "--name", "resume", "--input", '{"by": "ann"}'
    )
    project.wait_until(inputs[-1]["item_id"], status="completed", seconds=200)
    run = client.runs.wait(id)
    records = client.items.list(run_id=id)
    assert (run["status"], run["failed_count"]) == ("partial", 5)
    assert [(each["action"], each["by"]) for each in client.runs.decisions(id)] == [("resume", "ann")]
    assert sorted(record["item_id"] for record in records) == sorted(row["item_id"] for row in inputs)
    assert all(
        record["status"] == ("failed" if "bad" in record["input"] else "completed") for record in records
    )
    assert sorted(provider.asked) == sorted(row["input"] for row in inputs if "bad" not in row["input"])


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


def test_provider_errors_are_retried_exactly_and_no_credit_pauses_the_whole_run(project, provider):
    times = []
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
    id = runs.create("job", rows(12))["id"]
    run = runs.wait(id)
    assert (run["status"], run["reason"], run["failed_count"]) == ("paused", "credit", 0)
    assert len(provider.asked) <= 2 * 2

    provider.answer = chat
    runs.resume(id)
    assert runs.wait(id)["counts"] == {"completed": 12}
