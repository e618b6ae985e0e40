"""What changes between an agent's construction and its run, or between two calls of one run."""

import functools
import threading
import uuid
from dataclasses import dataclass
from datetime import date
from typing import Annotated, TypedDict

import openai
import pydantic
import pytest
from provider import calls, echo, play

import papayya
from papayya import Agent, Hooks, RunContext, RunState, guardrail, tool
from papayya.errors import OperatorError, PapayyaAPIError, UserError

pytestmark = pytest.mark.usefixtures("here")


@guardrail
def always(value):
    return True


@tool(needs_approval=True)
def pay(dollars: int = 1) -> str:
    return f"paid {dollars}"


class Clerk(Agent):
    name, model = "clerk", "gpt-4o-mini"


def test_a_recorded_answer_stands_whatever_settings_come_later(model):
    id = str(uuid.uuid4())
    Clerk().run_sync("Hi", run_id=id)
    run = Clerk(guardrails=[always], output_type=int, max_tokens=1).run_sync("Hi", run_id=id)
    assert (run.output, len(model.requests)) == ("Hello.", 1)
    with pytest.raises(OperatorError, match="already"):
        Clerk().run_sync("Hi", run_id=id, user_id="someone else")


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


def test_a_retry_waits_for_the_thread_that_a_timeout_left_running(model):
    id, order, release = str(uuid.uuid4()), [], threading.Event()

    @tool
    def slow():
        order.append("in")
        release.wait()
        order.append("out")

    class Releases(Hooks):
        async def on_agent_end(self, context, agent, output):
            order.append("end")

    model.respond = play(calls("slow"), "Done.")
    for _ in range(2):
        assert "timed out" in Clerk(tools=[slow], timeout=3).run_sync("Go", run_id=id).error
    assert order == ["in"]
    release.set()
    assert Clerk(tools=[slow]).run_sync("Go", run_id=id, hooks=Releases()).output == "Done."
    assert order == ["in", "out", "in", "out", "end"]


def test_what_a_hook_changed_just_before_a_pause_is_kept(model):
    class Counts(Hooks):
        async def on_tool_end(self, context, agent, tool, result):
            context.context["ended"] += 1

    id, agent = (
        str(uuid.uuid4()),
        Clerk(tools=[pay, tool(lambda: "free", name_override="free")], hooks=Counts()),
    )
    model.respond = play(calls("pay", "free"), echo)
    agent.run_sync("Go", {"ended": 0}, run_id=id)
    with pytest.raises(PapayyaAPIError, match="not both"):
        papayya.Papayya().items.approve(id, always=True, arguments={"dollars": 2})
    papayya.Papayya().items.approve(id)
    assert agent.run_sync("Go", context := {"ended": 0}, run_id=id).output == "paid 1 | free"
    assert context == {"ended": 2}


def test_a_state_holds_a_plain_context_but_no_clients_key_and_binds_its_user(model):
    model.respond = play(calls("pay"), echo)
    client, agent = openai.OpenAI(api_key="a-secret-of-mine", base_url=model.url), Clerk(tools=[pay])
    assert "a-secret" not in agent.run_sync("Go", client).to_state().to_string()
    data = agent.run_sync("Go", date(2020, 1, 2), user_id="ann").to_state().to_json()
    assert data["context"] == "2020-01-02"
    with pytest.raises(OperatorError):
        agent.run_sync(RunState.from_json(agent, {**data, "user_id": "bob"}))
