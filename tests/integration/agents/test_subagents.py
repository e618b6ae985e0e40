"""Handoffs and delegates."""

import asyncio

import pytest
from provider import BREAK, Events, calls, chat, chunk, echo, error, play, results

from papayya import Agent, ModelSettings, guardrail, tool

pytestmark = pytest.mark.usefixtures("here")


@tool
def look_up(ctx, order: int):
    ctx.context["seen"].append(order)
    return "shipped"


class Orders(Agent):
    """Knows about orders."""

    name, instructions, tools = "Order Desk", "orders", (look_up,)


class Front(Agent):
    name, instructions, subagents = "front", "front", (Orders,)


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


def test_every_count_of_a_failed_run_with_delegates_and_retries_matches_the_providers(model, client):
    billed, faults = [], [error(500, headers={"retry-after-ms": "1"})]
    usage = {**chat(), "choices": []}
    faults.append(Events([chunk(content="Half"), usage, BREAK]))
    script = play(
        front=[calls(("order_desk", {"input": "a"}), ("order_desk", {"input": "b"})), calls("no_such_tool")],
        orders=[calls(("look_up", {"order": 7})), "Shipped."],
    )

    def respond(request):
        is_front = request["messages"][0]["content"] == "front"
        fault = [each for each in faults if isinstance(each, Events) == is_front]
        if fault and len(request["messages"]) > 2:
            faults.remove(reply := fault[0])
        else:
            reply = script(request)
        billed.append(0 if isinstance(reply, tuple) else 1100)
        return reply

    async def stream():
        events = agent.run_streamed("Go", {"seen": []})
        assert [event async for event in events]
        return events.run

    model.respond, agent = respond, Front(model_settings=ModelSettings(max_retries=1))
    run = asyncio.run(stream())

    assert "unknown tool" in run.error and not faults and sum(billed) == 7 * 1100
    in_trace = sum(span.output["usage"]["total_tokens"] for span in run.trace.spans if span.type == "llm")
    record = client.items.get(run.run_id)
    assert run.usage.total_tokens == agent.usage.total_tokens == in_trace == record["tokens"] == sum(billed)
    assert run.usage.requests == 7 and record["cost_usd"] == pytest.approx(7 * 0.00021)


def test_a_new_list_of_tools_keeps_the_delegates(here, model):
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
