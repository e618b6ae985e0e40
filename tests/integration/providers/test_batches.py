"""Runs through providers' batch APIs, from a caller's process."""

import asyncio
import collections
import json
import time

import anthropic
import httpx2
import openai
import pytest
from billing_batches import Batch, Drop
from billing_provider import Refuse, Say
from databases import postgres_client, sqlite_client
from model_clients import WAYS, ask, ask_async, user
from provider import chat
from runs import record_of, replies, run_map, start_map, texts, until_reason
from servers import until

import papayya
from papayya import Agent, ModelSettings, tool
from papayya.activities._batches import batch_driver

BOTH = pytest.mark.parametrize("protocol", ["chat", "messages"])
ONE_IN_CI = pytest.mark.parametrize(
    "protocol", ["chat", pytest.param("messages", marks=pytest.mark.soak_only)]
)


def asking(protocol, **options):
    return lambda text: ask(text, protocol, **options)


def seen(billing):
    return collections.Counter(turn.prompt for turn in billing.received)


def assert_settled(billing, id):
    run = record_of(id)
    assert run["cost_usd"] == pytest.approx(billing.bill) and run["cost_priced"]
    assert (run["reserved_calls"], run["uncertain_calls"], billing.batches.leftovers) == (0, 0, [])


@postgres_client
def test_every_protocol_and_way_of_asking_gets_its_own_reply_at_half_the_price(client, billing, id):
    def embed(text):
        return (
            openai.OpenAI().embeddings.create(model="text-embedding-3-small", input=[text]).data[0].embedding
        )

    def row(way):
        return embed("four") if way == "embed" else ask(" ".join(way), *way)

    results = run_map(row, [*WAYS, "embed"], id, batch=True)

    assert results == [*replies(map(" ".join, WAYS)), [4, 1]]
    assert all(turn.in_batch for turn in billing.received) and set(seen(billing).values()) == {1}
    assert sorted(billing.batches.sizes) == [1, 4, 4, 4]
    assert_settled(billing, id)
    for item in client.items.list(run_id=id):
        [step] = client.items.steps(item["id"])
        assert item["outcome"] == "ok" and item["cost_usd"] == step["cost_usd"] > 0
        assert step["requests"][0]["reply"]


@tool
def look_up(name: str) -> str:
    """Find a fact."""
    calls.append(name)
    return name.upper()


calls = []


@sqlite_client
def test_an_agent_with_tools_and_a_step_with_several_calls_go_through_rounds(client, billing, id):
    class Finder(Agent):
        name, model, tools, timeout = id, "gpt-6-luna", [look_up], 30

    @papayya.step
    async def both(text):
        twins = await asyncio.wait_for(asyncio.gather(ask_async(text), ask_async(text)), 30)
        return await ask_async(" + ".join(twins), "messages")

    async def row(text):
        return await both(text) if text == "step" else (await Finder().run(text)).output

    def brain(turn):
        if turn.tools and not turn.results:
            return Say(calls=[("look_up", {"name": turn.prompt})])
        return turn.results[0] if turn.results else f"Re: {turn.prompt}"

    billing.brain = brain
    calls.clear()

    assert run_map(row, ["ann", "bob", "step"], id, batch=True) == ["ANN", "BOB", "Re: Re: step + Re: step"]

    assert sorted(calls) == ["ann", "bob"] and len(billing.received) == 7
    assert sorted(billing.batches.sizes) == [1, 2, 2, 2]
    assert_settled(billing, id)


@sqlite_client
@BOTH
def test_each_row_gets_its_own_outcome_and_passing_errors_go_out_again(client, billing, id, protocol):
    def brain(turn):
        if turn.prompt == "once" and seen(billing)["once"] == 1:
            return Refuse(500)
        return {"bad": Refuse(400, "No such option."), "cut": Say("Half a", stop="length")}.get(
            turn.prompt, "Fine."
        )

    def row(text):
        return ask(text, protocol, **({"extra_body": {"malformed": 1}} if text == "malformed" else {}))

    billing.brain, billing.batches.unready_files, billing.batches.late_results = brain, 1, 1

    good, once, bad, cut, malformed = run_map(
        row, ["good", "once", "bad", "cut", "malformed"], id, batch=True
    )

    assert (good, once, cut) == ("Fine.", "Fine.", "Half a")
    refusal = anthropic.BadRequestError if protocol == "messages" else openai.BadRequestError
    assert isinstance(bad, refusal) and "No such option." in str(bad) and isinstance(malformed, refusal)
    assert seen(billing) == {"good": 1, "once": 2, "bad": 1, "cut": 1}
    assert record_of(id)["counts"] == {"completed": 2, "degraded": 1, "failed": 2}
    assert_settled(billing, id)


@sqlite_client
def test_a_run_says_that_its_batch_is_at_the_provider_only_once_it_is(client, billing, id):
    reasons = {}
    billing.batches.on = lambda stage: reasons.setdefault(stage, record_of(id)["reason"])

    run_map(asking("chat"), texts(2), id, batch=True, concurrency=1)

    assert reasons["upload"] == reasons["before create"] == "sending a batch to the provider: 2 requests"
    assert reasons["poll"] == "waiting for a batch at the provider: 2 requests"


@sqlite_client
@ONE_IN_CI
def test_a_waiting_item_has_no_host_and_what_expires_goes_out_again(client, billing, id, protocol):
    batches, rows = billing.batches, texts(6)
    batches.is_held = True
    running = start_map(asking(protocol), rows, id, batch=True, concurrency=1)
    run = until_reason(id, "waiting for a batch at the provider: 6 requests")
    assert (run["status"], run["batch"]) == ("running", True)
    model = "gpt-5.5" if protocol == "chat" else "claude-haiku-4-5"
    reasons = {item["reason"] for item in client.items.list(run_id=id)}
    assert reasons == {f"waiting for a batch of {model} at {billing.url[7:]}"}

    [first] = until(lambda: batches.open)
    batches.work(first, 4)
    batches.finish(first, "expired")
    batches.is_held = False

    assert running.result() == replies(rows)
    assert batches.sizes == [6, 2] and set(seen(billing).values()) == {1}
    assert_settled(billing, id)


@sqlite_client
@ONE_IN_CI
def test_cancelling_cancels_the_batch_and_keeps_what_was_finished(client, billing, id, protocol):
    effects, batches = [], billing.batches

    def row(text):
        reply = ask(text, protocol)
        return papayya.step(effects.append)(reply) if text == "row 0" else reply

    batches.is_held = True
    running = start_map(row, texts(5), id, batch=True, concurrency=1)
    [batch] = until(lambda: batches.open)
    until_reason(id, "waiting for a batch")
    batches.work(batch, 3)
    client.runs.cancel(id)

    assert "was cancelled" in str(running.exception())
    results = list(client.runs.results(id))
    assert [each["status"] for each in results] == [
        "cancelled",
        "completed",
        "completed",
        "cancelled",
        "cancelled",
    ]
    assert [each["output"] for each in results[1:3]] == ["Re: row 1", "Re: row 2"]
    assert (batch.state, len(billing.received), effects) == ("cancelled", 3, [])
    assert_settled(billing, id)


@sqlite_client
@ONE_IN_CI
def test_at_the_deadline_what_is_left_goes_live(client, billing, id, protocol):
    batches, rows = billing.batches, texts(4)
    batches.is_held = True
    batches.on = lambda stage: stage == "create" and batches.work(batches.all[0], 1)

    assert run_map(asking(protocol), rows, id, batch=True, batch_deadline=8) == replies(rows)

    assert set(seen(billing).values()) == {1}
    assert sum(turn.in_batch for turn in billing.received) == len(batches.all) <= 1
    assert not batches.open
    assert_settled(billing, id)


@pytest.mark.parametrize(
    "limit", [{"max_completion_tokens": 100}, pytest.param({}, marks=pytest.mark.soak_only)]
)
@postgres_client
def test_the_cap_holds_and_can_be_raised(client, billing, id, limit):
    rows, cap = texts(12), 0.011  # A row costs about $0.0016, and may cost $0.0043.

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        run_map(asking("chat", **limit), rows, id, batch=True, budget_usd=cap)
    assert 0 < billing.bill <= cap and record_of(id)["status"] == "budget_exceeded"
    assert_settled(billing, id)

    assert run_map(asking("chat", **limit), rows, id, batch=True, budget_usd=100) == replies(rows)
    assert set(seen(billing).values()) == {1}
    assert_settled(billing, id)


@pytest.mark.soak_only
@sqlite_client
@BOTH
def test_batches_are_split_to_fit_the_providers_queue(client, billing, id, protocol):
    rows = texts(7)
    billing.batches.queue_limit = 4
    if protocol == "messages":
        billing.batches.max_requests = 6

    assert run_map(asking(protocol), rows, id, batch=True) == replies(rows)

    assert set(seen(billing).values()) == {1}
    assert_settled(billing, id)


@sqlite_client
@BOTH
@pytest.mark.parametrize("stage", ["create", pytest.param("before create", marks=pytest.mark.soak_only)])
def test_a_creation_whose_answer_is_lost_sends_no_row_twice(
    client, billing, id, protocol, stage, set_timings
):
    batches, rows, drops = billing.batches, texts(3), [stage]
    set_timings(batch_poll=2)

    def on(now):
        if now in drops:
            drops.clear()
            # Another program's batch, of the same size, under the same key.
            key = batches.all[0].key if batches.all else ""
            body = {"model": "claude-haiku-4-5", "max_tokens": 5, "messages": user("other")}
            batches.all.append(
                Batch("msgbatch_other", key, "/v1/messages", dict.fromkeys("abc", body), state="expired")
            )
            raise Drop

    batches.on = on

    assert run_map(asking(protocol), rows, id, batch=True) == replies(rows)

    assert set(seen(billing).values()) == {1} and batches.sizes == [3, 3]
    assert batches.leftovers == ["msgbatch_other"]


@sqlite_client
@ONE_IN_CI
def test_a_result_that_cannot_be_read_is_uncertain_and_spoils_no_other(client, billing, id, protocol):
    def spoil(lines):
        billing.batches.spoil = lambda lines: lines
        return ["", lines[0][:40], *lines[1:], lines[1]]

    billing.batches.spoil, rows = spoil, texts(3)

    assert run_map(asking(protocol, max_tokens=100), rows, id, batch=True, budget_usd=1) == replies(rows)

    run = record_of(id)
    assert sorted(seen(billing).values()) == [1, 1, 2] and not run["cost_priced"]
    assert (
        run["uncertain_calls"] == 1
        and run["cost_usd"] < billing.bill <= run["cost_usd"] + run["uncertain_usd"]
    )


@sqlite_client
def test_rows_that_met_an_empty_account_wait_for_a_top_up(client, billing, id):
    rows, empty = texts(3), Refuse(400, "Your credit balance is too low to access the Anthropic API.")
    billing.brain = lambda turn: empty if billing.answered else f"Re: {turn.prompt}"
    with pytest.raises(papayya.WorkloadPaused, match="credit"):
        run_map(asking("messages"), rows, id, batch=True)

    billing.brain = lambda turn: f"Re: {turn.prompt}"
    client.runs.resume(id)

    assert run_map(asking("messages"), rows, id, batch=True) == replies(rows)
    assert len(billing.answered) == 3
    assert_settled(billing, id)


@sqlite_client
def test_batches_that_have_only_errors_pause_the_run(client, billing, id, monkeypatch):
    monkeypatch.setattr(batch_driver, "_MAX_REFUSALS", 2)
    rows, billing.brain = texts(2), lambda turn: Refuse(500)
    with pytest.raises(papayya.WorkloadPaused, match="2 batches in a row had only errors"):
        run_map(ask, rows, id, batch=True)

    billing.brain = lambda turn: f"Re: {turn.prompt}"
    client.runs.resume(id)

    assert run_map(ask, rows, id, batch=True) == replies(rows)


@sqlite_client
def test_a_price_that_is_set_under_the_name_in_the_reply_applies(client, billing, id):
    def answer_under_another_name(*arguments, answer=billing.answer, **options):
        say, response = answer(*arguments, **options)
        return say, response | {"model": "served-for-free"}

    billing.answer = answer_under_another_name
    papayya.set_price("served-for-free", input=0, output=0)

    run_map(ask, texts(1), id, batch=True)

    assert (record_of(id)["cost_usd"], record_of(id)["cost_priced"]) == (0, True)


@sqlite_client
def test_an_endpoint_with_no_batch_api_is_refused_before_anything_is_paid(client, billing, id):
    rows, billing.batches.exists = texts(3), False

    with pytest.raises(papayya.WorkloadPaused, match=f"{billing.url}/v1 has no batch API"):
        run_map(ask, rows, id, batch=True)

    assert billing.received == []
    assert run_map(ask, rows, id) == replies(rows)
    assert_settled(billing, id)


@sqlite_client
def test_a_protocol_with_no_batch_api_is_refused_too(client, provider, id):
    def row(text):
        body = {"contents": [{"role": "user", "parts": [{"text": text}]}]}
        return httpx2.post(
            f"{provider.url}/v1beta/models/gemini-2.5-flash:generateContent", json=body
        ).status_code

    with pytest.raises(papayya.WorkloadPaused, match="no batch API for requests such as those to gemini"):
        run_map(row, texts(2), id, batch=True)

    assert provider.requests == []
    assert run_map(row, texts(2), id) == [200, 200]


@sqlite_client
@pytest.mark.parametrize("checks", [[], [lambda reply: None]])
def test_a_call_that_papayya_cannot_see_pauses_the_run(client, id, checks):
    hidden = papayya.llm("hidden")(lambda text: chat(text))
    row = papayya.agent(id, checks=checks)(lambda text: hidden(text))

    with pytest.raises(papayya.WorkloadPaused, match="step 'hidden' calls its model through a library"):
        papayya.map(row, texts(5), run_id=id, batch=True, concurrency=1)

    assert record_of(id)["counts"] == {"completed": 1}


@sqlite_client
def test_a_prompt_that_differs_in_each_attempt_is_not_paid_for_again_and_again(client, billing, id):
    with pytest.raises(papayya.WorkloadPaused, match="a paid reply went unused"):
        run_map(lambda text: ask(f"{text} at {time.time()}"), texts(2), id, batch=True)

    assert len(billing.received) == 2
    assert_settled(billing, id)


@sqlite_client
def test_the_children_of_all_rows_share_one_batch(client, billing, id):
    def parent(text):
        return papayya.map(ask, [f"{text}a", f"{text}b"], agent=f"child of {id}")

    assert run_map(parent, ["1", "2"], id, batch=True, concurrency=1) == [
        ["Re: 1a", "Re: 1b"],
        ["Re: 2a", "Re: 2b"],
    ]

    assert billing.batches.sizes == [4]
    assert_settled(billing, id)


@pytest.mark.soak_only
@sqlite_client
def test_an_evaluation_sends_its_agent_and_its_judge_through_batches(client, billing, id):
    class Greeter(Agent):
        name, model, model_settings = id, "gpt-5.5", ModelSettings(max_tokens=500)

    verdict = json.dumps(
        {"score": 1, "reason": "It does.", "statements": [{"statement": "Hello.", "verdict": "relevant"}]}
    )
    billing.brain = lambda turn: verdict if turn.model == "gpt-5.4-mini" else "Hello."
    cases = [papayya.Case(text, expected="Hello.") for text in texts(2)]

    report = asyncio.run(Greeter().evaluate(cases, judge="gpt-5.4-mini", batch=True))

    assert report.pass_rate == 1 and report.cost_usd == pytest.approx(billing.bill)
    assert {(turn.model, turn.in_batch) for turn in billing.received} == {
        ("gpt-5.5", True),
        ("gpt-5.4-mini", True),
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch": "yes"}, "batch must be True or False"),
        ({"batch_deadline": 60}, "needs batch=True"),
        ({"batch": True, "batch_deadline": -1}, "from 0 to a year"),
        ({"batch": True, "batch_deadline": "6h"}, "a timedelta or seconds"),
        ({"batch": True, "store": papayya.durable.MemoryStore()}, "cannot be used with store="),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        papayya.map(str, [1], **options)
