"""Handoffs and delegates."""

import pytest
from agent_runs import Front, Orders
from provider import calls, echo, play, results

from papayya import Agent, guardrail, tool

pytestmark = pytest.mark.usefixtures("in_memory")


def test_a_handoff_gives_the_whole_conversation_to_its_target(model):
    checked = []

    class Strict(Orders):
        guardrails = (guardrail(checked.append),)

    both = calls("transfer_to_order_desk", "transfer_to_order_desk")
    model.respond = play(front=[both], orders=[None, calls(("look_up", {"order": 7})), "It has shipped."])
    agent, context = Front(subagents=[Strict.h]), {"seen": []}
    run = agent.run_sync("Where is 7?", context)

    assert (run.output, context, checked) == ("It has shipped.", {"seen": [7]}, ["It has shipped."])
    assert model.requests[1]["messages"][1]["content"] == "Where is 7?" and len(agent.history) == 7
    assert results(model.requests[1]) == [
        "Transferred to Order Desk.",
        "error: an earlier call has already handed off.",
    ]
    first, second = run.trace.walk()
    assert (first.children[1].hands_off, first.children[1].name, second.name) == (
        True,
        "order_desk",
        "Order Desk",
    )
    assert [call.name for call in run.tool_calls] == ["look_up"]


def test_a_delegate_sees_only_its_input_and_shares_the_rest(model):
    model.respond = play(
        front=[calls(("order_desk", {"input": "Check 7"})), echo],
        orders=[calls(("look_up", {"order": 7})), "It has shipped."],
    )
    agent, context = Front(), {"seen": []}
    run = agent.run_sync("Where is 7?", context)

    offered = {each["function"]["name"]: each["function"] for each in model.requests[0]["tools"]}
    assert offered["order_desk"]["parameters"]["required"] == ["input"]
    assert "Knows about orders." in offered["transfer_to_order_desk"]["description"]
    assert [item["content"] for item in model.requests[1]["messages"]] == ["orders", "Check 7"]
    assert (run.output, context, run.usage.requests, len(agent.history)) == (
        "It has shipped.",
        {"seen": [7]},
        4,
        4,
    )
    [call] = run.tool_calls
    assert (call.name, [child.name for child in call.children]) == ("order_desk", ["look_up"])
    [inner] = run.trace.walk()[0].children[1].children
    assert [row.label for row in (inner, *inner.children)] == ["Agent", "LLM", "Tool", "LLM"]


def test_a_delegates_ceilings_are_its_own_but_its_tokens_count_for_its_caller(model):
    model.respond = play(
        front=[calls(("ask", {"input": "Go"})), echo], orders=[calls(("look_up", {"order": 7}))]
    )
    limited = Orders(max_turns=2).as_tool("ask", None)
    run = Front(subagents=None, tools=[limited]).run_sync("Go", {"seen": []})
    assert run.status == "completed" and run.output.startswith(
        "error: Agent Order Desk reached its max turns"
    )

    run = Front(subagents=[Orders.d(tool_name="ask")], max_tokens=3000).run_sync("Go", {"seen": []})
    assert "Agent front used 3300 tokens" in run.error and run.usage.requests == 3


def test_delegates_that_call_each_other_for_ever_are_stopped(model):
    class Echo(Agent):
        name = "echo"

    Echo.subagents = [Echo.delegate]
    model.script = [calls(("echo", {"input": "again"}))]
    run = Echo().run_sync("Go")

    assert "nested 20 deep" in run.error and len(model.requests) == 21


def test_a_new_list_of_tools_keeps_the_delegates(model):
    @tool
    def look(): ...

    class Helper(Agent):
        name = "helper"

    class Boss(Agent):
        name, subagents = "boss", [Helper.delegate]

    boss = Boss()
    [delegate] = boss.tools
    boss.tools = [look]
    boss.run_sync("Hi")
    assert [each["function"]["name"] for each in model.requests[0]["tools"]] == ["look", delegate.name]
