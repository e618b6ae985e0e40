"""An item's budget and a run's cap."""

import asyncio
import collections
import contextlib
import threading
import uuid

import openai
import pytest
from batch_app import CALL_USD, rows, serve
from provider import chat, error
from servers import FULL_SIZE, until

import papayya
from papayya.durable import MemoryStore


@pytest.mark.soak
def test_a_cap_holds_across_workers_and_a_kill_and_can_be_raised(each_project, provider):
    project, count = each_project, 200 if FULL_SIZE else 50
    runs, freed = project.client.runs, threading.Event()

    def answer(text):
        if len(provider.asked) >= 5 and stuck.setdefault("text", text) == text and not freed.is_set():
            freed.wait()
        return chat(text)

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
    recorded = {item["input"] for item in project.client.items.list(run_id=id) if item["step_count"]}
    runs.resume(id, budget_usd=1)
    run = runs.wait(id)
    assert (run["status"], run["counts"], run["reserved_calls"]) == ("completed", {"completed": count}, 0)
    assert sorted(provider.asked[before:]) == sorted({row["input"] for row in rows(count)} - recorded)
    assert run["cost_usd"] == pytest.approx(count * CALL_USD)


def test_an_unpriced_model_under_a_cap_pauses_and_is_priced_on_resume(each_project, provider):
    project, runs = each_project, each_project.client.runs
    provider.answer = lambda text: chat(text, model="home-made")
    workers = serve(project, provider, 2)
    id = runs.create("job", rows(12), budget_cents_cap=5 * CALL_USD * 100)["id"]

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


def test_a_body_that_swallows_the_pause_is_still_parked_by_the_workflow(each_project):
    project, items = each_project, each_project.client.items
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


def test_an_items_budget_never_takes_an_unpriced_call_for_free(client):
    model = f"model-{uuid.uuid4()}"

    @papayya.agent(budget_usd=0.0003)
    def job(run, n):
        return [run.llm_step("ask", lambda n: chat(model=model))(n) for n in range(3)]

    def run():
        return papayya.map(job, [1], agent=model, run_id=model)

    with pytest.raises(
        papayya.WorkloadPaused, match=f"unpriced: no price is known for model '{model}'"
    ) as paused:
        run()
    papayya.set_price(model, input=0.15, output=0.60)
    client.items.resume(paused.value.run_id)
    with pytest.raises(papayya.WorkloadPaused, match=r"^budget$"):
        run()
    assert client.items.get(paused.value.run_id)["cost_usd"] == pytest.approx(2 * CALL_USD)

    client.items.resume(paused.value.run_id, budget_usd=1)
    assert len(run()[0]) == 3


@pytest.fixture
def ask(provider):
    model = openai.OpenAI(base_url=provider.url, api_key="test", max_retries=0)
    provider.answer = chat
    return lambda text: model.chat.completions.create(
        model="any", messages=[{"role": "user", "content": text}]
    )


@pytest.mark.parametrize("on_error", ["raise", "continue"])
def test_map_stops_at_its_cap_and_goes_on_under_a_higher_one(client, provider, ask, on_error):
    id, texts = str(uuid.uuid4()), [f"text {n}" for n in range(12)]
    options = {"agent": id, "run_id": id, "concurrency": 6, "on_error": on_error}

    with pytest.raises(papayya.WorkloadPaused) as paused:
        papayya.map(
            lambda text: papayya.llm(ask, label="ask")(text).id, texts, budget_usd=4.5 * CALL_USD, **options
        )
    assert (paused.value.reason, paused.value.run_id, len(provider.asked)) == ("budget", id, 4)
    assert client.runs.get(id)["status"] == "budget_exceeded"

    assert (
        len(papayya.map(lambda text: papayya.llm(ask, label="ask")(text).id, texts, budget_usd=1, **options))
        == 12
    )
    assert collections.Counter(provider.asked) == collections.Counter(texts)


def test_iter_stops_at_its_cap_even_if_the_loop_swallows_that(here, provider, ask):
    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        for text in papayya.iter("abcdef", agent=str(uuid.uuid4()), budget_usd=2 * CALL_USD):
            with contextlib.suppress(Exception):
                papayya.llm(ask, label="ask")(text)
    assert provider.asked == ["a", "b"]


def test_a_refused_attempt_is_free_but_one_that_raised_after_its_answer_stays_charged(here, provider, ask):
    id, refusals = str(uuid.uuid4()), [error(429, headers={"Retry-After": "0"})] * 3
    provider.answer = lambda text: refusals.pop() if text == "b" and refusals else chat(text)

    def parse(text):
        reply = ask(text)
        return int(text) if text == "c" else reply

    with pytest.raises(papayya.WorkloadPaused):
        papayya.map(
            papayya.llm(parse), "abcdef", agent=id, run_id=id, budget_usd=4 * CALL_USD, on_error="continue"
        )

    run = papayya.Papayya().runs.get(id)
    assert "".join(provider.asked) == "abbbbcd"
    assert (run["uncertain_calls"], run["uncertain_usd"]) == (1, pytest.approx(CALL_USD))


@pytest.mark.parametrize("calls_each", [1, 2])
def test_a_model_call_inside_another_does_not_wait_for_itself_and_is_priced_once(client, ask, calls_each):
    id, inner = str(uuid.uuid4()), papayya.llm(ask, label="inner")
    outer = papayya.llm(
        lambda text: inner(text) if calls_each == 1 else inner(text) and ask(text), label="outer"
    )

    assert len(papayya.map(outer, "abc", agent=id, run_id=id, budget_usd=1, concurrency=3)) == 3
    assert client.runs.get(id)["cost_usd"] == pytest.approx(3 * calls_each * CALL_USD)


def test_a_sync_call_in_an_async_body_does_not_wait_for_the_loop_that_it_blocks(client, provider, ask):
    id = str(uuid.uuid4())

    @papayya.llm
    async def first(text):
        return await asyncio.to_thread(ask, text)

    async def job(text):
        await first(text)
        papayya.llm(ask, label="second")(text)

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(job, "abcdefghij", agent=id, run_id=id, budget_usd=6 * CALL_USD, concurrency=10)
    assert len(provider.asked) <= 6
    papayya.map(job, "abcdefghij", agent=id, run_id=id, budget_usd=1, concurrency=10)
    assert len(provider.asked) == 20


def test_calls_that_never_report_a_cost_do_not_go_on_under_a_cap(here, provider, ask):
    parse = papayya.llm(lambda text: int(ask(text).id), label="parse")
    with pytest.raises(papayya.WorkloadPaused, match="3 calls such as 'parse' may have been billed"):
        papayya.map(
            parse, "abcdef", agent=str(uuid.uuid4()), budget_usd=1, concurrency=6, on_error="continue"
        )
    assert len(provider.asked) == 3


@pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="positive number"):
        papayya.agent(budget_usd=budget)
    with pytest.raises(ValueError, match="positive number"):
        papayya.map(str, [1], budget_usd=budget)


def test_a_cap_needs_the_ledger():
    with pytest.raises(ValueError, match="cannot be used with store="):
        papayya.map(str, [1], budget_usd=1, store=MemoryStore())
