"""Waits where nobody can answer them, their arguments, and what an item's stream makes of interruptions."""

import functools
import socket
from typing import Literal

import hypothesis
import pydantic
import pytest
from hypothesis import strategies

import papayya
from papayya.client._queries.typed_answers import data_from
from papayya.durable import DurableRunConfig, Item
from papayya.durable._waits.item_stream import ItemStream
from papayya.durable._waits.step_approvals import StepArguments
from papayya.durable.item import make_step
from papayya.testing import offline


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": " "}, ValueError, "name is text"),
        ({"name": "x" * 201}, ValueError, "1 to 200 characters"),
        ({"name": "go", "timeout": -1}, ValueError, "timeout takes"),
        ({"name": "go", "timeout": float("nan")}, ValueError, "timeout takes"),
        ({"name": "go", "timeout": "5"}, ValueError, "timeout takes"),
        ({"name": "go", "question": ""}, ValueError, "A question is text"),
        ({"name": "go", "type": socket.socket}, TypeError, "cannot be read as"),
        ({"name": "go"}, papayya.PapayyaError, "needs an item"),
    ],
)
def test_a_wait_that_cannot_work_says_why(arguments, error, message):
    with pytest.raises(error, match=message):
        papayya.wait_for(**arguments)


def test_nobody_can_answer_an_item_on_a_store():
    with pytest.raises(papayya.PapayyaError, match="Leave out store="), Item(DurableRunConfig("job")):
        papayya.wait_for("go")
    with pytest.raises(papayya.PapayyaError, match="Leave out store="), Item(DurableRunConfig("job")):
        papayya.step(pytest.fail, needs_approval=True)("it ran")


def test_offline_gives_the_scripted_events_in_order_and_then_times_out():
    with offline(events={"n": [1, 2]}), Item(DurableRunConfig("job")):
        assert [papayya.wait_for("n", type=float), papayya.wait_for("n")] == [1.0, 2]
        with pytest.raises(TimeoutError):
            papayya.wait_for("n", 3600)
        with pytest.raises(papayya.PapayyaError, match="No event 'n' is left"):
            papayya.wait_for("n")


def test_outside_an_item_a_step_that_needs_approval_does_not_run():
    @papayya.step(needs_approval=papayya.approval(lambda dollars: dollars > 10))
    def pay(account, dollars):
        return dollars

    assert pay("a", 5) == 5
    with pytest.raises(papayya.PapayyaError, match="needs approval, which only an item can ask for"):
        pay("a", 50)


async def is_large(dollars):
    return True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"needs_approval": "yes"}, "takes True, False"),
        ({"needs_approval": lambda cents: True}, "asks for 'cents'"),
        ({"needs_approval": is_large}, "is sync"),
        ({"approval_timeout": 5}, "with needs_approval"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_where_it_is_declared(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        papayya.step("pay", **options)(lambda dollars: dollars)


@pytest.mark.parametrize(
    ("kind", "text", "data"),
    [
        (None, "007", "007"),
        (str, "true", "true"),
        (bool, "No", False),
        (int, "7", 7),
        (int, "seven", "seven"),
        (Literal["yes", "later"], "yes", "yes"),
        (list[int], "[1]", [1]),
    ],
)
def test_a_typed_answer_is_text_unless_the_question_asks_for_another_type(kind, text, data):
    found = data_from(text, kind and pydantic.TypeAdapter(kind).json_schema())

    assert (found, type(found)) == (data, type(data))


WORDS = strategies.lists(strategies.sampled_from(["a", "b", "ab"]), max_size=4)


@hypothesis.given(strategies.lists(strategies.tuples(WORDS, strategies.integers(0, 6)), max_size=4), WORDS)
def test_a_stream_ends_with_the_recorded_text_whatever_earlier_attempts_left(attempts, final):
    stored = []
    for words, kept in attempts:
        written = []
        stream = ItemStream(stored, written.append, is_live=True)
        stream.set_text("m", "")
        for word in words:
            stream.add_text("m", word)
        stream.add_once("tool_call", "c")
        stored += written[:kept]
    stream = ItemStream(stored, stored.append, is_live=True)
    stream.set_text("m", "".join(final))
    stream.add_once("tool_call", "c")

    text = ""
    for event in stored:
        if event["type"] == "reset":
            assert event["text"] == text
        text = {"token": text + event.get("text", ""), "reset": ""}.get(event["type"], text)
    assert text == "".join(final) and [each["type"] for each in stored].count("tool_call") == 1


def test_a_fallback_that_needs_approval_does_not_run_without_it():
    ran = []
    dear = papayya.llm("dear", needs_approval=True)(lambda prompt: ran.append(prompt))

    @papayya.llm(fallback=dear, retries=0)
    def cheap(prompt):
        raise papayya.ServiceUnavailable("down")

    with pytest.raises(papayya.PapayyaError, match="approval"), papayya.Item(DurableRunConfig("job")):
        cheap("Hello")
    assert ran == []


def test_after_an_edit_a_fallback_keeps_its_own_defaults():
    def ask(prompt: str, model: str = "big"):
        return prompt, model

    fallback = functools.partial(ask, model="small")
    step = make_step("ask", ask, {"kind": "llm", "needs_approval": True, "fallback": fallback})
    bind = StepArguments(step, ("Hi",), {}).edited('{"prompt": "Hello", "model": "big"}')

    assert (bind(ask)(), bind(fallback)()) == (("Hello", "big"), ("Hello", "small"))
