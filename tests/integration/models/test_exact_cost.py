"""A run's cost and cap, against a provider that keeps its own bill."""

import asyncio
import contextlib
import functools
import threading
import uuid

import openai
import pydantic
import pytest
from billing_provider import PRICES, Refuse, Say
from databases import sqlite_client
from model_clients import PROTOCOLS, ask, ask_async, user
from provider import chat
from servers import until

import papayya
from papayya import Agent, ModelSettings
from papayya.client.operator_client import OperatorClient


@pytest.fixture
def id():
    return str(uuid.uuid4())


def notes_of(run_id):
    return " ".join(OperatorClient().displays.facts(run_id).notes)


class Total(pydantic.BaseModel):
    total: int


def parse(text):
    return openai.OpenAI().chat.completions.parse(model="gpt-5.5", messages=user(text), response_format=Total)


class Adder(Agent):
    name, model, output_type, output_retries = "adder", ["gpt-5.4-mini", "claude-haiku-4-5"], Total, 1


def test_over_a_mix_of_faults_and_ways_to_ask_the_cost_is_the_bill(client, billing, id, monkeypatch):
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_WINDOW", "0")
    ways = {
        "between": ask,
        "stream": lambda text: ask(text, "responses", "async stream", service_tier="flex"),
        "parse": papayya.llm(parse),
        "step": papayya.step("two")(lambda text: [ask(text, way="stream"), ask(text, "messages")]),
        "fallback": papayya.llm("either", fallback=lambda text: ask(text, "messages"))(ask),
        "agent": lambda text: Adder().run_sync(text).status,
    }
    faults = {
        "cut": Say('{"to', stop="length"),
        "refusal": Say("No.", stop="refusal"),
        "busy": Refuse(429),
        "misfit": "?",
    }
    seen = set()

    def brain(turn):
        is_first, _ = turn.prompts[0] not in seen, seen.add(turn.prompts[0])
        return faults[turn.prompt.split()[1]] if is_first else '{"total": 3}'

    billing.brain, billing.project_tier = brain, "priority"
    rows = [f"{way} {fault}" for way in ways for fault in faults]
    papayya.map(
        lambda row: ways[row.split()[0]](row),
        rows,
        agent=id,
        run_id=id,
        budget_usd=9,
        concurrency=6,
        on_error="continue",
    )

    run = client.runs.get(id)
    assert (run["cost_usd"], run["cost_priced"]) == (pytest.approx(billing.bill, abs=1e-8), True)
    assert run["uncertain_calls"] == 0 and len(billing.charges) > len(rows)
    recovered = ("fallback refusal", "agent refusal", "agent misfit", *(f"{way} busy" for way in ways))
    outcomes = {item["input"]: item["outcome"] for item in client.items.list(run_id=id)}
    assert {outcomes[row] for row in recovered} == {"ok"}


def limited(text):
    return ask(text, max_completion_tokens=1000)


class Limited(Agent):
    name, model, model_settings = "limited", "gpt-5.5", ModelSettings(max_tokens=1000)


@pytest.mark.parametrize(
    ("client", "work"),
    [
        ("sqlite", limited),
        ("postgres", papayya.llm(limited)),
        ("sqlite", papayya.step("three")(lambda text: [limited(f"{text}{n}") for n in range(3)])),
        ("sqlite", lambda text: Limited().run_sync(text).output),
    ],
    indirect=["client"],
    ids=["between steps", "llm", "step", "agent"],
)
def test_a_cap_is_hard_for_any_request_with_a_reply_limit(client, billing, id, work):
    # The first replies are cheap, and the project is on a tier that no request names.
    billing.brain = lambda turn: Say("Hello.", tokens=10 if len(billing.answered) < 3 else 1000)
    billing.project_tier, rows = "priority", list("abcdefghijkl")

    def run(cap):
        return papayya.map(lambda row: work(row), rows, agent=id, run_id=id, budget_usd=cap, concurrency=12)

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        run(0.5)
    assert 0.4 < billing.bill <= 0.5 and client.runs.get(id)["cost_usd"] == pytest.approx(billing.bill)
    assert "The next call could cost $0.0" in notes_of(id) and "overshoot" not in notes_of(id)

    assert len(run(9)) == len(rows) and client.runs.get(id)["cost_usd"] == pytest.approx(billing.bill)
    assert len({turn.prompt for turn in billing.answered}) == len(billing.answered)


@sqlite_client
@pytest.mark.parametrize(
    ("model", "why", "concurrency"),
    [
        ("grok-4.3", "whose reasoning does not count", 12),
        ("gpt-5.4-mini", "billed for more than its reply limit", 1),
    ],
)
def test_where_the_limit_is_no_bound_the_cap_goes_by_estimates_and_says_so(
    client, billing, id, model, why, concurrency
):
    billing.brain = lambda turn: Say("Hello.", extra_reasoning=30_000)

    def job(text):
        return ask(text, model=model, max_tokens=100)

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(job, "abcdefghijkl", agent=id, run_id=id, budget_usd=0.5, concurrency=concurrency)
    assert 0.4 < billing.bill <= 0.5 and why in notes_of(id)


def test_steps_that_wait_for_the_cap_do_not_keep_each_other_from_its_last_call(client, billing, id):
    """Each request may cost $0.30 and costs $0.03, so $0.35 covers two of them in turn."""
    billing.brain, all_have_estimates = lambda turn: Say("Hello.", tokens=1000), threading.Barrier(4)

    @papayya.llm
    def answer(text):
        send = functools.partial(ask, text, model="gpt-5.5", max_tokens=10_000, service_tier="default")
        first = None if billing.answered else send()
        all_have_estimates.wait(60)
        return first or send()

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(lambda text: answer(text), "abcd", agent=id, run_id=id, budget_usd=0.35, concurrency=4)
    assert len(billing.answered) == 2


@sqlite_client
def test_waiting_for_the_cap_does_not_use_up_a_steps_timeout(client, billing, id):
    @papayya.llm(timeout=60, retries=0)
    async def short(text):
        return await ask_async(text, max_tokens=10_000, service_tier="default")

    gate = threading.Event()
    billing.brain = lambda turn: "Hello." if turn.prompt != "first" or gate.wait(60) else None

    async def job(text):
        if text == "first":
            return await short(text)
        await asyncio.to_thread(until, lambda: billing.received, "the first request")
        asyncio.get_running_loop().call_later(7, gate.set)
        return await papayya.llm("impatient", timeout=6, retries=0)(short.__wrapped__)(text)

    assert (
        papayya.map(job, ["first", "second"], agent=id, run_id=id, budget_usd=0.5, concurrency=2)
        == ["Hello."] * 2
    )


@pytest.mark.parametrize(
    ("client", "nested"), [("sqlite", False), ("postgres", False), ("sqlite", True)], indirect=["client"]
)
def test_an_items_budget_stops_a_step_between_its_requests(client, billing, id, nested):
    @papayya.step
    def converse(text):
        return [ask(f"{text}{n}", PROTOCOLS[n % 2]) for n in range(6)]

    job = papayya.agent(id, budget_usd=0.01)(lambda text: converse(text))

    def run():
        return papayya.map((lambda text: job(text)) if nested else job, ["a"], agent=id, run_id=id)

    with pytest.raises(papayya.WorkloadPaused, match="budget") as paused:
        run()
    item = client.items.get(paused.value.run_id)
    assert (len(billing.charges), item["cost_usd"], client.items.steps(item["id"])) == (
        4,
        pytest.approx(billing.bill),
        [],
    )

    client.items.resume(item["id"], budget_usd=1)
    assert run() == [["Hello."] * 6] and len(billing.charges) == 6
    [step], item = client.items.steps(item["id"]), client.items.get(item["id"])
    assert step["cost_usd"] == pytest.approx(billing.bill) == item["cost_usd"] and len(step["requests"]) == 6
    assert item["tokens"] == step["llm_total_tokens"]


@sqlite_client
def test_a_tier_without_a_price_pauses_and_is_priced_once_it_has_one(client, billing, id, monkeypatch):
    monkeypatch.setitem(PRICES, ("gpt-5.4-mini", id), (1, 2, 1))
    work = papayya.step("both")(
        lambda text: [ask(text), ask(text, model="gpt-5.4-mini", service_tier=id), ask("End")]
    )

    with pytest.raises(
        papayya.WorkloadPaused, match=f"no price is known for model 'gpt-5.4-mini on the {id} tier'"
    ):
        papayya.map(work, "ab", agent=id, run_id=id, budget_usd=1)
    run = client.runs.get(id)
    assert (run["cost_usd"], run["cost_priced"]) == (pytest.approx(billing.charges[0]), False)

    papayya.set_price("gpt-5.4-mini", input=1, output=2, tier=id)
    client.runs.resume(id)
    papayya.map(work, "ab", agent=id, run_id=id, budget_usd=1)
    run = client.runs.get(id)
    assert (run["cost_usd"], run["cost_priced"], len(billing.charges)) == (
        pytest.approx(billing.bill),
        True,
        6,
    )


@sqlite_client
@pytest.mark.parametrize("where", ["body", "llm step", "later step", "agent"])
def test_triage_groups_rows_under_the_reply_that_was_cut_off(client, billing, id, where):
    halves = {"a": '{"to', "b": '{"total": ', "c": '{"total": 1', "d": "{"}
    billing.brain = lambda turn: Say(halves[turn.prompt], stop="length")
    ways = {
        "body": lambda text: Total.model_validate_json(ask(text)),
        "llm step": papayya.llm("ask")(
            lambda text: Total.model_validate_json(ask(text)) if text < "c" else parse(text)
        ),
        "later step": lambda text: papayya.step("read")(Total.model_validate_json)(papayya.llm(ask)(text)),
    }
    if where == "agent":
        papayya.map(
            type("Cut", (Agent,), {"name": id, "output_type": Total}), halves, run_id=id, on_error="continue"
        )
    else:
        papayya.map(ways[where], halves, agent=id, run_id=id, on_error="continue")

    [cluster] = client.triage.clusters(run_id=id)
    assert (cluster["count"], cluster["cause"]) == (4, "llm_stop_reason:length")
    assert cluster["step"] == {"body": "llm", "agent": "model"}.get(where, "ask")


@sqlite_client
def test_a_hand_written_fallback_does_not_trip_the_rate_fence(client, billing, id):
    billing.brain = lambda turn: Refuse(404) if turn.protocol == "chat" else "Hello."

    def job(text):
        with contextlib.suppress(openai.APIError):
            return papayya.llm(ask)(text)
        return papayya.llm("backup")(ask)(text, "messages")

    assert papayya.map(job, "abcdefg", agent=id, run_id=id) == ["Hello."] * 7
    assert client.runs.get(id)["degraded_count"] == 0


@sqlite_client
@pytest.mark.parametrize("limit", ["budget", "cap", "none", "seen"])
def test_an_item_under_a_budget_that_shows_no_model_call_is_warned_about_once(
    client, billing, id, caplog, limit
):
    job = papayya.agent(id, budget_usd=1 if limit in ("budget", "seen") else None)(
        ask if limit == "seen" else str.upper
    )
    papayya.map(job, "ab", budget_usd=1 if limit == "cap" else None)
    assert caplog.text.count("saw no model call") == (limit in ("budget", "cap"))


@sqlite_client
def test_an_async_client_is_still_usable_in_the_next_map(client, billing, id):
    shared = openai.AsyncOpenAI()

    async def job(text):
        return (await shared.responses.create(model="gpt-5.5", input=text)).output_text

    assert [papayya.map(job, text, agent=id) for text in "ab"] == [["Hello."]] * 2
    assert len(billing.charges) == 2


@sqlite_client
def test_an_embedding_that_is_seen_does_not_let_an_unseen_call_past_the_cap(client, model, id):
    paid = []

    @papayya.llm
    def answer(text):
        openai.OpenAI().embeddings.create(model="text-embedding-3-small", input=[text])
        return paid.append(text) or chat(model="gpt-5.5")

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(answer, "abcdefghijkl", agent=id, run_id=id, budget_usd=0.03, concurrency=12)
    assert len(paid) == 3 and "cannot see" in notes_of(id)
