"""Pausing for approval, and resuming from a `RunState`."""

import json
import time

import pytest
from agent_runs import Support, Till, refund, refunds
from provider import echo, play
from servers import until

import papayya
from papayya import RunState, UserError
from papayya.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.usefixtures("in_memory")


def test_a_serialised_state_cannot_change_what_an_approved_call_runs_with(model):
    model.respond = play(refunds(5, 20), echo)
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    (agent := Support()).history = earlier
    state = agent.run_sync("Go", Till([])).to_state()
    state.approve(state.pending[0])
    text = state.to_string()

    fresh = Support()
    loaded = RunState.from_string(fresh, text.replace('\\"amount\\": 20', '\\"amount\\": 2000'))
    assert loaded.pending[0].arguments == '{"amount": 2000}' and loaded.run_context.context == {"paid": [5]}
    run = fresh.run_sync(loaded)
    assert (
        run.output == "refunded 5 | refunded 20" and fresh.history[:2] == earlier and len(fresh.history) == 7
    )

    data = json.loads(text)
    for bad in ("{", "[]", json.dumps({**data, "schema_version": 2}), json.dumps({**data, "agent": "gone"})):
        with pytest.raises(UserError):
            RunState.from_string(Support(), bad)


def test_time_parked_does_not_count_and_turns_start_again():
    scripted = ScriptedModel(tool_call(refund, amount=20), lambda request: request.input[-1]["content"])
    agent = Support(model=scripted, timeout=1, max_turns=1)
    state = agent.run_sync("Go", Till([])).to_state()
    until(lambda: time.time() > state.trace.start_time + 1.1, "the timeout's span to pass")
    state.approve(state.pending[0])

    assert agent.run_sync(state).output == "refunded 20"


def test_on_a_plain_store_nobody_can_answer(model):
    model.respond = play(refunds(20))
    with papayya.Item(papayya.durable.DurableRunConfig("job")):
        assert "papayya.testing.offline()" in Support().run_sync("Go", Till([])).error
