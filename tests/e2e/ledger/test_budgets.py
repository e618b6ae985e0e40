"""An item's budget and a run's cap, on workers."""

import threading

import pytest
from batch_app import CALL_USD, rows, serve
from databases import postgres_project
from provider import chat
from servers import FULL_SIZE, until

import papayya


@pytest.mark.soak
@postgres_project
def test_a_cap_holds_across_workers_and_a_kill_and_can_be_raised(each_project, provider):
    project, count = each_project, 200 if FULL_SIZE else 30
    runs, freed = project.client.runs, threading.Event()

    def answer(text):
        if len(provider.asked) >= 5 and stuck.setdefault("text", text) == text and not freed.is_set():
            freed.wait()
        return chat(text)

    project.settings.update(PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2")
    stuck, provider.answer = {}, answer
    workers = serve(project, provider, 3)
    id = runs.create("job", rows(count), budget_cents_cap=20 * CALL_USD * 100)["id"]
    until(lambda: stuck, "a call to be in flight")
    reason = project.wait_until(stuck["text"].replace(" ", "-"), reason=", on ")["reason"]
    next(worker for worker in workers if f", on {worker.pid}@" in reason).crash()
    freed.set()

    run = runs.wait(id)
    assert (run["status"], run["reason"], run["reserved_calls"]) == ("budget_exceeded", "budget", 0)
    assert run["uncertain_calls"] >= 1 and len(provider.asked) <= 20
    assert run["cost_usd"] + run["uncertain_usd"] == pytest.approx(20 * CALL_USD)
    with pytest.raises(papayya.PapayyaAPIError, match="higher one"):
        runs.resume(id)

    before = len(provider.asked)
    # The kill may fall between the commit of a reply and that of its step. That reply is not bought again.
    recorded = {item["input"] for item in project.client.items.list(run_id=id) if item["cost_usd"]}
    runs.resume(id, budget_usd=1)
    run = runs.wait(id)
    assert (run["status"], run["counts"], run["reserved_calls"]) == ("completed", {"completed": count}, 0)
    assert sorted(provider.asked[before:]) == sorted({row["input"] for row in rows(count)} - recorded)
    assert run["cost_usd"] == pytest.approx(count * CALL_USD)


@pytest.mark.soak_only
@postgres_project
def test_an_unpriced_model_under_a_cap_pauses_and_is_priced_on_resume(each_project, provider):
    project, runs = each_project, each_project.client.runs
    provider.answer = lambda text: chat(text, model="home-made")
    workers = serve(project, provider, 2)
    id = runs.create("job", rows(8), budget_cents_cap=5 * CALL_USD * 100)["id"]

    run = runs.wait(id)
    assert (run["status"], run["cost_usd"], run["cost_priced"], len(provider.asked)) == (
        "paused",
        None,
        False,
        1,
    )
    assert "'home-made'" in run["reason"] and "set_price" in run["reason"]

    for worker in workers:
        worker.stop()
    project.open("priced")
    serve(project, provider)
    runs.resume(id)
    run = runs.wait(id)
    assert (run["status"], run["cost_priced"], len(provider.asked)) == ("budget_exceeded", True, 5)
    assert run["cost_usd"] == pytest.approx(5 * CALL_USD)


def test_a_body_that_swallows_the_pause_is_still_parked_by_the_workflow(project):
    items = project.client.items
    project.write("""
        from provider import chat

        @llm
        def ask(n): return chat(did(f"ask {n}"))

        @agent(budget_usd=0.0004)
        def job(count: int):
            for n in range(count):
                try:
                    ask(n)
                except papayya.WorkloadPaused as pause:
                    did(f"caught {pause.reason}")
            return "done"
    """)
    project.workers(2)
    id = items.create("job", 5)["id"]

    record = items.wait(id)
    assert (record["status"], record["pause_reason"], record["output"]) == ("paused", "budget", None)
    project.wait_for("caught budget", times=3)
    assert project.effects == ["ask 0", "ask 1", *["caught budget"] * 3]
    assert "papayya.park" in project.history(id)

    for body in ('{"budget_usd": "lots"}', '{"budget_usd": 0.001}'):
        project.temporal.cli("workflow", "signal", "--workflow-id", id, "--name", "resume", "--input", body)
    record = project.wait_until(id, status="completed")
    assert (record["output"], record["pause_reason"], record["step_count"]) == ("done", "budget", 5)
    assert "positive number" in project.query(id)["ignored_signals"][0]

    assert items.wait(items.create("job", 5, budget_cents=0.01)["id"])["step_count"] == 1
