"""What Anthropic's responses add to an item's record."""

import pytest
from agent_runs import streamed
from provider import BREAK, Events, events_of, message

from papayya import Agent, tool


@tool
def add(a: int):
    return a + 1


class Helper(Agent):
    name, instructions, tools = "helper", "Help.", [add]


USE = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}}


def test_cached_tokens_are_priced_on_the_item(model, here):
    model.script = [{**message(cache_read_input_tokens=500), "content": [USE]}, message()]
    run = Helper(model="claude-haiku-4-5").run_sync("Go")

    assert here.client.items.get(run.run_id)["cost_usd"] == pytest.approx(2 * 0.0015 + 0.00005)


def test_a_stream_that_ends_early_is_counted_on_the_item(model, here):
    text = list(events_of({"type": "text", "text": ""}, {"type": "text_delta", "text": "Five."}))
    model.script = [Events([*text[:3], BREAK]), Events(text)]
    run = streamed(Helper(model="claude-haiku-4-5"))

    assert run.usage.total_tokens == here.client.items.get(run.run_id)["tokens"] == 1000 + 1100
