"""How operators' signals are read."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from papayya._control import operator_actions
from papayya._ledger.commands.decisions import UnsentDecision
from papayya.workflows.messages import Decision, Ruling
from papayya.workflows.signals import ITEM_SIGNALS, RUN_SIGNALS, read_signal


def read(name, *arguments):
    return read_signal(name, list(arguments), "fallback")


@pytest.mark.parametrize(
    ("name", "arguments", "fields"),
    [
        ("release", [], {}),
        ("release", [None], {}),
        ("release", [{"unknown": None, "request_id": ""}], {}),
        ("discard", [{"reason": "x" * 3000, "by": "ann"}], {"reason": "x" * 2000, "by": "ann"}),
        ("quarantine", [{"reason": " "}], {"reason": "quarantined by an operator"}),
        ("resume", [{"budget_usd": 5}], {"budget_usd": 5.0}),
        ("approve", [], {"ruling": Ruling(approve=True)}),
        ("approve", [{"arguments": {}}], {"ruling": Ruling(approve=True, edit="{}")}),
        (
            "approve",
            [{"call_id": "c", "always": True}],
            {"ruling": Ruling(approve=True, call_id="c", always=True)},
        ),
        ("reject", [{"reason": "no"}], {"reason": "no", "ruling": Ruling(approve=False, message="no")}),
        ("reject", [{"message": "\ud800"}], {"ruling": Ruling(approve=False, message="\ud800")}),
    ],
)
def test_a_good_signal_becomes_a_decision(name, arguments, fields):
    assert read(name, *arguments) == Decision(action=name, request_id="fallback", **fields)


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("explode", [], "there is no such signal; use one of approve, reject, event, resume"),
        ("release", [[1]], "its input must be one JSON object, or nothing"),
        ("release", [{}, {}], "its input must be one JSON object, or nothing"),
        ("release", [{"by": 7}], "by must be text"),
        (
            "release",
            [{"budget_usd": 1}],
            "it takes only the fields request_id, reason, by; check 'budget_usd'",
        ),
        ("release", [{"\ud800": 1}], "check '\\ud800'"),
        *(
            ("resume", [{"budget_usd": amount}], "budget_usd must be a positive number of dollars")
            for amount in (0, -1, "5", True, float("nan"), 1e10, 10**400)
        ),
        ("approve", [{"always": "yes"}], "always must be true or false"),
        ("approve", [{"arguments": "{}"}], "arguments must be a JSON object"),
        ("approve", [{"arguments": {}, "always": True}], "give arguments or always, not both"),
        ("approve", [{"arguments": {"n": float("inf")}}], "arguments must hold only JSON values"),
        ("approve", [{"arguments": {"n": "x" * 500_000}}], "arguments is longer than 500,000 characters"),
        ("reject", [{"arguments": {}}], "check 'arguments'"),
        ("reject", [{"message": "x" * 20_001}], "message is longer than 20,000 characters"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_signal_says_what_is_wrong_and_decides_nothing(name, arguments, problem):
    decision = read(name, *arguments)
    assert decision.malformed.startswith(f"Signal {name!r} was ignored: ") and problem in decision.malformed
    assert (decision.ruling, decision.budget_usd) == (None, None)


def test_a_bad_signal_keeps_its_id_and_sender():
    decision = read("resume", {"request_id": "once", "by": "ann", "budget": 5})
    assert (decision.request_id, decision.by) == ("once", "ann")


def test_undecodable_input_and_an_items_signal_to_a_run_are_refused():
    assert "one JSON object" in read_signal("resume", None, "fallback").malformed
    assert "use one of resume." in read_signal("release", [], "fallback", RUN_SIGNALS).malformed


FIELDS = ["request_id", "reason", "by", "budget_usd", "call_id", "always", "message", "arguments", "other"]
VALUES = st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.sampled_from([[], {}, {"a": 1}])


@given(st.sampled_from([*ITEM_SIGNALS]), st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3))
def test_no_signal_can_fail_the_workflow(name, body):
    decision = read(name, body)
    assert Decision.model_validate(decision.to_wire()) == decision


@pytest.mark.parametrize(
    ("action", "ruling"), [("event", None), ("approve", Ruling(approve=True, call_id="call"))]
)
def test_a_decision_that_is_sent_again_is_a_signal_that_can_be_read(action, ruling):
    workflows = AsyncMock()
    asyncio.run(operator_actions.send(workflows, Mock(), UnsentDecision("item", "once", action, "call")))

    decision = read(*workflows.signal.call_args.args[1:])
    assert (decision.request_id, decision.ruling) == ("once", ruling)
