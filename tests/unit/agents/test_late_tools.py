"""A sync tool goes on after its timeout, and its retry must not do the same work again."""

import pytest
from servers import until

from papayya import Agent, tool
from papayya.durable import active_context
from papayya.testing import ScriptedModel, offline, tool_call


class Payer(Agent):
    name = "payer"


@pytest.mark.parametrize(("first_fails", "expected"), [(False, "paid 1"), (True, "paid 2")])
def test_a_retry_takes_the_result_that_came_late(first_fails, expected):
    payments = []

    @tool(timeout=0.2, retries=20)
    def pay():
        payments.append("paid")
        step = active_context.current().scope.call
        permit = step.permit  # Each try gets a new one.
        until(lambda: len(payments) > 1 or step.permit is not permit, "the first try to time out")
        if first_fails and len(payments) == 1:
            raise ConnectionError
        return f"paid {len(payments)}"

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
