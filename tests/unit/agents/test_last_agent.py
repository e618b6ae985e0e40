"""`Run.last_agent`, and conversations that continue with the agent that last answered."""

import asyncio
import json
import pickle

import pytest
from agent_runs import read_stream, tree
from provider import calls, error, play

import papayya
from papayya import Agent, Hooks, RunState, Session, SQLiteSession, UserError, db, guardrail, tool
from papayya.durable import DurableRunConfig

pytestmark = pytest.mark.usefixtures("in_memory")


@tool(needs_approval=True)
def refund():
    return "refunded"


class Billing(Agent):
    name, instructions, tools = "billing", "billing", (refund,)


class Shipping(Agent):
    name, instructions = "shipping", "shipping"


class Desk(Agent):
    name, instructions, subagents = "desk", "desk", (Billing.handoff,)
    continue_with_last_agent = True


Billing.subagents = (Shipping.handoff,)


class InList(Session):
    session_id = "mine"

    def __init__(self):
        self.items = []

    async def get_items(self, limit=None):
        return list(self.items)

    async def add_items(self, items):
        self.items += items

    async def pop_item(self):
        return self.items.pop()

    async def clear_session(self):
        self.items = []


@pytest.fixture(autouse=True)
def obedient(model):
    """The model calls the tool that a message such as `!refund` names. Its answer is the agent's prompt."""

    def respond(request):
        prompt, last = request["messages"][0]["content"], request["messages"][-1]
        assert not any("last_agent" in message for message in request["messages"])
        is_order = last["role"] == "user" and last["content"].startswith("!")
        return play(calls(last["content"][1:]) if is_order else prompt)(request)

    model.respond = respond


def test_by_default_a_handoff_lasts_one_turn():
    desk = Desk(continue_with_last_agent=False)
    run = desk.run_sync("!transfer_to_billing")

    assert run.last_agent is desk.handoffs[0] and run.to_payload()["last_agent"] == "billing"
    assert "last_agent" not in desk.history[-1]
    run = desk.run_sync("Hi")
    assert (run.output, run.last_agent) == ("desk", desk)


def test_a_delegate_is_never_the_last_agent(model):
    model.respond = play(desk=[calls(("shipping", {"input": "Hi"})), "Done."], shipping=["Sent."])
    desk = Desk(subagents=[Shipping.delegate])
    assert desk.run_sync("Hi").last_agent is desk and desk.history[-1]["last_agent"] == "desk"


def test_a_history_continues_wherever_it_is_assigned_and_forgets_when_it_is_emptied(model):
    desk, other = Desk(), Desk()
    desk.run_sync("!transfer_to_billing")
    run = desk.run_sync("Invoice 7")
    assert (run.output, len(model.requests)) == ("billing", 3)
    assert tree(run.trace.walk()) == [("Agent", "billing", ("LLM", "gpt-6-luna"))]

    other.history = json.loads(json.dumps(desk.history))
    assert [other.run_sync(text).output for text in ("!transfer_to_shipping", "Hi")] == ["shipping"] * 2
    desk.history = []
    assert desk.run_sync("Hi").output == "desk"


@pytest.mark.parametrize("kind", ["configured", "file", "own"])
def test_a_session_continues_until_it_is_cleared(kind, tmp_path):
    kinds = {"configured": db.session("s"), "file": SQLiteSession("s", tmp_path / "s.db"), "own": InList()}
    session = kinds[kind]
    said = ("Hi", "!transfer_to_billing", "Invoice 7", "And 8")
    assert [Desk().run_sync(text, session=session).output for text in said] == ["desk", *["billing"] * 3]
    asyncio.run(session.clear_session())
    assert Desk().run_sync("Hi", session=session).output == "desk"


def test_a_session_that_drops_the_name_is_refused():
    class Narrow(InList):
        async def add_items(self, items):
            self.items += [{"role": item["role"], "content": item["content"]} for item in items]

    error = Desk().run_sync("Hi", session=Narrow()).error
    assert "Narrow saved the turn without the key 'last_agent'" in error
    assert Desk(continue_with_last_agent=False).run_sync("Hi", session=Narrow()).output == "desk"


@pytest.mark.parametrize(
    "settings", [{"subagents": []}, {"subagents": [Billing.delegate]}, {"continue_with_last_agent": False}]
)
def test_the_first_agent_answers_once_the_handoff_or_the_setting_is_gone(settings):
    Desk().run_sync("!transfer_to_billing", session="s")
    assert Desk(**settings).run_sync("Hi", session="s").output == "desk"
    assert Desk().run_sync("Hi", session="s").output == "desk"


def test_a_turn_that_waited_keeps_its_agent_although_another_turn_handed_off():
    Desk().run_sync("!transfer_to_billing", session="s")
    paused = Desk().run_sync("!refund", session="s")
    assert paused.last_agent.name == "billing"
    assert Desk().run_sync("!transfer_to_shipping", session="s").output == "shipping"
    state = RunState.from_string(Desk(), paused.to_state().to_string())
    state.approve(state.pending[0])

    run = Desk(continue_with_last_agent=False).run_sync(state)
    assert (run.output, run.tool_calls[0].output) == ("billing", "refunded")


def test_a_history_continues_across_an_approval_on_another_instance():
    desk, other = Desk(), Desk()
    desk.run_sync("!transfer_to_billing")
    state = RunState.from_string(other, desk.run_sync("!refund").to_state().to_string())
    state.approve(state.pending[0])
    assert [other.run_sync(message).output for message in (state, "Thanks")] == ["billing"] * 2


def test_a_handoff_in_a_turn_that_failed_is_forgotten(model):
    obey, model.respond = model.respond, play(calls("transfer_to_billing"), error(400))
    run = Desk().run_sync("Hi", session="s")
    assert (run.status, run.last_agent.name) == ("error", "billing")
    model.respond = obey
    assert Desk().run_sync("Hi", session="s").output == "desk"


@pytest.mark.parametrize("session", [None, "s"])
def test_a_summary_in_place_of_the_messages_keeps_the_agent(session):
    desk = Desk(compact=lambda items, tokens: [{"role": "user", "content": "A summary."}])
    for text in ("!transfer_to_billing", "Hi", "Hi"):
        assert desk.run_sync(text, session=session).output == "billing"


def test_the_first_agents_input_guardrails_run_and_then_the_specialists(model):
    seen = []

    def check(name):
        return guardrail(lambda text: seen.append(name) or text == name).input

    shared, desk = check("shared"), Desk()
    desk.guardrails, desk.handoffs[0].guardrails = [check("first"), shared], [shared, check("own")]
    desk.run_sync("!transfer_to_billing")
    assert seen == ["first", "shared"]
    seen.clear()
    assert desk.run_sync("Hi").output == "billing" and seen == ["first", "shared", "own"]
    assert [desk.run_sync(text).status for text in ("first", "own")] == ["error"] * 2
    assert len(model.requests) == 3


def test_hooks_and_streams_learn_who_continues():
    started = []

    class Watch(Hooks):
        async def on_agent_start(self, context, agent):
            started.append(agent.name)

    desk = Desk()
    desk.run_sync("!transfer_to_billing")
    desk.run_sync("Hi", hooks=Watch())
    assert started == ["billing"] and read_stream(desk)[1] == ["billing", "message_output_created"]


def test_a_run_can_still_be_pickled_and_be_a_steps_result():
    run = Desk(instructions=lambda context: "desk").run_sync("Hi")
    copied = pickle.loads(pickle.dumps(run))
    assert (copied, copied.last_agent, copied.to_payload()["last_agent"]) == (run, None, None)
    with papayya.Item(DurableRunConfig("job")):
        assert papayya.step(lambda: run, label="answer")().output == "desk"


def test_the_setting_is_true_or_false():
    with pytest.raises(UserError, match="continue_with_last_agent takes True or False"):
        Desk(continue_with_last_agent="billing")
