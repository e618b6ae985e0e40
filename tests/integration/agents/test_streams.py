"""Cancelling a run, and what a broken stream leaves in the ledger."""

import asyncio
import threading

import pytest
from agent_runs import read_stream
from provider import BREAK, HANG, Events, calls, chat, chunk
from servers import until

from papayya import Agent, ModelSettings, tool

pytestmark = pytest.mark.usefixtures("here")


class Writer(Agent):
    name = instructions = "writer"


@pytest.mark.parametrize("when", ["token", "tool_called"])
def test_leaving_the_loop_cancels_the_run(model, here, when):
    done = []

    async def main():
        stream = agent.run_streamed("Go", item_id=key)
        assert not model.requests
        async for event in stream:
            if when == "token" or getattr(event, "name", None) == when:
                break
        assert (stream.run, agent.history, agent.usage.requests) == (None, [], 0)
        model.script = [chat("Next.")]
        return await agent.run("Again")

    model.script = [Events([chunk(content="Once"), HANG]) if when == "token" else calls("act")]
    agent, key = (
        Writer(tools=[tool(lambda: done.append(1), name_override="act")]),
        f"left-{model.server_port}",
    )

    assert asyncio.run(main()).output == "Next." and (len(agent.history), agent.usage.requests) == (2, 1)
    here.wait_until(key, status="cancelled")
    until(lambda: model.closed == (when == "token"), "the request to be closed")
    assert done == []


@pytest.mark.parametrize("during", ["model", "async_tool", "sync_tool"])
@pytest.mark.parametrize("by", ["operator", "caller"])
def test_cancelling_ends_the_run_whatever_it_is_doing(model, here, during, by):
    began, interrupted, forever = threading.Event(), threading.Event(), threading.Event()

    @tool
    async def async_tool():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            interrupted.set()

    @tool
    def sync_tool():
        began.set()
        forever.wait()

    async def main():
        task = asyncio.create_task(Writer(tools=[async_tool, sync_tool]).run("Go", item_id=key))
        await asyncio.to_thread(
            until, lambda: model.requests if during == "model" else began.is_set(), during
        )
        if by == "operator":
            await asyncio.to_thread(here.client.items.cancel, key)
            assert "cancelled by an operator" in (await task).error
        else:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    model.script, key = [HANG if during == "model" else calls(during)], f"stop-{model.server_port}"
    asyncio.run(main())
    forever.set()

    assert here.client.items.get(key)["status"] == "cancelled" and len(model.requests) == 1
    until(lambda: model.closed == (during == "model"), "the request to be closed")
    assert interrupted.is_set() == (during == "async_tool")


def test_a_stream_that_breaks_off_for_good_fails_its_item(model, here):
    model.script = [Events([chunk(content="The answer is "), BREAK])]
    run, _, _ = read_stream(Writer(model_settings=ModelSettings(max_retries=0)))

    assert (run.status, here.client.items.get(run.run_id)["status"]) == ("error", "failed")
