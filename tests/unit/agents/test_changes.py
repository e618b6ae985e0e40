"""What changes between an agent's construction and its run, or between two calls of one run."""

import functools
import threading
import uuid
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pydantic
import pytest
from provider import calls, echo, play

from papayya import Agent, Hooks, RunContext, guardrail, tool
from papayya.errors import UserError
from papayya.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.usefixtures("in_memory")


@guardrail
def always(value):
    return True


@tool(needs_approval=True)
def pay(dollars: int = 1) -> str:
    return f"paid {dollars}"


class Clerk(Agent):
    name, model = "clerk", "gpt-4o-mini"


def test_settings_changed_after_construction_take_effect_or_are_refused(model):
    agent = Clerk()
    agent.guardrails.append(always.input)
    assert "tripwire" in agent.run_sync("Hi").error and not model.requests
    agent.max_turns = 0
    with pytest.raises(UserError, match="max_turns"):
        agent.run_sync("Hi")
    agent.subagents = [Clerk]
    with pytest.raises(UserError, match="subagents="):
        agent.run_sync("Hi")

    @dataclass
    class Data(Agent):
        name: str = "data"

    with pytest.raises(UserError, match=r"super\(\).__init__"):
        Data().run_sync("Hi")


def test_a_tools_parameters_are_only_those_that_the_model_may_fill(model):
    class Place(TypedDict):
        city: str

    def send(
        run: RunContext | None,
        tenant: str,
        to: Place,
        n: Annotated[int, pydantic.Field(default=3)],
        limit: float = float("inf"),
    ):
        return f"{run.user_id} {tenant} {to} {n}"

    class Doubler:
        def __call__(self, n: int):
            return 2 * n

    made = tool(functools.partial(send, tenant="acme"))
    assert list(made.params_json_schema["properties"]) == ["to", "n", "limit"]
    assert made.params_json_schema["required"] == ["to"]
    to = {"to": {"city": "Oslo"}}
    model.respond = play(calls(("send", to), ("send", {**to, "tenant": "x"}), ("Doubler", {"n": "4"})), echo)
    good, bad, doubled = (
        Clerk(tools=[made, tool(Doubler())]).run_sync("Go", user_id="ann").output.split(" | ")
    )
    assert (good, doubled) == ("ann acme {'city': 'Oslo'} 3", "8") and bad.startswith("error: invalid")


def test_tool_guardrails_see_what_the_tool_gets_and_gives(model):
    seen, live = [], threading.Event()

    @tool(guardrails=[guardrail(seen.append)])
    def lend(dollars: int, days: int = 7):
        return live

    model.respond = play(calls(("lend", {"dollars": "500"})), "Done.")
    Clerk(tools=[lend]).run_sync("Go")
    assert seen == [{"dollars": 500, "days": 7}, live]


def test_a_tool_that_has_gone_from_a_delegate_fails_the_whole_run(model):
    class Payer(Agent):
        name, model, instructions, tools = "payer", "gpt-4o-mini", "pay", [pay]

    model.respond = play(calls(("payer", {"input": "Pay"})), echo, pay=[calls("pay"), echo])
    state = Clerk(subagents=[Payer.delegate]).run_sync("Go").to_state()
    state.approve(state.pending[0])
    Payer.tools = []
    assert "no longer has the tool pay" in Clerk(subagents=[Payer.delegate]).run_sync(state).error


def test_a_retry_waits_for_the_thread_that_a_timeout_left_running():
    id, order, release = str(uuid.uuid4()), [], threading.Event()

    @tool
    def slow():
        order.append("in")
        release.wait()
        order.append("out")

    class Releases(Hooks):
        async def on_agent_end(self, context, agent, output):
            order.append("end")

    scripted = ScriptedModel(tool_call(slow), "Done.")
    for _ in range(2):
        assert "timed out" in Clerk(model=scripted, tools=[slow], timeout=0.7).run_sync("Go", run_id=id).error
    assert order == ["in"]
    release.set()
    assert Clerk(model=scripted, tools=[slow]).run_sync("Go", run_id=id, hooks=Releases()).output == "Done."
    assert order == ["in", "out", "in", "out", "end"]
