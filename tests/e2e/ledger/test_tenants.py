"""Fairness, per-tenant limits and cost per tenant."""

import pytest
from batch_app import CALL_USD, rows, serve
from databases import postgres_project
from provider import chat
from servers import until


@pytest.mark.soak_only
@postgres_project
def test_one_tenants_thousand_items_do_not_starve_anothers_ten(each_project, provider):
    project, runs = each_project, each_project.client.runs
    provider.answer = chat
    serve(project, provider, 2, concurrency=2)
    big, small = rows(1000, "big", partition_key="big"), rows(10, "small", partition_key="small")
    id = runs.create("job", big + small)["id"]

    def asked(prefix):
        return [n for n, text in enumerate(provider.asked) if text.startswith(prefix)]

    until(lambda: len(asked("small")) == 10)
    assert asked("small")[-1] < 40
    other = runs.create("job", rows(10, "other", partition_key="other"))["id"]
    assert runs.wait(other)["status"] == "completed" and asked("other")[-1] - asked("other")[0] < 60

    runs.cancel(id)
    tenants = {tenant["partition_key"]: tenant for tenant in runs.wait(id)["tenants"]}
    assert (tenants["small"]["item_count"], tenants["small"]["cost_usd"]) == (
        10,
        pytest.approx(10 * CALL_USD),
    )
    assert tenants["big"]["cost_usd"] == pytest.approx(len(asked("big")) * CALL_USD)


def test_single_items_are_taken_fairly_too(project):
    project.write("@agent\ndef job(text): did(text)")
    items = project.client.items
    project.start("-m", "papayya", "dev")
    ids = [items.create("job", tenant, partition_key=tenant)["id"] for tenant in ["big"] * 40 + ["small"] * 2]
    for id in ids:
        until(lambda id=id: project.pending_activities(id))
    project.worker("--concurrency", "1")

    project.wait_for("small", times=2)
    assert project.effects[:20].count("small") == 2


def test_parked_items_do_not_hold_up_the_rest(project):
    client = project.client
    project.write("""
        @agent
        def job(text: str):
            if text.startswith("asleep"):
                papayya.sleep(3600)
            if text.startswith("paused"):
                raise papayya.WorkloadPaused("ask a person")
    """)
    project.workers(2, "--concurrency", "1")
    id = client.runs.create("job", rows(4, "asleep") + rows(4, "paused") + rows(4), concurrency_cap=2)["id"]
    until(lambda: client.runs.get(id)["counts"] == {"running": 4, "paused": 4, "completed": 4})
    assert client.runs.cancel(id)["counts"] == {"cancelled": 8, "completed": 4}


@postgres_project
def test_concurrency_per_key_holds_across_workers_and_lets_other_tenants_by(each_project):
    project, client = each_project, each_project.client
    project.write("""
        @step
        def work(text):
            if text.startswith("slow"):
                did("in"), wait_for("go"), time.sleep(0.05), did("out")
            return text

        @agent(concurrency_per_key=2)
        def job(text): return work(text)
    """)
    project.workers(2, "--concurrency", "2")
    id = client.runs.create("job", rows(12, "slow", partition_key="slow") + rows(12, "quick"))["id"]

    until(lambda: client.runs.get(id)["counts"] == {"completed": 12, "running": 2, "queued": 10})
    waiting = [item["reason"] for item in client.items.list(run_id=id, status="queued")]
    assert "waiting: tenant 'slow' is at concurrency_per_key=2" in waiting
    project.open("go")
    assert client.runs.wait(id)["counts"] == {"completed": 24} and project.most_at_once() == 2


@postgres_project
def test_rate_limit_caps_each_tenants_starts(each_project):
    project, client = each_project, each_project.client
    project.write("""
        @agent(rate_limit="3/min")
        def job(text): did(text)
    """)
    project.workers(2)
    id = client.runs.create("job", rows(6, "a", partition_key="a") + rows(2, "b", partition_key="b"))["id"]

    def waiting():
        return [item["reason"] for item in client.items.list(run_id=id) if item["status"] != "completed"]

    until(lambda: waiting() == ["waiting: tenant 'a' is at rate_limit=3/min"] * 3)
    assert len(project.effects) == 5
