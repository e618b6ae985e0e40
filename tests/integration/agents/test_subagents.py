"""The usage and cost of a run with delegates, as the ledger records them."""

import asyncio

import pytest
from agent_runs import (
    Front,
)
from provider import BREAK, Events, calls, chat, chunk, error, play

from papayya import ModelSettings

pytestmark = pytest.mark.usefixtures("here")


def test_every_count_of_a_failed_run_with_delegates_and_retries_matches_the_providers(model, here):
    billed, faults = [], [error(500, headers={"retry-after-ms": "1"})]
    usage = {**chat(), "choices": []}
    faults.append(Events([chunk(content="Half"), usage, BREAK]))
    script = play(
        front=[calls(("order_desk", {"input": "a"}), ("order_desk", {"input": "b"})), calls("no_such_tool")],
        orders=[calls(("look_up", {"order": 7})), "Shipped."],
    )

    def respond(request):
        is_front = request["messages"][0]["content"] == "front"
        fault = [each for each in faults if isinstance(each, Events) == is_front]
        if fault and len(request["messages"]) > 2:
            faults.remove(reply := fault[0])
        else:
            reply = script(request)
        billed.append(0 if isinstance(reply, tuple) else 1100)
        return reply

    async def stream():
        events = agent.run_streamed("Go", {"seen": []})
        assert [event async for event in events]
        return events.run

    model.respond, agent = respond, Front(model_settings=ModelSettings(max_retries=1))
    run = asyncio.run(stream())

    assert "unknown tool" in run.error and not faults and sum(billed) == 7 * 1100
    in_trace = sum(span.output["usage"]["total_tokens"] for span in run.trace.spans if span.type == "llm")
    record = here.client.items.get(run.run_id)
    assert run.usage.total_tokens == agent.usage.total_tokens == in_trace == record["tokens"] == sum(billed)
    assert run.usage.requests == 7 and record["cost_usd"] == pytest.approx(7 * 0.00021)
