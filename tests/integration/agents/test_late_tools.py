"""A sync tool goes on after its timeout, and its retry must not do the same work again."""

import threading

import pytest

from papayya import Agent, tool
from papayya.agents import _user_code
from papayya.testing import ScriptedModel, offline, tool_call


class Payer(Agent):
    name = "payer"


@pytest.mark.parametrize(("first_fails", "expected"), [(False, "paid 1"), (True, "paid 2")])
def test_a_retry_takes_the_result_that_came_late(monkeypatch, first_fails, expected):
    retried, attempts, payments, alone = threading.Event(), [], [], _user_code.alone

    def noticing_the_retry(work):
        attempts.append(work)
        if len(attempts) > 1:
            retried.set()
        return alone(work)

    @tool(timeout=0.2, retries=20)
    def pay():
        payments.append("paid")
        retried.wait()
        if first_fails and len(payments) == 1:
            raise ConnectionError
        return f"paid {len(payments)}"

    monkeypatch.setattr(_user_code, "alone", noticing_the_retry)
    with offline(ScriptedModel(tool_call(pay), "Done.")):
        run = Payer(tools=[pay]).run_sync("Go")
    assert run.tool_calls[0].output == expected == f"paid {len(payments)}"


def test_a_tool_whose_result_has_no_json_form_is_not_run_again():
    payments = []

    @tool(retries=2)
    def pay():
        payments.append("paid")
        return object()

    with offline(ScriptedModel(tool_call(pay), "Done.")):
        run = Payer(tools=[pay]).run_sync("Go")
    assert run.tool_calls[0].output == "[a value of type object, which cannot be shown as text]"
    assert payments == ["paid"]
