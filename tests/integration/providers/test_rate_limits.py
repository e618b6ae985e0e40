"""What a run, and a direct call, do about a provider's rate limit."""

import itertools
import time

import openai
import pytest
from billing_provider import Say
from databases import postgres_client, sqlite_client
from limits import AnthropicLimits, OpenAILimits, SilentLimits, TooSoon, gemini_refusal
from model_clients import ask, user
from runs import record_of, replies, run_map, start_map, texts, until_reason
from servers import until

import papayya
from papayya import Agent
from papayya._ledger.rows import run_rows
from papayya.client.operator_client import OperatorClient
from papayya.worker.connections import Connections


def drained(limits):
    for bucket in limits.buckets.values():
        bucket.take(bucket.level)
    return limits


def refusing(billing, count, refusal):
    """Refuse the first requests. Returns the time of each request."""
    times = []

    def brain(turn):
        times.append(time.monotonic())
        return refusal if len(times) <= count else f"Re: {turn.prompt}"

    billing.brain = brain
    return times


@pytest.mark.parametrize(
    ("protocol", "kind", "limits"),
    [
        ("chat", OpenAILimits, {"requests": 10_000, "tokens": 60_000}),
        ("messages", AnthropicLimits, {"output": 60_000}),
    ],
)
@sqlite_client
def test_a_run_at_its_limit_fails_no_row_and_uses_no_retry(client, billing, id, protocol, kind, limits):
    billing.limits, rows = drained(kind(**limits)), texts(30)
    row = papayya.llm("ask", retries=0)(lambda text: ask(text, protocol, max_tokens=100))

    assert run_map(row, rows, id, concurrency=10, budget_usd=10) == replies(rows)

    run = record_of(id)
    assert run["cost_usd"] == pytest.approx(billing.bill) and run["uncertain_calls"] == 0
    assert len(billing.limits.refused) <= 15  # The first ten are sent before any limit is known.
    steps = [step for item in client.items.list(run_id=id) for step in client.items.steps(item["id"])]
    assert {(step["retry_count"], len(step["requests"])) for step in steps} == {(0, 1)}


@postgres_client
def test_a_limit_that_the_program_sets_is_kept_and_shown(client, billing, id):
    papayya.set_rate_limit("openai:gpt-5.5", requests_per_minute=120)
    billing.limits, rows = SilentLimits(requests=10**6), texts(12)
    running = start_map(ask, rows, id, concurrency=8)

    until_reason(
        id, f"held back by your rate limit of gpt-5.5 at {billing.url[7:]}, which is 120 requests a minute"
    )
    run = until(lambda: (run := record_of(id))["seconds_left"] and run)
    notes = OperatorClient().displays.facts(id).notes

    assert running.result() == replies(rows)
    assert billing.limits.accepted[-1] - billing.limits.accepted[0] >= 4
    assert run["items_per_minute"] > 0 and run["projected_cost_usd"] == pytest.approx(billing.bill, rel=0.01)
    assert not notes or "items/min" in notes[0]
    assert record_of(id)["seconds_left"] is None


@sqlite_client
def test_a_direct_call_does_not_queue_behind_a_run(client, billing, id):
    papayya.set_rate_limit("gpt-5.5", requests_per_minute=2)
    running = start_map(ask, texts(20), id, concurrency=10)
    until_reason(id, "held back by your rate limit")

    assert papayya.agent(f"direct {id}")(ask)("now") == "Re: now"

    assert [turn.prompt for turn in billing.received[1:]] == ["now"]
    waiting = client.items.list(run_id=id, status="running")[0]
    assert until(lambda: "held back by your rate limit" in client.items.get(waiting["id"])["reason"])
    client.runs.cancel(id)
    assert "cancelled" in str(running.exception())


@sqlite_client
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_wait_that_is_given_only_in_the_body_is_obeyed(client, billing, id, is_direct):
    times = refusing(billing, 1, TooSoon(gemini_refusal(4), {}))
    row = papayya.step("ask")(ask)  # The SDK would ask again within a second.

    assert (papayya.agent(id)(row)("Hi") if is_direct else run_map(row, ["Hi"], id)[0]) == "Re: Hi"

    assert len(times) == 2 and times[1] - times[0] >= 3.9


@sqlite_client
def test_waiting_for_a_limit_counts_towards_no_timeout(client, billing, id):
    class Quick(Agent):
        name, model, timeout = id, "gpt-5.5", 4

    Quick().run_sync("Warm up")
    refusing(billing, 2, TooSoon(gemini_refusal(5), {}))
    step = papayya.step("ask", timeout=4, retries=0)(lambda text: Quick().run(text))

    async def row(text):
        return (await (step(text) if text == "in a step" else Quick().run(text))).output

    assert run_map(row, ["alone", "in a step"], id) == ["Re: alone", "Re: in a step"]


@sqlite_client
def test_a_direct_call_gives_up_on_a_limit_and_a_fallback_is_not_kept_waiting(client, billing, id):
    billing.brain = lambda turn: (
        TooSoon({}, {"retry-after-ms": "1"}) if turn.model == "gpt-5.5" else Say("Backup.")
    )

    with pytest.raises(openai.RateLimitError):
        papayya.agent(id)(ask)("Hi")
    assert len(billing.received) == 5

    either = papayya.llm("either", fallback=lambda text: ask(text, "messages"))(ask)
    assert run_map(either, ["Hi"], f"{id} run") == ["Backup."]


@sqlite_client
@pytest.mark.parametrize("whose", ["openai", "anthropic", "own"])
def test_a_request_that_can_never_fit_fails_alone_and_says_why(client, billing, id, whose):
    billing.limits = {"openai": OpenAILimits(tokens=20_000), "anthropic": AnthropicLimits(input=20_000)}.get(
        whose
    )
    if whose == "own":
        papayya.set_rate_limit("gpt-5.5", tokens_per_minute=20_000)
    protocol = "messages" if whose == "anthropic" else "chat"
    row = papayya.step("ask")(lambda text: ask(text, protocol, max_tokens=100))

    first, large, last = run_map(row, ["a", "x" * 200_000, "b"], id, concurrency=1)

    assert (first, last) == ("Re: a", "Re: b") and large.status_code == 429
    assert "Request too large" in str(large) and "20000" in str(large).replace(",", "")
    assert len(billing.limits.refused) == 1 if billing.limits else len(billing.received) == 2


@sqlite_client
def test_a_limit_that_never_clears_pauses_the_run_in_the_end(client, billing, id, set_timings):
    set_timings(outage=1)
    times = refusing(billing, 10**6, TooSoon({}, {}))

    with pytest.raises(
        papayya.WorkloadPaused, match=r"outage: gpt-5.5 at .* has answered a request with 429 for 1 s"
    ):
        run_map(ask, texts(2), id)

    assert record_of(id)["counts"] == {"paused": 2}
    assert all(later - earlier < 30 for earlier, later in itertools.pairwise(times)) and len(times) <= 8


@pytest.mark.parametrize(
    "arguments", [{"requests_per_minute": 0}, {"tokens_per_minute": "many"}, {"model": ""}]
)
def test_a_bad_limit_is_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        papayya.set_rate_limit(**{"model": "gpt-5.5", **arguments})


def test_a_limit_holds_without_temporal(billing, id):
    papayya.set_rate_limit("gpt-5.5", requests_per_minute=300)
    billing.limits, client = SilentLimits(requests=10**6), openai.OpenAI()

    def row(text):
        return client.chat.completions.create(model="gpt-5.5", messages=user(text)).choices[0].message.content

    assert run_map(row, texts(8), id, store=papayya.durable.MemoryStore()) == replies(texts(8))
    assert billing.limits.accepted[-1] - billing.limits.accepted[0] >= 0.8


@sqlite_client
def test_a_request_that_learns_of_its_runs_cancellation_first_ends_its_item(client, billing, id):
    @papayya.step
    def twice(text):
        ask(text)
        # Cancelling a run marks the run, and only then each of its items.
        connections = Connections.current()
        connections.run(connections.workflows()).ledger.write(run_rows.update, id, cancelled=True).result()
        return ask(text)

    [error] = start_map(twice, ["a"], id).result(60)

    assert "cancelled" in str(error)
    assert len(billing.received) == 1 and record_of(id)["counts"] == {"cancelled": 1}
