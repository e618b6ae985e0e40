"""Runs on workers that meet a provider's daily limit, or its outage."""

import functools
import time

import pytest
from billing_provider import Refuse
from limits import TooSoon
from runs import texts
from servers import FULL_SIZE, until

APP = """
import openai

client = openai.OpenAI()

@agent
def reply(text: str) -> str:
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="gpt-6-luna", messages=messages).choices[0].message.content

"""


def submit(project, rows):
    return project.client.runs.create("reply", [{"input": row, "item_id": row} for row in rows])["id"]


@pytest.mark.soak
def test_a_daily_limit_parks_the_run_until_it_resets(project, billing):
    reset = functools.cache(lambda: time.time() + (110 if FULL_SIZE else 7200))

    def brain(turn):
        left = reset() - time.time()
        message = (
            f"Rate limit reached on requests per day (RPD): Limit 2, Used 2. Please try again in {left:.0f}s."
        )
        return TooSoon({"error": {"message": message}}, {}) if billing.answered[1:] and left > 1 else "Done."

    billing.brain = brain
    project.write(APP)
    worker, client = project.worker("--concurrency", "2"), project.client
    id = submit(project, texts(40))

    def parked():
        items = client.items.list(run_id=id, status="running")
        return items and all(
            ", on " not in each["reason"] and "daily limit" in each["reason"] for each in items
        )

    until(parked)
    assert "waiting for the daily limit of gpt-6-luna at" in project.cli("status", id).stdout
    assert "waiting for the daily limit" in worker.output
    run = client.runs.get(id)
    assert run["status"] == "running" and run["counts"]["queued"] >= 25 and len(billing.received) <= 6
    if FULL_SIZE:
        worker.crash()
        project.worker()
        assert client.runs.wait(id)["counts"] == {"completed": 40}


@pytest.mark.soak_only
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("status", [500, 503])
def test_an_outage_of_five_minutes_needs_nobody_and_fails_only_the_bad_row(each_project, billing, status):
    project, rows, failed_at = each_project, texts(1000), []

    def brain(turn):
        if len(billing.answered) >= 300 and (not failed_at or time.monotonic() - failed_at[0] < 300):
            failed_at.append(time.monotonic())
            return Refuse(status)
        return Refuse(500) if turn.prompt == "row 600" else "Done."

    billing.brain = brain
    project.write(APP)
    project.workers(3, "--concurrency", "10")
    id = submit(project, rows)

    until(lambda: "which has been down since" in (project.client.runs.get(id)["reason"] or ""), seconds=200)
    run = project.client.runs.wait(id)

    assert run["counts"] == {"completed": 999, "failed": 1}
    assert [each["item_id"] for each in project.client.items.list(run_id=id, status="failed")] == ["row 600"]
    probes = sum(at > failed_at[0] + 60 for at in failed_at)
    print(f"{len(failed_at)} requests failed, {probes} of them after the first minute.")
    assert probes < 50
