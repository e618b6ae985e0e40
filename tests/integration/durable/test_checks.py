"""Custom checks and `llm_judge`."""

import asyncio
import threading
import uuid

import pytest
from batch_app import CALL_USD
from provider import chat, message

import papayya
from papayya import CheckVerdict, Item, llm_judge
from papayya.durable import DurableRunConfig


def checked(result, *checks, **config):
    item = Item(DurableRunConfig("job", checks=checks, **config))
    assert item.step("work", lambda: result)() is result
    [entry] = item.complete().tasks
    return entry.outcome_status, entry.outcome_reason, entry.check_errors


def says(status, reason):
    return lambda result: CheckVerdict(status, reason)


def test_only_a_strictly_worse_verdict_replaces_the_current_one():
    assert checked("text", lambda result: None, says("ok", "fine")) == ("ok", None, 0)
    assert checked("text", says("degraded", "first"), says("degraded", "second")) == (
        "degraded",
        "user:first",
        0,
    )
    assert checked("", says("degraded", "mine")) == ("degraded", "empty_string", 0)
    assert checked("", says("failed", "user:mine"), says("ok", "no")) == ("failed", "user:mine", 0)


def test_a_raising_check_is_logged_and_counted_and_changes_nothing(caplog):
    assert checked("text", lambda result: 1 / 0, lambda result: True, says("degraded", "x")) == (
        "degraded",
        "user:x",
        2,
    )
    assert "ZeroDivisionError" in caplog.text and "None or a CheckVerdict" in caplog.text


def test_mistakes_are_refused_at_definition():
    for make, said in (
        (lambda: CheckVerdict("bad", "why"), "A verdict is"),
        (lambda: papayya.agent(checks=len), "list of functions"),
        (lambda: papayya.agent(checks=[asyncio.sleep]), "plain function"),
        (lambda: llm_judge(name="a", model="mystery", rubric="b"), "provider:model"),
        (lambda: llm_judge(name="a", model=str, rubric="b", sample_rate=20), "from 0 to 1"),
    ):
        with pytest.raises((TypeError, ValueError), match=said):
            make()


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("PASS", ("ok", None, 0)),
        ("**Fail**: it would pass but for the tone", ("degraded", "user:judge:tone", 0)),
        ('{"verdict": "fail"}', ("degraded", "user:judge:tone", 0)),
        ("It does not pass.", ("ok", None, 1)),
        ("PASS or FAIL?", ("ok", None, 1)),
    ],
)
def test_a_judges_reply(reply, expected):
    prompts = []
    judge = llm_judge(
        name="tone", model=lambda p: prompts.append(p) or reply, rubric="Is polite", sample_rate=1
    )
    assert checked(chat("Go away."), judge) == expected
    assert "Is polite" in prompts[0] and '\n"Go away."\n' in prompts[0]


def test_a_judge_that_hangs_or_breaks_gives_no_verdict():
    never = threading.Event()
    for model in (lambda prompt: never.wait(), lambda prompt: 1 / 0):
        judge = llm_judge(name="tone", model=model, rubric="Is polite", sample_rate=1, timeout=0.05)
        assert checked("text", judge) == ("ok", None, 1)
    never.set()


def test_sampling_goes_by_the_items_id():
    judge = llm_judge(name="tone", model=lambda prompt: "FAIL", rubric="Is polite")
    first, again = ([checked("text", judge, run_id=f"item-{n}")[0] for n in range(200)] for _ in range(2))
    assert first == again and 20 <= first.count("degraded") <= 60


@pytest.mark.parametrize("model", ["gpt-4o-mini", "claude-haiku-4-5"])
def test_a_named_judge_is_priced_and_counts_toward_budgets(here, provider, monkeypatch, model):
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_BASE_URL", provider.url)
        monkeypatch.setenv(f"{maker}_API_KEY", "a-key-for-the-tests")
    provider.script, cost = ([chat("FAIL")], CALL_USD) if "gpt" in model else ([message("FAIL")], 0.0015)
    judge, id = llm_judge(name="tone", model=model, rubric="Is polite", sample_rate=1), str(uuid.uuid4())

    @papayya.agent(id, checks=[judge])
    async def job(text):
        return await papayya.step(asyncio.sleep, label="echo")(0, text)

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(job, "abcdefgh", run_id=id, budget_usd=2 * cost, concurrency=4)

    run = papayya.Papayya().runs.get(id)
    assert (len(provider.requests), run["degraded_count"], run["cost_usd"]) == (2, 2, pytest.approx(2 * cost))
    assert provider.requests[0]["model"] == model


def test_a_judge_neither_lets_inner_calls_past_a_cap_nor_is_free_when_it_times_out(here):
    id, asked, never = str(uuid.uuid4()), [], threading.Event()
    judge = llm_judge(
        name="slow", model=lambda prompt: never.wait(), rubric="Is fine", sample_rate=1, timeout=0.01
    )

    @papayya.llm
    async def ask(n):
        return chat(asked.append(n) or "Hello.")

    @papayya.step
    async def fan():
        await ask(-1)  # Its judge is asked before the others can take all the money.
        return await asyncio.gather(*map(ask, range(12)))

    @papayya.agent(id, checks=[judge])
    async def job(text):
        return await fan()

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(job, "a", run_id=id, budget_usd=6 * CALL_USD)
    never.set()

    run = papayya.Papayya().runs.get(id)
    assert run["uncertain_calls"] >= 1 and len(asked) + run["uncertain_calls"] == 6
