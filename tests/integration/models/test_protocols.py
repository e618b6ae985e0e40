"""What Anthropic's responses add to an item's record."""

import asyncio

import pytest
from provider import BREAK, Events, message

from papayya import Agent, tool


@tool
def add(a: int):
    return a + 1


class Helper(Agent):
    name, instructions, tools = "helper", "Help.", [add]


def streamed(agent):
    async def read():
        stream = agent.run_streamed("Go")
        return [event async for event in stream] and stream.run

    return asyncio.run(read())


USE = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}}


def events_of(block, *deltas):
    yield {"type": "message_start", "message": {**message(None, None), "usage": {"input_tokens": 1000}}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield from ({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}}
    yield {"type": "message_stop"}


ONE, TWO = '{"a": 1}', '{"a": 2}'


def test_cached_tokens_are_priced_on_the_item(model, here):
    model.script = [{**message(cache_read_input_tokens=500), "content": [USE]}, message()]
    run = Helper(model="claude-haiku-4-5").run_sync("Go")

    assert here.client.items.get(run.run_id)["cost_usd"] == pytest.approx(2 * 0.0015 + 0.00005)


def test_a_stream_that_ends_early_is_counted_on_the_item(model, here):
    text = list(events_of({"type": "text", "text": ""}, {"type": "text_delta", "text": "Five."}))
    model.script = [Events([*text[:3], BREAK]), Events(text)]
    run = streamed(Helper(model="claude-haiku-4-5"))

    assert run.usage.total_tokens == here.client.items.get(run.run_id)["tokens"] == 1000 + 1100
