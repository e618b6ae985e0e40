"""What a run, and a direct call, do while a provider is down."""

import collections
import threading

import httpx2
import openai
import pytest
from billing_batches import Drop
from billing_provider import Refuse, Say
from databases import sqlite_client
from model_clients import ask, user
from provider import HANG, Events, chat
from runs import record_of, replies, run_map, start_map, texts, until_reason
from servers import until

import papayya
from papayya import Agent, ModelSettings


class Outage:
    """Every request from the `after`th on fails, until `end`. The row `bad` always gets a 500."""

    def __init__(self, billing, error, after=0):
        self.is_over, self.failed = False, 0

        def brain(turn):
            if not self.is_over and len(billing.received) > after:
                self.failed += 1
                return error
            return Refuse(500) if turn.prompt == "bad" else f"Re: {turn.prompt}"

        billing.brain = brain

    def end_after_a_probe(self, id):
        until_reason(id, "which has been down since")
        seen = self.failed
        until(lambda: self.failed > seen, "a probe")
        self.is_over = True


def through_agent(name, **settings):
    class Asker(Agent):
        model, model_settings = "gpt-5.5", ModelSettings(**settings)

    Asker.name = name
    return Asker


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.soak_only)


@pytest.mark.parametrize(
    ("client", "way", "status", "concurrency"),
    [
        ("postgres", "between steps", 500, 5),
        slow("sqlite", "in a step", 503, 5),
        slow("sqlite", "agent", 500, 1),
        slow("sqlite", "between steps", 529, 1),
        slow("sqlite", "between steps", 500, 1),
        slow("sqlite", "in a step", 500, 1),
        slow("postgres", "in a step", 500, 5),
        slow("postgres", "agent", 503, 5),
    ],
    indirect=["client"],
)
def test_a_run_waits_out_an_outage_and_only_its_bad_row_fails(client, billing, id, way, status, concurrency):
    rows, outage = texts(24), Outage(billing, Refuse(status), after=3)
    row = {"between steps": ask, "in a step": papayya.llm("ask")(ask), "agent": through_agent(id)}[way]
    running = start_map(row, [*rows[:15], "bad", *rows[15:]], id, concurrency=concurrency)

    outage.end_after_a_probe(id)
    results = running.result()

    assert "500" in str(results.pop(15)) and results == replies(rows)
    assert record_of(id)["counts"] == {"completed": 24, "failed": 1}
    assert outage.failed < 20 + 10 * concurrency


@pytest.mark.soak_only
@sqlite_client
def test_bad_rows_side_by_side_are_not_taken_for_an_outage_for_good(client, billing, id, monkeypatch):
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_WINDOW", "0")
    billing.brain = lambda turn: Refuse(500) if turn.prompt.startswith("bad") else f"Re: {turn.prompt}"
    rows = ["bad 1", "bad 2", "bad 3", *texts(12)]

    for _ in range(2):  # The second time, the bad rows have no neighbours.
        results = run_map(ask, rows, id, concurrency=2)
        assert [type(each) for each in results[:3]] == [openai.InternalServerError] * 3
        assert results[3:] == replies(texts(12))


@sqlite_client
def test_retries_that_are_set_keep_their_meaning_and_a_direct_call_gives_up(client, billing, id):
    Outage(billing, Refuse(503))
    once = openai.OpenAI(max_retries=0)
    row = papayya.llm("ask", retries=1)(
        lambda text: once.chat.completions.create(model="gpt-5.5", messages=user(text))
    )

    assert {each.status_code for each in run_map(row, ["a", "b"], id)} == {503}
    assert {
        each.status_code
        for each in run_map(through_agent(f"{id} agent", max_retries=0), ["c"], f"{id} agent")
    } == {503}
    with pytest.raises(openai.InternalServerError):
        papayya.agent(f"{id} direct")(ask)("d")

    assert collections.Counter(turn.prompt for turn in billing.received) == {"a": 2, "b": 2, "c": 1, "d": 5}


@sqlite_client
def test_after_a_long_outage_the_run_pauses_and_another_pass_goes_on(client, billing, id, set_timings):
    set_timings(outage=2)
    rows, outage = texts(6), Outage(billing, Refuse(503))

    with pytest.raises(
        papayya.WorkloadPaused, match=r"outage: gpt-5.5 at .* has failed for 2 s \(status 503\)"
    ):
        run_map(ask, rows, id, concurrency=3)
    run = record_of(id)
    assert (run["status"], run["counts"], run["not_started_count"]) == ("paused", {"paused": 3}, 3)

    outage.is_over = True
    assert run_map(ask, rows, id, concurrency=3) == replies(rows)


@sqlite_client
def test_connections_that_keep_dropping_do_not_eat_the_cap(client, billing, id):
    rows, outage = texts(16), Outage(billing, Drop(), after=2)
    running = start_map(lambda text: ask(text, max_completion_tokens=100), rows, id, budget_usd=0.2)

    outage.end_after_a_probe(id)

    assert running.result() == replies(rows)
    assert outage.failed > 8 and record_of(id)["uncertain_calls"] <= 3


@sqlite_client
def test_a_fallback_that_the_step_has_of_its_own_is_not_kept_waiting(client, billing, id):
    billing.brain = lambda turn: Refuse(503) if turn.model == "gpt-5.5" else Say("Backup.")

    @papayya.step
    def either(text):
        try:
            return ask(text)
        except openai.APIError:
            return ask(text, "messages")

    assert run_map(either, texts(6), id) == ["Backup."] * 6


@pytest.mark.soak_only
@sqlite_client
def test_an_outage_of_a_library_that_papayya_cannot_see_is_waited_out_too(client, id):
    is_over = threading.Event()

    class Overloaded(Exception):
        status_code, headers = 529, {"retry-after": "0"}

    @papayya.llm
    def hidden(text):
        if not is_over.is_set():
            raise Overloaded
        return chat(text)

    running = start_map(hidden, texts(3), id)
    until_reason(id, "waiting for the provider of step 'hidden', which has been down")
    is_over.set()

    assert running.result() == list(map(chat, texts(3)))


@sqlite_client
def test_a_stream_that_breaks_between_steps_fails_no_row(client, billing, id):
    billing.brain = lambda turn: Say(f"Re: {turn.prompt}", breaks=len(billing.received) == 1)

    assert run_map(lambda text: ask(text, way="stream"), ["a", "b"], id, concurrency=1) == ["Re: a", "Re: b"]


@sqlite_client
@pytest.mark.parametrize("how", ["in silence", "with keep-alives"])
def test_a_request_that_hangs_is_timed_out_even_if_its_client_never_would(
    client, provider, billing, id, how, set_timings
):
    set_timings(request=2)
    provider.script = [Events([HANG]), chat("Done.")]
    billing.brain = lambda turn: Say("Done.", gate=threading.Event() if len(billing.received) == 1 else None)

    @papayya.step
    def row(text):
        if how == "with keep-alives":
            return ask(text, way="stream")
        reply = httpx2.post(
            f"{provider.url}/chat/completions",
            json={"model": "gpt-4o-mini", "messages": user(text)},
            timeout=None,
        )
        return reply.json()["choices"][0]["message"]["content"]

    assert run_map(row, ["Hi"], id) == ["Done."]
    [step] = client.items.steps(client.items.list(run_id=id)[0]["id"])
    assert "Time" in step["retry_reason"] and not step["cost_priced"]
