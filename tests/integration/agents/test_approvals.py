"""Calls that wait for a person, answered from code in the caller's process."""

import asyncio

import pytest
from agent_runs import (
    Support,
    Till,
    refunds,
)
from provider import calls, echo, play

from papayya import Agent, Hooks, RunState, UserError, guardrail


def test_a_paused_run_is_resumed_from_its_state_once(model, client):
    events = []

    class Starts(Hooks):
        async def on_agent_start(self, context, agent):
            events.append("start")

    model.respond = play(refunds(5, 20, 30), echo)
    agent, till = Support(guardrails=[guardrail(events.append).input]), Till([])
    paused = agent.run_sync("Go", till, Starts())

    assert (paused.status, paused.output, till.paid, agent.history) == ("paused", None, [5], [])
    first, second = paused.interruptions
    assert (first.name, first.arguments, first.call_id, first.agent) == (
        "refund",
        '{"amount": 20}',
        "c20",
        agent,
    )
    state = paused.to_state()
    assert len(state.paused_message["tool_calls"]) == 3 and state.ready_results[0]["content"] == "refunded 5"
    assert client.items.get(paused.run_id)["reason"] == "waiting for approval of refund"
    with pytest.raises(UserError, match="its own context"):
        agent.run_sync(state, till)

    state.approve(second)
    again = agent.run_sync(state, hooks=Starts())
    assert [each.call_id for each in again.interruptions] == ["c20"] and till.paid == [5, 30]
    assert "already been resumed" in agent.run_sync(state).error
    (state := again.to_state()).reject(first, rejection_message="Too much.")
    run = agent.run_sync(state, hooks=Starts())

    assert run.output == "refunded 5 | Too much. | refunded 30" and run.trace.id == paused.trace.id
    assert (run.usage.requests, agent.usage.requests, len(agent.history)) == (1, 2, 6)
    assert events == ["start", "Go", "start", "start"] and len(run.input_guardrail_results) == 1
    assert "already been resumed" in agent.run_sync(state).error and till.paid == [5, 30]
    signals = [(d["action"], d["call_id"], d["refusal"]) for d in client.items.decisions(run.run_id)]
    assert signals == [("approve", "c30", None), ("reject", "c20", None)]


def test_only_one_of_two_resumes_wins(model, here):
    async def main():
        state = (await Support().run("Go", till)).to_state()
        state.approve(state.pending[0])
        return await asyncio.gather(Support().run(state), Support().run(state), return_exceptions=True)

    model.respond, till = play(refunds(20), echo), Till([])
    won, lost = asyncio.run(main())

    assert won.output == "refunded 20" and till.paid == [20] and "already been resumed" in lost.error


@pytest.mark.parametrize("verb", ["approve", "reject"])
def test_always_covers_the_rest_of_the_run_and_no_other(model, here, verb):
    class Boss(Support):
        name, instructions, subagents = "boss", "boss", (Support.delegate,)

    model.respond = play(
        boss=[refunds(20, 21), calls(("support", {"input": "Go"})), echo], support=[refunds(1, 40), echo]
    )
    agent, till = Boss(), Till([])
    state = agent.run_sync("Go", till).to_state()
    getattr(state, verb)(
        state.pending[0], always=True, **({"rejection_message": "No."} if verb == "reject" else {})
    )
    run = agent.run_sync(state)

    assert sorted(till.paid) == ([1, 20, 21, 40] if verb == "approve" else [])
    assert run.output.count("refunded" if verb == "approve" else "No.") == 4
    assert agent.run_sync("Go", till).status == "paused"


def test_an_approval_three_delegates_deep_is_answered_on_the_root(model, here):
    class Second(Agent):
        name, instructions, subagents = "second", "second", (Support.delegate,)

    class First(Agent):
        name, instructions, subagents = "first", "first", (Second.delegate,)

    class Root(Agent):
        name, instructions, subagents = "root", "root", (First.delegate,)

    def asks(name):
        return [calls((name, {"input": "Go"})), echo]

    model.respond = play(
        root=asks("first"), first=asks("second"), second=asks("support"), support=[refunds(20), echo]
    )
    paused = Root().run_sync("Go", Till([]))

    assert [(each.name, each.agent.name) for each in paused.interruptions] == [("refund", "support")]
    [waiting] = here.client.items.get(paused.run_id)["interruptions"]
    here.client.items.approve(paused.run_id, waiting["call_id"])
    run = Root().run_sync(RunState.from_json(Root(), paused.to_payload()["state"]))
    assert run.output == "refunded 20" and len(model.requests) == 8
    assert run.tool_calls[0].children[0].children[0].children[0].name == "refund"
