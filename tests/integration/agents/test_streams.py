"""Streamed runs, and cancelling a run."""

import asyncio
import threading

import pytest
from provider import BREAK, HANG, Events, calls, chat, chunk, echo, play
from servers import until

from papayya import Agent, ModelSettings, tool

pytestmark = pytest.mark.usefixtures("here")


class Writer(Agent):
    name = instructions = "writer"


def read(agent, message="Go"):
    """The run, its events in brief, and its text as a reader rebuilds it."""

    async def main():
        stream, seen, text = agent.run_streamed(message), [], ""
        async for event in stream:
            assert stream.run is None
            if event.type == "raw_response_event":
                text += event.data.text or ""
            elif event.type == "agent_updated_stream_event":
                seen.append(event.new_agent.name)
            else:
                seen.append(event.name)
                text = "" if event.name in ("message_output_reset", "tool_output") else text
        return stream.run, seen, text

    return asyncio.run(main())


def test_events_come_in_order_and_a_delegates_tokens_do_not(model, here):
    class Editor(Agent):
        name = instructions = "editor"

    first = calls(("editor", {"input": "Go"}), "transfer_to_editor", text="One moment.")
    model.respond = play(writer=[first], editor=["Delegated.", "The final text."])
    agent = Writer(subagents=[Editor])
    run, seen, text = read(agent)

    assert seen == [
        "message_output_created",
        *["tool_called"] * 2,
        *["tool_output"] * 2,
        "editor",
        "message_output_created",
    ]
    assert text == run.output == "The final text." and [r["stream"] for r in model.requests] == [
        True,
        False,
        True,
    ]
    assert (agent.usage.total_tokens, len(agent.history)) == (3300, 5)


@pytest.mark.parametrize(
    "ending", [[BREAK], [], ["[DONE]"], [{"error": {"message": "Upstream died", "code": 502}}]]
)
def test_a_stream_that_breaks_off_is_retried_and_never_taken_for_an_answer(model, here, ending):
    broken = Events([chunk(content="The answer is "), chunk(content="no"), *ending])
    model.script = [broken, chat("The answer is yes.")]
    run, seen, text = read(Writer())
    assert text == run.output == "The answer is yes." and seen == [
        "message_output_reset",
        "message_output_created",
    ]

    model.script = [broken]
    run, seen, text = read(Writer(model_settings=ModelSettings(max_retries=0)))
    assert (run.status, run.output, text) == ("error", None, "") and "is unavailable" in run.error
    assert here.client.items.get(run.run_id)["status"] == "failed"


def test_a_paused_stream_goes_on_without_repeating_its_events(model):
    model.respond = play(calls("free", "gated"), echo)
    tools = [
        tool(lambda: "ok", name_override=name, needs_approval=name == "gated") for name in ("free", "gated")
    ]
    agent = Writer(tools=tools)
    paused, seen, _ = read(agent)
    assert seen == ["message_output_created", "tool_called", "tool_called", "tool_output"]
    (state := paused.to_state()).approve(paused.interruptions[0])

    assert read(agent, state)[1:] == (["tool_output", "message_output_created"], "ok | ok")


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
