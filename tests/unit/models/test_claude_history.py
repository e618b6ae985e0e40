"""Claude's thinking blocks, which it takes back only in order and after an unchanged prefix, and caching."""

import pytest
from agent_runs import read_stream
from billing_provider import Refuse, Say

from papayya import Agent, ModelSettings, tool
from papayya.testing import offline


@pytest.fixture(autouse=True)
def in_memory():
    with offline():
        yield


@tool
def look(order: int):
    return "shipped"


class Desk(Agent):
    name, model, instructions, tools = "desk", "claude-haiku-5-5", "Help.", [look]


def looks_first(turn):
    wanted = [("look", {"order": 1}), ("look", {"order": 2})]
    return Say("Looking.", calls=wanted) if len(turn.results) < 2 * len(turn.prompts) else "Shipped."


def kinds(turn):
    replies = (each["content"] for each in turn.body["messages"] if each["role"] == "assistant")
    return [" ".join(block["type"] for block in blocks) for blocks in replies]


WHOLE = ["thinking text thinking tool_use thinking tool_use", "thinking text"]
BARE = ["text tool_use tool_use", "text"]


@pytest.mark.parametrize("streamed", [False, True])
def test_blocks_go_back_in_their_order(billing, streamed):
    billing.brain, agent = looks_first, Desk()
    for _ in range(2):
        assert (read_stream(agent)[0] if streamed else agent.run_sync("Go")).output == "Shipped."

    assert (kinds(billing.answered[-1]), billing.refused) == ([*WHOLE, WHOLE[0]], [])


def test_after_a_prompt_is_edited_old_thinking_is_left_out_and_new_thinking_is_kept(billing):
    billing.brain, agent = looks_first, Desk()
    agent.run_sync("Go")
    agent.instructions = "Help, briefly."
    assert [agent.run_sync("Go").output for _ in range(2)] == ["Shipped."] * 2

    assert (kinds(billing.answered[-1]), billing.refused) == ([*BARE, *WHOLE, WHOLE[0]], [])


def test_after_a_handoff_and_after_compaction(billing):
    class Front(Agent):
        name, model, instructions, subagents = "front", "claude-haiku-5-5", "Route.", [Desk.handoff]

    billing.brain = lambda turn: (
        looks_first(turn) if turn.tools == ["look"] else Say(calls=[(turn.tools[0], {})])
    )
    assert Front().run_sync("Go").output == "Shipped."
    billing.brain, agent = (
        looks_first,
        Desk(compact=lambda items, tokens: items[-5:] if len(items) >= 10 else None),
    )
    assert [agent.run_sync(f"Go {n}").output for n in range(4)] == ["Shipped."] * 4

    assert billing.refused == []


def test_thinking_that_0_1_0_stored_does_not_stop_a_conversation(billing):
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "old"}]
    (agent := Desk()).history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello.", "tool_calls": None, "provider_blocks": blocks},
    ]
    assert (agent.run_sync("Go").output, billing.refused) == ("Hello.", [])


def test_thinking_that_is_refused_for_another_reason_is_dropped(billing):
    billing.brain, agent = looks_first, Desk()
    agent.run_sync("Go")
    agent.history[1]["provider_blocks"][0]["signature"] = "from another account"
    assert agent.run_sync("Go").output == "Shipped."


LONG = "A long text. " * 400


@pytest.mark.parametrize(
    ("options", "message", "caches_all", "caches_prompt"),
    [
        ({}, LONG, True, False),
        ({"tools": None}, "Hi", True, False),
        ({"tools": None}, LONG, False, False),
        ({"tools": None, "instructions": LONG}, LONG, False, True),
    ],
    ids=range(4),
)
def test_caching_is_asked_for_where_a_later_request_can_use_it(
    billing, options, message, caches_all, caches_prompt
):
    run = Desk(**options).run_sync(message)

    body = billing.answered[0].body
    assert ("cache_control" in body, "cache_control" in str(body["system"])) == (caches_all, caches_prompt)
    assert [s.attributes["cost_usd"] for s in run.trace.spans if s.type == "llm"] == pytest.approx(
        billing.charges
    )


def test_a_gateway_that_refuses_caching_is_not_asked_again(billing):
    refusal = Refuse(400, "cache_control: Extra inputs are not permitted")
    billing.brain = lambda turn: refusal if "cache_control" in turn.body else "Hello."
    assert [Desk().run_sync("Go").output for _ in range(2)] == ["Hello."] * 2 and len(billing.refused) == 1


def test_one_request_with_too_many_cache_marks_leaves_caching_on(billing):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    refusal = Refuse(400, "A maximum of 4 blocks with cache_control may be provided.")
    billing.brain = lambda turn: "Hello." if billing.refused else refusal

    Desk(model_settings=ModelSettings(extra_body={"system": system})).run_sync("Go")
    Desk().run_sync("Go")

    assert "cache_control" in billing.answered[-1].body
