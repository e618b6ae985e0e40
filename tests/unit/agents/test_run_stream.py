"""The events of a streamed run."""

import pytest
from agent_runs import read_stream
from provider import BREAK, Events, calls, chat, chunk, echo, play

from papayya import Agent, ModelSettings, tool

pytestmark = pytest.mark.usefixtures("in_memory")


class Writer(Agent):
    name = instructions = "writer"


def test_events_come_in_order_and_a_delegates_tokens_do_not(model):
    class Editor(Agent):
        name = instructions = "editor"

    first = calls(("editor", {"input": "Go"}), "transfer_to_editor", text="One moment.")
    model.respond = play(writer=[first], editor=["Delegated.", "The final text."])
    agent = Writer(subagents=[Editor])
    run, seen, text = read_stream(agent)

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
def test_a_stream_that_breaks_off_is_retried_and_never_taken_for_an_answer(model, ending):
    broken = Events([chunk(content="The answer is "), chunk(content="no"), *ending])
    model.script = [broken, chat("The answer is yes.")]
    run, seen, text = read_stream(Writer())
    assert text == run.output == "The answer is yes." and seen == [
        "message_output_reset",
        "message_output_created",
    ]

    model.script = [broken]
    run, seen, text = read_stream(Writer(model_settings=ModelSettings(max_retries=0)))
    assert (run.status, run.output, text) == ("error", None, "") and "is unavailable" in run.error


def test_a_paused_stream_goes_on_without_repeating_its_events(model):
    model.respond = play(calls("free", "gated"), echo)
    tools = [
        tool(lambda: "ok", name_override=name, needs_approval=name == "gated") for name in ("free", "gated")
    ]
    agent = Writer(tools=tools)
    paused, seen, _ = read_stream(agent)
    assert seen == ["message_output_created", "tool_called", "tool_called", "tool_output"]
    (state := paused.to_state()).approve(paused.interruptions[0])

    assert read_stream(agent, state)[1:] == (["tool_output", "message_output_created"], "ok | ok")
