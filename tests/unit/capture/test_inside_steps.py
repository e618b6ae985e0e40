"""A model request that is made inside a step is part of that step."""

import asyncio
import contextlib
import functools

import openai
import pydantic
import pytest
from billing_provider import Refuse, Say
from model_clients import WAYS, ask, ask_async, user
from provider import chat

import papayya
from papayya.durable import DurableRunConfig, Item


class Crash(BaseException):
    """Leaves an item as a killed process would: neither completed nor failed."""


class Total(pydantic.BaseModel):
    total: int


def entry_for(fn, *, kind="llm", checks=None, **options):
    """The one entry that a step leaves, whether or not it raises."""
    item = Item(DurableRunConfig("tester", checks=checks))
    with contextlib.suppress(Exception):
        item.step("step", fn, kind=kind, **options)()
    [entry] = item.complete().tasks
    return entry


def create(**options):
    return openai.OpenAI().chat.completions.create(**{"model": "gpt-5.5", "messages": user("Hi"), **options})


def parse():
    return openai.OpenAI().chat.completions.parse(
        model="gpt-5.5", messages=user("Sum"), response_format=Total
    )


@pytest.mark.parametrize(("protocol", "way"), WAYS)
def test_a_step_that_starts_again_pays_for_nothing_twice(billing, store, protocol, way):
    def work(crash):
        answers = [ask(prompt, protocol, way) for prompt in "aab"]
        if crash:
            raise Crash
        return [*answers, ask("c", protocol, way)]

    billing.brain = lambda turn: f"{turn.prompt}{len(billing.answered)}"
    for crash in (True, True, False):
        with contextlib.suppress(Crash), Item(DurableRunConfig("job", "id", store=store)) as item:
            answers = item.step(work, key="same")(crash)

    loaded = store.load("id")
    assert answers == ["a0", "a1", "b2", "c3"] and loaded.started == []
    assert [(s.cost_usd, s.llm_completion_tokens) for s in loaded.tasks] == [
        (pytest.approx(billing.bill), 400)
    ]


@pytest.mark.parametrize("kind", ["llm", None])
@pytest.mark.parametrize("returns", [create, lambda: create().model_dump(), ask, lambda: [ask(), ask()]])
def test_a_request_is_counted_once_whatever_the_step_returns(billing, kind, returns):
    entry = entry_for(returns, kind=kind)
    assert (entry.cost_usd, entry.cost_priced, entry.llm_model) == (
        pytest.approx(billing.bill),
        True,
        "gpt-5.5",
    )


def test_an_unseen_response_is_priced_beside_a_request_that_was_seen(billing):
    unseen = {**chat(), "usage": {"prompt_tokens": 1000, "completion_tokens": 200}}
    assert entry_for(lambda: ask() and unseen).cost_usd == pytest.approx(billing.bill + 0.00027)


def test_a_step_may_name_the_price_of_a_server_that_does_not(model):
    model.script = [chat(model="/models/local.gguf")]
    entry = entry_for(lambda: {**create(model="local").model_dump(), "model": "gpt-4o-mini"})
    assert (entry.cost_usd, entry.cost_priced) == (pytest.approx(0.00021), True)


@pytest.mark.parametrize("kind", ["llm", None])
def test_a_reply_that_became_an_exception_is_paid_for_once(billing, kind):
    billing.brain = lambda turn: Say('{"to', stop="length")
    entry = entry_for(parse, kind=kind)

    assert entry.outcome_reason.startswith("LengthFinishReasonError") and len(billing.received) == 1
    assert (entry.outcome_status, entry.cost_usd) == ("failed", pytest.approx(billing.bill))


def test_with_explicit_retries_it_is_asked_anew_and_every_try_is_paid_for(billing, monkeypatch):
    monkeypatch.setattr("papayya.durable._steps.retry_policy.random.uniform", lambda *_: 0)
    billing.brain = lambda turn: '{"total": 3}' if billing.answered else Say('{"to', stop="length")
    entry = entry_for(lambda: parse().choices[0].message.parsed, retries=1)

    assert (entry.result, entry.outcome_status, len(billing.charges)) == (Total(total=3), "ok", 2)
    assert entry.cost_usd == pytest.approx(billing.bill)


def test_another_fault_after_a_good_reply_is_still_retried(billing, monkeypatch):
    monkeypatch.setattr("papayya.durable._steps.retry_policy.random.uniform", lambda *_: 0)

    def work():
        ask()
        if len(billing.answered) == 1:
            raise RuntimeError("The database is locked.")
        return "saved"

    assert entry_for(work, kind=None).result == "saved"


@pytest.mark.parametrize(("retries", "requests"), [(None, 6), (2, 3), (0, 3)])
def test_the_sdks_retries_count_towards_the_steps(billing, retries, requests):
    billing.brain = lambda turn: Refuse(503)
    entry = entry_for(create, retries=retries)
    assert (entry.outcome_status, entry.cost_priced, len(billing.received)) == ("failed", True, requests)


def wrapping():
    try:
        return ask()
    except openai.APIError:
        raise RuntimeError("The library gave up.") from None


def test_an_error_that_a_library_wrapped_is_still_understood(billing):
    billing.brain = lambda turn: Refuse(400)
    assert entry_for(wrapping, kind=None).retry_count == 0
    billing.brain = lambda turn: Refuse(402)
    with pytest.raises(papayya.CreditExhausted):
        Item(DurableRunConfig("job")).step(wrapping)()


def test_a_bad_reply_degrades_the_step_unless_its_question_was_asked_better(billing):
    billing.brain = lambda turn: Say("Text", tokens=100)

    assert entry_for(lambda: ask(max_tokens=5)).outcome_reason == "llm_stop_reason:length"
    assert entry_for(lambda: [ask("One", max_tokens=5), ask("Two")]).outcome_status == "degraded"
    assert entry_for(lambda: [ask("One", max_tokens=5), ask("One", max_tokens=500)]).outcome_status == "ok"


def test_concurrent_requests_of_one_step_are_all_counted(billing):
    async def work():
        return await asyncio.gather(*(ask_async(str(n), stream=n % 2 == 0) for n in range(10)))

    item = Item(DurableRunConfig("job"))
    asyncio.run(item.step(work)())
    assert item.complete().tasks[0].cost_usd == pytest.approx(billing.bill) and len(billing.charges) == 10


def test_the_requests_of_checks_and_judges_add_to_the_cost(billing):
    def is_fine(result):
        ask("Is it fine?")

    billing.brain = lambda turn: "PASS"
    judges = [
        papayya.llm_judge(name="j", model=m, rubric="Fine.", sample_rate=1) for m in (ask, "gpt-6-luna")
    ]
    entry = entry_for(create, checks=[is_fine, *judges])

    assert (len(billing.charges), entry.check_errors, entry.llm_completion_tokens) == (4, 0, 100)
    assert entry.cost_usd == pytest.approx(billing.bill)


ask_claude = functools.partial(ask, protocol="messages")


@pytest.mark.parametrize("first", [Refuse(503), Refuse(404), Refuse(402), Say("No.", stop="refusal")])
@pytest.mark.parametrize("fallback", [ask_claude, [ask, papayya.llm("claude")(ask_claude)]])
def test_a_fallback_that_answers_makes_the_step_ok(billing, first, fallback):
    billing.brain = lambda turn: first if turn.protocol == "chat" else "From Claude."
    entry = entry_for(ask, fallback=fallback)

    assert (entry.result, entry.outcome_status, entry.llm_model) == ("From Claude.", "ok", "claude-haiku-4-5")
    assert entry.cost_usd == pytest.approx(billing.bill)


def test_when_every_model_fails_the_step_is_retried_if_one_may_come_back(billing):
    down = lambda: len(billing.received) < 4  # noqa: E731
    billing.brain = lambda turn: (
        Refuse(400) if turn.protocol == "messages" else Refuse(503) if down() else "Up."
    )
    entry = entry_for(ask, fallback=ask_claude)
    assert (entry.result, entry.retry_count) == ("Up.", 1)


def test_a_bug_or_a_cut_off_reply_does_not_go_to_the_fallback(billing):
    assert entry_for(lambda: {}["key"], fallback=ask_claude).outcome_status == "failed"
    assert entry_for(lambda: ask(max_tokens=5), fallback=ask_claude).outcome_status == "degraded"
    assert [turn.protocol for turn in billing.received] == ["chat"]


def test_a_fallback_for_a_library_that_is_not_seen():
    class Overloaded(Exception):
        status_code = 529

    def down():
        raise Overloaded

    entry = entry_for(down, fallback=[lambda: chat(None, refusal="No."), chat])
    assert (entry.outcome_status, entry.cost_usd) == ("ok", pytest.approx(2 * 0.00021))


@pytest.mark.parametrize(
    ("decorate", "message"),
    [
        (papayya.llm(fallback="claude-haiku-5-5"), "must be a function"),
        (papayya.llm(fallback=ask_async), "both be async, or both be sync"),
        (papayya.step(fallback=ask), "only an LLM step"),
    ],
)
def test_a_fallback_that_cannot_work_is_refused(decorate, message):
    with pytest.raises(TypeError, match=message):
        decorate(ask)


@pytest.mark.parametrize("passes_on", [lambda reply: reply, lambda reply: reply.model_dump()])
def test_a_response_that_an_llm_step_only_passes_on_is_not_priced_again(billing, passes_on):
    with Item(DurableRunConfig("job")) as item:
        between = create()
        item.llm_step("record", lambda: passes_on(between))()
        item.llm_step("outer", lambda: passes_on(item.step("inner", create)()))()
        item.llm_step("text", lambda: item.step("inner", create)().choices[0].message.content)()
        entries = item.complete().tasks

    assert sum(entry.cost_usd or 0 for entry in entries) == pytest.approx(billing.bill)
    assert all(entry.cost_priced for entry in entries)
