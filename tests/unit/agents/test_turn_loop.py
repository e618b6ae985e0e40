"""The turn loop, in memory: messages, history, tools, guardrails, hooks and ceilings."""

import asyncio
import enum
import json
import logging
import threading
from typing import Annotated, TypedDict

import pydantic
import pytest
from agent_runs import (
    Helper,
    Spot,
    add,
    tree,
)
from provider import HANG, calls, chat, echo, error, play, results
from servers import until

from papayya import Agent, Hooks, ModelSettings, Phase, RunContext, content, guardrail, tool
from papayya.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.usefixtures("in_memory")


def test_history_and_usage_build_up_from_completed_runs_only(model):
    model.script = [chat("One."), error(400), chat("Two.")]
    agent = Helper()
    statuses = [agent.run_sync(text).status for text in ("first", "refused", "second")]

    assert statuses == ["completed", "error", "completed"]
    assert [item["content"] for item in agent.history] == ["first", "One.", "second", "Two."]
    assert agent.history[1] == {"role": "assistant", "content": "One.", "tool_calls": None}
    assert [item["content"] for item in model.requests[-1]["messages"]] == [
        "Help.",
        "first",
        "One.",
        "second",
    ]
    assert (agent.usage.total_tokens, agent.last_usage.total_tokens) == (2200, 1100)
    agent.history = []
    agent.run_sync("third")
    assert len(model.requests[-1]["messages"]) == 2


def test_one_instance_makes_one_run_at_a_time(model):
    async def main():
        agent = Helper()
        first, second = await asyncio.gather(agent.run("a"), agent.run("b"), return_exceptions=True)
        assert first.status == "completed" and "instance of its own" in second.message
        assert Helper().run_sync("inside a running loop").status == "completed"
        return await asyncio.gather(*(Helper().run(str(n)) for n in range(5)))

    assert len({run.run_id for run in asyncio.run(main()) if run.output == "Hello."}) == 5


def test_instructions_see_the_context_and_the_model_does_not(model):
    async def both(run_context, agent):
        return f"{agent.name} for {run_context.user_id}"

    class Method(Helper):
        def instructions(self, context):
            return f"{self.name} on {context['plan']}"

    class Plain(Helper):
        def instructions(context):
            return context["plan"]

    for agent in (Method(), Plain(), Helper(instructions=both), Helper(instructions=None)):
        agent.run_sync("Hi", {"plan": "team", "hidden": "xyzzy"}, user_id="ann")
    assert [r["messages"][0]["content"] for r in model.requests] == [
        "helper on team",
        "team",
        "helper for ann",
        "Hi",
    ]
    assert "xyzzy" not in json.dumps(model.requests)


def test_a_list_is_one_multimodal_turn(model, tmp_path):
    (picture := tmp_path / "cat.png").write_bytes(b"PNG")
    address = "https://example.com/dog.JPG?size=2"
    Helper().run_sync(["Compare", picture, address, content.text("cat.png")])

    assert model.requests[0]["messages"][1]["content"] == [
        {"type": "text", "text": "Compare"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}},
        {"type": "image_url", "image_url": {"url": address}},
        {"type": "text", "text": "cat.png"},
    ]
    for bad, kind in (
        ([str(picture)], ValueError),
        ([{"text": "x"}], TypeError),
        (7, TypeError),
        ([], ValueError),
    ):
        with pytest.raises(kind):
            Helper().run_sync(bad)
    assert len(model.requests) == 1


class Named(TypedDict):
    x: int


class Modelled(pydantic.BaseModel):
    x: int


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Spot, '{"x": 1}', Spot(1)),
        (Named, '```json\n{"x": 1}\n```', {"x": 1}),
        (Modelled, '{"x": 1}', Modelled(x=1)),
        (list[int], '{"value": [1]}', [1]),
    ],
)
def test_output_type(model, kind, text, expected):
    model.script = [chat(text)]
    run = Helper(output_type=kind).run_sync("Go")

    assert run.output == expected and run.to_payload()["output"] in ({"x": 1}, [1])
    assert model.requests[0]["response_format"]["json_schema"]["schema"]["type"] == "object"


class Colour(enum.Enum):
    RED = "red"


def test_arguments_arrive_as_their_types_and_a_mismatch_goes_back_to_the_model(model):
    seen = []

    @tool
    async def paint(ctx, at: Spot, colour: Colour, call_id, coats: Annotated[int, pydantic.Field(gt=0)] = 1):
        seen.append((ctx.context, at, colour, coats, call_id))
        return {"at": at}

    good, bad = {"at": {"x": 1}, "colour": "red"}, {"at": {"x": 1}, "colour": "red", "coats": 0}
    model.respond = play(calls(("paint", good), ("paint", bad), ("paint", "")), echo)
    run = Helper(tools=[paint, add]).run_sync("Go", "the context")

    assert seen == [("the context", Spot(1), Colour.RED, 1, "paint_1")]
    done, refused, empty = results(model.requests[-1])
    assert done == '{"at": {"x": 1}}' and refused.startswith("error: ") and "coats" in refused
    assert "at: Field required" in empty and len(run.tool_calls) == 1
    assert list(paint.params_json_schema["properties"]) == ["at", "colour", "coats"]
    assert model.requests[0]["tools"][1]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "description": "The first."},
            "b": {"type": "integer", "default": 1},
        },
        "required": ["a"],
    }
    assert asyncio.run(add.on_invoke_tool(RunContext(), None, '{"a": 4}', "id")) == add(4) == 5


def test_calls_run_together_unless_told_not_to_and_keep_their_order(model):
    meeting, running, most = threading.Barrier(3), [], []

    @tool
    def meet(n: int):
        meeting.wait(60)
        return n

    @tool
    async def alone(n: int):
        running.append(n)
        await asyncio.sleep(0.05)
        most.append(len(running))
        return running.pop()

    model.respond = play(calls(*(("meet", {"n": n}) for n in range(3))), echo)
    assert Helper(tools=[meet]).run_sync("Go").output == "0 | 1 | 2"
    model.respond = play(calls(*(("alone", {"n": n}) for n in range(3))), echo)
    settings = ModelSettings(parallel_tool_calls=False, tool_choice="alone")
    assert Helper(tools=[alone], model_settings=settings).run_sync("Go").output == "0 | 1 | 2"
    assert most == [1, 1, 1]
    assert ["tool_choice" in request for request in model.requests[-2:]] == [True, False]


def test_guardrails_run_in_order_on_what_each_phase_sees(model):
    seen = []

    @guardrail
    def watch(value):
        """Sees everything."""
        seen.append(value)

    @tool(guardrails=[watch])
    def locate(name: str):
        return Spot(len(name))

    model.respond = play(calls(("locate", {"name": "Oslo"})), '{"x": 4}')
    run = Helper(tools=[locate], guardrails=[watch], output_type=Spot).run_sync(["Where?"])

    assert seen == ["Where?", {"name": "Oslo"}, Spot(4), '{"x": 4}']
    lists = [getattr(run, f"{phase}_guardrail_results") for phase in Phase]
    assert [(r.phase, r.tripped, r.output.output_info) for [r] in lists] == [
        (p, False, "Sees everything.") for p in Phase
    ]
    assert ("Tool", "locate", ("Guardrail", "watch"), ("Guardrail", "watch")) in tree(run.trace.walk())[0]


@pytest.mark.parametrize(
    ("phase", "requests", "ran"), list(zip(Phase, (0, 2, 1, 1), (0, 1, 0, 1), strict=True))
)
def test_a_trip_ends_the_run_and_skips_the_rest(model, phase, requests, ran):
    done = []
    always, later = guardrail(lambda value: True), guardrail(done.append)
    listed = [each.output if phase.on_output else each.input for each in (always, later)]
    act = tool(lambda: done.append("act"), name_override="act", guardrails=listed if phase.on_tool else None)
    model.respond = play(calls("act"), "Done.")
    agent = Helper(tools=[act], guardrails=None if phase.on_tool else listed)
    run = agent.run_sync("Go")

    assert (run.status, run.output, agent.history) == ("error", None, [])
    assert run.error.startswith(phase.title) and "tripwire" in run.error
    assert (len(model.requests), done) == (requests, ["act"] * ran)
    assert [result.tripped for result in run.guardrail_results[phase]] == [True]


class Diary(Hooks):
    def __init__(self, lines, prefix=""):
        for event in (name for name in vars(Hooks) if name.startswith("on_")):

            async def note(context, agent, *more, event=event):
                lines.append(f"{prefix}{event[3:]} {agent.name}")

            setattr(self, event, note)


def test_hooks_fire_in_order_for_the_run_and_then_for_the_agent(model):
    lines = []

    class Second(Agent):
        name, instructions, hooks = "second", "Second.", Diary(lines, "own ")

    model.respond = play(calls(("add", {"a": 1}), "transfer_to_second"), **{"Second.": ["Done."]})
    run = Helper(tools=[add], subagents=[Second.handoff]).run_sync("Go", hooks=Diary(lines))

    first = ["agent_start", "llm_start", "llm_end", "tool_start", "tool_end", "handoff"]
    second = [f"{who}{event} second" for event in (*first[:3], "agent_end") for who in ("", "own ")]
    assert run.output == "Done." and lines == [*(f"{e} helper" for e in first), "own handoff helper", *second]


def test_a_broken_hook_is_an_error_run_and_the_default_hooks_log_no_content(model, caplog):
    class Broken(Hooks):
        async def on_llm_end(self, context, agent, response):
            raise LookupError(response.output[0]["content"])

    assert Helper().run_sync("Go", hooks=Broken()).error == "LookupError: Hello."
    assert "Traceback" in caplog.text
    caplog.clear()
    with caplog.at_level(logging.INFO, "papayya"):
        Helper().run_sync("a private matter")
    assert (
        "Agent helper answered" in caplog.text and "private" not in caplog.text and "Hello" not in caplog.text
    )


def test_the_three_ceilings(model):
    model.respond = play(calls(("add", {"a": 1})))
    turns = Helper(tools=[add], max_turns=3).run_sync("Go")
    assert "max turns of 3" in turns.error and turns.usage.requests == 3
    tokens = Helper(tools=[add], max_tokens=2200).run_sync("Go")
    assert "3300 tokens, over its max tokens of 2200" in tokens.error and len(tokens.tool_calls) == 2

    model.respond = play(HANG)
    late = Helper(timeout=1).run_sync("Go")
    assert "timed out" in late.error and [span.type for span in late.trace.errors] == ["agent", "llm"]
    until(lambda: model.closed, "the request to be closed")
    model.respond = play("In time.")
    assert Helper(timeout=60).run_sync("Go", run_id=late.run_id).output == "In time."


def test_a_timeout_interrupts_a_hung_sync_tool():
    forever, scripted = threading.Event(), ScriptedModel(tool_call("hang"))
    hang = tool(lambda: forever.wait(), name_override="hang")
    run = Helper(model=scripted, tools=[hang], timeout=0.5).run_sync("Go")
    forever.set()

    assert run.error.startswith("Agent helper timed out after 0.5 seconds")


UNUSABLE = {
    "is empty": chat(" "),
    "It stopped for 'content_filter'": chat(None, "content_filter"),
    "is empty.": {**chat(), "choices": []},
    "refused to answer. No.": chat(None, refusal="No."),
    "unknown tool, 'subtract'. It has: add": calls("subtract"),
    "unknown tool, ''": chat(None, tool_calls=[{"id": "x"}, 7]),
    "not a JSON object: '[1]'": calls(("add", "[1]")),
    "not a JSON object: '{\"a\":'": calls(("add", '{"a": ')),
    "not a JSON object: '{\"a\": NaN}'": calls(("add", '{"a": NaN}')),
    'not a JSON object: \'{"a":[[[': calls(("add", '{"a":' + "[" * 5000 + "]" * 5000 + "}")),
    "at most 1,000 calls": calls(*[("add", {"a": 1})] * 1001),
    "refused the request (404)": error(404),
    "refused the key (401)": error(401, "Wrong key: a-key-for-the-tests"),
}


@pytest.mark.parametrize("expected", UNUSABLE)
def test_whatever_the_model_sends_the_run_ends_in_a_named_state(model, expected):
    model.script = [UNUSABLE[expected]]
    run = Helper(tools=[add]).run_sync("Go")

    assert run.status == "error" and expected in run.error and len(model.requests) == 1
    assert [span.type for span in run.trace.errors] == ["agent", "llm"]


def test_repeated_and_missing_call_ids_are_replaced(model):
    twice = calls(("add", {"a": 1}, "same"), ("add", '{"a": 9, "a": 2}', "same"))
    model.respond = play(twice, twice, echo)
    agent = Helper(tools=[add])
    run = agent.run_sync("Go")

    ids = [item["tool_call_id"] for item in agent.history if item["role"] == "tool"]
    assert run.output == "2 | 3 | 2 | 3" and ids[0] == "same" and len(set(ids)) == 4
    assert run.tool_calls[1].arguments == '{"a": 2}'
