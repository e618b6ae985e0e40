"""Custom checks and `llm_judge`."""

import asyncio
import threading

import pytest
from provider import chat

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


def test_a_judge_sees_the_whole_of_a_dict_that_only_looks_like_a_reply():
    prompts = []
    judge = llm_judge(
        name="fair",
        model=lambda prompt: prompts.append(prompt) or "PASS",
        rubric="Is it fair?",
        sample_rate=1,
    )
    checked({"question": "Which?", "choices": [{"text": "This"}, {"text": "That"}]}, judge)
    assert "Which?" in prompts[0] and "That" in prompts[0]
