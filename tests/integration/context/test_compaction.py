"""Compaction, against a server that refuses an unpaired call or result."""

import asyncio
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import calls, chat, error, play

from papayya import Agent, db, tool
from papayya.context import DEFAULT_COMPACTION_TOKENS
from papayya.context.compaction import repair_tool_pairs
from papayya.testing import offline

THREE = calls(*[("look", {"n": n}) for n in range(3)], text="Looking.")


@tool
def look(n: int):
    return f"found {n}"


class Finder(Agent):
    name, model, tools = "finder", "gpt-4o-mini", [look]


def problem_with(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "a result without its call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = [call["id"] for call in message.get("tool_calls") or ()]
    return "a call without its result" if waiting else None


def strictly(model, *replies):
    def respond(request):
        messages = request["messages"]
        is_odd = messages[0]["role"] != "user" or messages[-1]["role"] == "assistant"
        if problem := problem_with(messages) or (
            is_odd and "the user must speak first, and the model not last"
        ):
            return error(400, problem)
        return replies[(len(model.requests) - 1) % len(replies)]

    model.respond = respond


CUTS = {
    "head": lambda items, n: items[n:],
    "tail": lambda items, n: items[:n],
    "one": lambda items, n: items[:n] + items[n + 1 :],
    "summary": lambda items, n: [{"role": "user", "content": "In short..."}, *items[n:]],
}


@pytest.mark.parametrize("cut", CUTS)
@offline()
def test_no_cut_leaves_a_result_without_its_call(model, cut):
    strictly(model, THREE, THREE, chat("Done."))
    Finder.run_sync(earlier := Finder(), "First")
    for position in range(2 * len(earlier.history) + 1):
        agent = Finder(compact=lambda items, tokens, n=position: CUTS[cut](items, n))
        agent.history = list(earlier.history)
        assert [agent.run_sync(message).error for message in ("Second", "Third")] == [None, None]
        assert problem_with(agent.history) is None
    assert len(model.requests) == 3 + 21 * 6


@st.composite
def conversations(draw):
    """With calls whose ids repeat from one reply to the next."""
    whole = []
    for number, ids in enumerate(draw(st.lists(st.lists(st.sampled_from("abc"), unique=True), max_size=5))):
        made = calls(*(("look", {"n": number}, id) for id in ids), text=draw(st.sampled_from([None, "Hm."])))
        whole.append(made["choices"][0]["message"] if ids else {"role": "user", "content": f"Say {number}"})
        whole += [{"role": "tool", "tool_call_id": id, "content": f"found {number}"} for id in ids]
    return whole


@pytest.mark.soak
@given(conversations(), st.data())
def test_whatever_a_compactor_keeps_is_mended_to_a_valid_conversation(whole, data):
    kept = data.draw(st.lists(st.sampled_from(whole), max_size=12)) if whole else []
    mended = repair_tool_pairs(kept, whole)
    assert problem_with(mended) is None
    assert (repair_tool_pairs(whole, whole), repair_tool_pairs(mended, whole)) == (whole, mended)
    assert [each for each in mended if each["role"] == "user"] == [e for e in kept if e["role"] == "user"]
    asked = {}
    for message in mended:
        asked |= {call["id"]: call["function"]["arguments"] for call in message.get("tool_calls") or ()}
        if message["role"] == "tool":
            assert asked[message["tool_call_id"]] == f'{{"n": {message["content"].split()[1]}}}'


def test_the_default_goes_by_the_newest_call_and_replaces_the_session(each_here, model):
    big, id = chat("Big."), str(uuid.uuid4())
    big["usage"].update(prompt_tokens=DEFAULT_COMPACTION_TOKENS, total_tokens=DEFAULT_COMPACTION_TOKENS + 100)
    model.script = [chat("One."), chat("Two."), big]
    sizes = []
    for message in "abc":
        Finder(compact=True).run_sync(message, session=id)
        sizes.append(len(items := asyncio.run(db.session(id).get_items())))
    assert (sizes, items[0]["content"]) == ([2, 4, 2], "c")


def test_a_summary_is_made_once_and_a_bad_compactor_is_named(here, model):
    asked = []

    def summarise(items, tokens):
        asked.append(tokens)
        return [{"role": "user", "content": f"Summary {len(asked)}"}] if len(items) > 3 else None

    @tool(needs_approval=True)
    def pay():
        return "paid"

    model.script = [THREE, calls("pay"), chat("Done.")]
    agent = Finder(tools=[look, pay], compact=summarise)
    state = agent.run_sync("Go").to_state()
    state.approve(state.pending[0])
    agent.run_sync(state)
    assert [request["messages"][0]["content"] for request in model.requests] == [
        "Go",
        "Summary 1",
        "Summary 1",
    ]
    assert asked == [1100] * 3 and agent.history == [{"role": "user", "content": "Summary 3"}]

    model.respond = play("Hi.")
    assert "ZeroDivisionError" in Finder(compact=lambda items, tokens: 1 / 0).run_sync("Go").error
    assert "list of messages" in Finder(compact=lambda items, tokens: "short").run_sync("Go").error
