"""User code whose annotations name things that are imported only under `TYPE_CHECKING`."""

import sys

import pytest

from papayya import UserError, tool
from papayya.testing import ScriptedModel, offline, tool_call

PROGRAM = """
from papayya import Agent, Hooks, RunContext, approval, guardrail, tool

seen = []

@guardrail
def check(text: <Missing>) -> <Missing>:
    seen.append(text)

@approval
def is_large(run: RunContext[<Missing>], amount: <Missing>) -> <Missing>:
    return amount > run.context["limit"]

@tool(needs_approval=is_large)
def pay(ctx: <Missing>, run: RunContext[<Missing>], amount: int) -> <Missing>:
    return f"paid {amount} of {run.context['limit']} for {ctx.user_id}"

class Audit(Hooks):
    async def on_tool_end(self, context: RunContext[<Missing>], agent: <Missing>, tool, result: <Missing>):
        seen.append(result)

def compact(items: <Missing>, usage_tokens: int) -> <Missing>:
    return None

class Clerk(Agent):
    name, tools, guardrails, hooks, compact = "clerk", [pay], [check.input], Audit(), compact

    def instructions(context: <Missing>) -> str:
        return f"Pay up to {context['limit']}."

def unfillable(order: <Missing>): ...
"""
UNQUOTED = pytest.param("Missing", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs 3.14"))


@pytest.fixture(params=['"Missing"', UNQUOTED])
def program(request):
    names = {"__name__": __name__}
    exec(PROGRAM.replace("<Missing>", request.param), names)
    return names


def test_tools_guardrails_rules_hooks_and_instructions_work(program):
    model = ScriptedModel(tool_call("pay", amount=5), tool_call("pay", amount=50), "Done.")
    with offline(model):
        agent = program["Clerk"]()
        paused = agent.run_sync("Go", {"limit": 10}, user_id="ann").to_state()
        state = type(paused).from_json(agent, paused.to_json())
        state.approve(state.pending[0])
        assert agent.run_sync(state).output == "Done."

    assert program["seen"] == ["Go", "paid 5 of 10 for ann", "paid 50 of 10 for ann"]
    assert list(program["pay"].params_json_schema["properties"]) == ["amount"]


def test_a_parameter_that_the_model_fills_needs_its_type(program):
    with pytest.raises(UserError, match="cannot resolve the annotation 'Missing' of order"):
        tool(program["unfillable"])
