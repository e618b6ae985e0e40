"""An item's budget and a run's cap, for items that their caller hosts."""

import asyncio
import collections
import contextlib
import uuid

import openai
import pytest
from batch_app import CALL_USD
from databases import sqlite_client
from provider import chat, error

import papayya


@sqlite_client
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


@pytest.mark.parametrize(
    ("client", "on_error"), [("sqlite", "raise"), ("postgres", "continue")], indirect=["client"]
)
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


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_refused_attempt_is_free_but_one_that_raised_after_its_answer_stays_charged(
    here, provider, ask, monkeypatch, is_seen
):
    monkeypatch.setenv("PAPAYYA_CAPTURE", str(int(is_seen)))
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
    uncertain = 0 if is_seen else 1
    assert (run["uncertain_calls"], run["uncertain_usd"]) == (uncertain, pytest.approx(uncertain * CALL_USD))
    assert run["cost_usd"] == pytest.approx((4 - uncertain) * CALL_USD)


@pytest.mark.parametrize(("client", "calls_each"), [("sqlite", 1), ("postgres", 2)], indirect=["client"])
def test_a_model_call_inside_another_does_not_wait_for_itself_and_is_priced_once(client, ask, calls_each):
    id, inner = str(uuid.uuid4()), papayya.llm(ask, label="inner")
    outer = papayya.llm(
        lambda text: inner(text) if calls_each == 1 else inner(text) and ask(text), label="outer"
    )

    assert len(papayya.map(outer, "abc", agent=id, run_id=id, budget_usd=1, concurrency=3)) == 3
    assert client.runs.get(id)["cost_usd"] == pytest.approx(3 * calls_each * CALL_USD)


@sqlite_client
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


def test_calls_that_never_report_a_cost_do_not_go_on_under_a_cap(here, provider, ask, monkeypatch):
    monkeypatch.setenv("PAPAYYA_CAPTURE", "0")
    parse = papayya.llm(lambda text: int(ask(text).id), label="parse")
    with pytest.raises(papayya.WorkloadPaused, match="3 calls such as 'parse' may have been billed"):
        papayya.map(
            parse, "abcdef", agent=str(uuid.uuid4()), budget_usd=1, concurrency=6, on_error="continue"
        )
    assert len(provider.asked) == 3


def test_a_cap_that_cannot_be_exact_is_warned_of_once_for_all_child_runs(here, ask, caplog):
    id = str(uuid.uuid4())

    def parent(texts):
        return papayya.map(lambda text: papayya.llm(ask, label="ask")(text).id, texts)

    papayya.map(parent, ["ab", "cd", "ef"], run_id=id, budget_usd=1)
    assert caplog.text.count("may overshoot the cap") == 1
