"""Compaction never leaves a call or a result unpaired."""

import pytest
from finder_agent import THREE, Finder
from hypothesis import given
from hypothesis import strategies as st
from provider import calls, chat, error

from papayya import ModelResponse, Usage
from papayya.context.compaction import repair_tool_pairs
from papayya.testing import offline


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
def test_whatever_a_compactor_keeps_is_repaired_to_a_valid_conversation(whole, data):
    kept = data.draw(st.lists(st.sampled_from(whole), max_size=12)) if whole else []
    repaired = repair_tool_pairs(kept, whole)
    assert problem_with(repaired) is None
    assert (repair_tool_pairs(whole, whole), repair_tool_pairs(repaired, whole)) == (whole, repaired)
    assert [each for each in repaired if each["role"] == "user"] == [e for e in kept if e["role"] == "user"]
    asked = {}
    for message in repaired:
        asked |= {call["id"]: call["function"]["arguments"] for call in message.get("tool_calls") or ()}
        if message["role"] == "tool":
            assert asked[message["tool_call_id"]] == f'{{"n": {message["content"].split()[1]}}}'


class Strict:
    """Calls three tools twice and then answers. It refuses what providers refuse."""

    calls = 0

    async def get_response(self, request):
        assert problem_with(request.input) is None
        assert request.input[0]["role"] == "user" and request.input[-1]["role"] != "assistant"
        self.calls += 1
        reply = THREE if self.calls % 3 else chat("Done.")
        return ModelResponse([reply["choices"][0]["message"]], Usage(1, 1000, 100, 1100))


@pytest.mark.parametrize("cut", CUTS)
def test_no_cut_leaves_a_result_without_its_call(cut):
    with offline(model := Strict()):
        (earlier := Finder()).run_sync("First")
        for position in range(2 * len(earlier.history) + 1):
            agent = Finder(compact=lambda items, tokens, n=position: CUTS[cut](items, n))
            agent.history = list(earlier.history)
            assert [agent.run_sync(message).error for message in ("Second", "Third")] == [None, None]
            assert problem_with(agent.history) is None
    assert model.calls == 3 + 21 * 6


@pytest.mark.parametrize("cut", CUTS)
@offline()
def test_a_server_accepts_what_is_left_after_a_cut_among_results(model, cut):
    strictly(model, THREE, THREE, chat("Done."))
    agent = Finder(compact=lambda items, tokens: CUTS[cut](items, 3))
    assert [agent.run_sync(message).error for message in ("First", "Second")] == [None, None]
    assert len(model.requests) == 6
