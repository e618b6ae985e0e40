"""`papayya.testing`."""

import asyncio
from dataclasses import dataclass

import pytest

from papayya import Agent, RunState, tool
from papayya.testing import ScriptedModel, offline, tool_call


@tool(needs_approval=True)
def refund(amount: int):
    return f"refunded {amount}"


class Clerk(Agent):
    name, tools = "clerk", (refund,)


class Front(Agent):
    name, subagents = "front", (Clerk.delegate,)


@pytest.fixture(autouse=True)
def nothing_is_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert list(tmp_path.iterdir()) == []


def test_one_script_plays_every_agent_through_an_approval():
    model = ScriptedModel(
        ["Let me ask.", tool_call("clerk", input="Refund 5")],
        tool_call(refund, amount=5),
        lambda request: request.input[-1]["content"],
        "Done.",
    )
    with offline(model):
        state = Front().run_sync("Go").to_state()
        state.approve(state.pending[0])
        run = Front().run_sync(RunState.from_string(Front(), state.to_string()))
        assert "already been resumed" in Front().run_sync(state).error

    assert (run.output, run.tool_calls[0].output) == ("Done.", "refunded 5")
    assert [tool.name for tool in model.requests[1].tools] == ["refund"]


@offline()
def test_a_script_may_raise_stream_give_objects_and_run_out():
    @dataclass
    class Answer:
        text: str

    async def words():
        return [e.data.text async for e in agent.run_streamed("Go") if e.type == "raw_response_event"]

    agent = Clerk(
        model=ScriptedModel(ConnectionError(), Answer("a"), Answer("b")), output_type=Answer, budget_usd=1
    )
    assert agent.run_sync("Go").output == Answer("a")
    assert asyncio.run(words()) == ['{"text": ', '"b"}', None]
    assert "no reply left for request 4" in agent.run_sync("Go").error


def test_it_decorates_an_async_function_in_which_only_one_resume_wins():
    @offline(ScriptedModel(tool_call(refund, amount=5), "Done."))
    async def resume_twice():
        state = (await Clerk().run("Go")).to_state()
        state.approve(state.pending[0])
        return await asyncio.gather(Clerk().run(state), Clerk().run(state))

    first, second = asyncio.run(resume_twice())
    assert first.output == "Done." and "already been resumed" in second.error
