"""What changes between an agent's construction and its run, or between two calls of one run."""

import uuid
from datetime import date

import openai
import pytest
from provider import calls, echo, play

import papayya
from papayya import Agent, Hooks, RunState, guardrail, tool
from papayya.errors import OperatorError, PapayyaAPIError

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
