"""The keys that the turn loop stores on its steps. Open runs outlive releases, so these may not change."""

from agent_runs import Front, look_up

import papayya
from papayya import guardrail
from papayya.durable import DurableRunConfig
from papayya.testing import ScriptedModel, offline, tool_call

COMMON = {"key", "place", "start", "end", "began", "elapsed"}


def test_each_kind_of_step_stores_its_own_keys_and_no_others():
    model = ScriptedModel(
        [tool_call(look_up, order=7), tool_call(look_up, order="x"), tool_call("transfer_to_order_desk")],
        tool_call("nonesuch"),
    )
    settings = papayya.ModelSettings(parallel_tool_calls=False)
    agent = Front(tools=[look_up], guardrails=[guardrail(lambda text: False).input], model_settings=settings)
    with offline(model), papayya.Item(DurableRunConfig("job")) as item:
        assert "unknown tool" in agent.run_sync("Go", {"seen": []}).error
        entries = item.complete().tasks

    assert all(entry.call["part"].keys() >= COMMON for entry in entries)
    assert {entry.label: entry.call["part"].keys() - COMMON for entry in entries} == {
        "guardrail": {"guardrail"},
        "model": {"turn", "usage", "calls"},
        "look_up": {"call", "context"},
        "papayya.skipped": {"call", "skipped", "error"},
        "papayya.handoff": {"call", "to"},
        "model#2": {"turn", "usage", "problem"},
    }
