"""A run in the caller's process: messages, history, tools, guardrails, hooks and ceilings."""

import asyncio
import enum
import json
import logging
import threading
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pydantic
import pytest
from provider import HANG, calls, chat, echo, error, play, results
from servers import until

import papayya
from papayya import Agent, Hooks, ModelSettings, Phase, RunContext, UserError, content, guardrail, tool

pytestmark = pytest.mark.usefixtures("here")

AT_ONCE = {"retry-after-ms": "1"}


class Helper(Agent):
    name = "helper"
    instructions = "Help."


@tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def tree(rows):
    return [(row.label, row.name, *tree(row.children)) for row in rows]


def test_a_run_is_a_priced_item_with_a_trace(model, here):
    model.respond = play(calls(("add", {"a": 2, "b": 3})), "It is 5.")
    run = Helper(tools=[add]).run_sync("2 + 3?", item_id="sum", partition_key="acme")

    assert (run.status, run.output, run.error) == ("completed", "It is 5.", None)
    assert (run.usage.requests, run.usage.input_tokens, run.usage.total_tokens) == (2, 2000, 2200)
    assert [(c.name, c.arguments, c.output) for c in run.tool_calls] == [("add", '{"a": 2, "b": 3}', "5")]
    llm = ("LLM", "gpt-5.4-nano")
    assert tree(run.trace.walk()) == [("Agent", "helper", llm, ("Tool", "add"), llm)]
    assert (run.trace.name, run.trace.status) == ("Helper", "ok") and "1100 tokens" in str(run.trace)
    assert json.loads(json.dumps(run.to_payload())) == {
        "run_id": run.run_id,
        "status": "completed",
        "output": "It is 5.",
        "error": None,
        "trace_id": run.trace.id,
        "usage": {"input_tokens": 2000, "output_tokens": 200, "total_tokens": 2200, "requests": 2},
        "interruptions": [],
        "state": None,
    }
    with pytest.raises(UserError, match="Only a paused run"):
        run.to_state()
    record = here.client.items.get(run.run_id)
    assert (record["agent"], record["item_id"], record["partition_key"]) == ("helper", "sum", "acme")
    assert (record["outcome"], record["output"], record["tokens"]) == ("ok", "It is 5.", 2200)
    assert record["cost_usd"] == pytest.approx(2 * 0.00021)
    events = here.handle(run.run_id, lambda handle: handle.fetch_history()).events
    scheduled = [event.activity_task_scheduled_event_attributes.activity_type.name for event in events]
    assert [name for name in scheduled if name in ("model", "add")] == ["model", "add", "model"]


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


def test_a_run_id_gives_the_same_result_and_counts_it_once(model, here):
    model.respond = play(calls(("add", {"a": 1})), echo)
    agent, id = Helper(tools=[add]), f"again-{model.server_port}"
    first, second = agent.run_sync("Go", run_id=id), agent.run_sync("Go", run_id=id)

    assert first.output == second.output == "2" and len(model.requests) == 2
    assert (first.trace.id, first.tool_calls, first.usage) == (
        second.trace.id,
        second.tool_calls,
        second.usage,
    )
    assert (len(agent.history), agent.usage.requests) == (4, 2)
    with pytest.raises(papayya.OperatorError, match="different input"):
        agent.run_sync("Something else", run_id=id)
    assert agent.run_sync("It is free again").status == "completed"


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


@dataclass
class Spot:
    x: int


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


def test_an_answer_that_does_not_fit_fails_and_is_asked_for_again(model, here):
    model.script = [chat('{"x": "many"}'), chat('{"x": 2}')]
    failed = Helper(output_type=Spot).run_sync("Go")

    assert failed.status == "error" and "does not fit output_type Spot: x:" in failed.error
    assert here.client.items.get(failed.run_id)["status"] == "failed"
    again = Helper(output_type=Spot).run_sync("Go", run_id=failed.run_id)
    assert (again.output, again.usage.requests) == (Spot(2), 2)
    assert here.client.items.get(failed.run_id)["outcome"] == "ok"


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


def test_a_tools_failure_is_its_result_and_marks_the_item(model, here):
    attempts = []

    @tool(retries=1)
    def flaky():
        attempts.append(papayya.idempotency_key())
        if len(attempts) == 1:
            raise ConnectionError("reset")
        return "fine"

    @tool
    def broken():
        raise KeyError("no such order")

    @tool(timeout=0.1)
    async def stuck():
        await asyncio.Event().wait()

    model.respond = play(calls("flaky", "broken", "stuck"), echo)
    run = Helper(tools=[flaky, broken, stuck]).run_sync("Go")

    assert run.output == "fine | error: 'no such order' | error: Step 'stuck' timed out after 0.1 seconds."
    assert attempts[0] == attempts[1] and sorted(span.name for span in run.trace.errors) == [
        "broken",
        "stuck",
    ]
    record = here.client.items.get(run.run_id)
    assert record["status"] == "completed" and record["outcome"] != "ok"


def test_an_empty_result_is_degraded_unless_the_tool_has_none_to_give(model, here):
    @tool
    def send(): ...

    @tool
    def search() -> list:
        return []

    model.respond = play(calls("send", "search"), "Done.")
    run = Helper(tools=[send, search]).run_sync("Go")

    outcomes = {step["label"]: step["outcome_reason"] for step in here.client.items.steps(run.run_id)}
    assert (outcomes["send"], outcomes["search"]) == (None, "empty_sequence")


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


def test_a_tool_may_have_steps_and_agents_of_its_own(model, here):
    @tool
    def research(topic: str):
        found = papayya.step(lambda: f"notes on {topic}", label="fetch")()
        return Helper(name="writer", instructions="Write.").run_sync(found).output

    model.respond = play(calls(("research", {"topic": "owls"})), echo, **{"Write.": ["An essay."]})
    run = Helper(tools=[research]).run_sync("Go")

    labels = [step["label"] for step in here.client.items.steps(run.run_id)]
    assert run.output == "An essay." and labels == [
        "model",
        "research/fetch",
        "research/model",
        "research/papayya.answer",
        "research",
        "model#2",
        "papayya.answer",
    ]


def test_a_3_mb_result_just_works(model, here):
    @tool
    def dump():
        return "x" * 3_000_000

    model.respond = play(calls("dump"), lambda request: str(len(results(request)[0])))
    run = Helper(tools=[dump]).run_sync("Go")

    assert run.output == "3000000" and len(run.tool_calls[0].output) == 3_000_000
    history = here.handle(run.run_id, lambda handle: handle.fetch_history())
    assert sum(event.ByteSize() for event in history.events) < 30_000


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


@pytest.mark.parametrize("crashes", [False, True])
def test_nothing_runs_beside_a_slow_input_guardrail(model, here, crashes):
    @guardrail
    async def slow(text):
        await asyncio.sleep(1)
        return 1 / 0 if crashes else True

    model.respond = play(calls(("add", {"a": 1})), "Done.")
    run = Helper(tools=[add], guardrails=[slow.input]).run_sync("Go")

    assert ("ZeroDivisionError: division by zero" if crashes else "tripwire") in run.error
    assert model.requests == [] and [step["label"] for step in here.client.items.steps(run.run_id)] == [
        "slow"
    ]
    assert here.client.items.get(run.run_id)["status"] == "failed"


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
    late = Helper(timeout=3).run_sync("Go")
    assert "timed out" in late.error and [span.type for span in late.trace.errors] == ["agent", "llm"]
    until(lambda: model.closed, "the request to be closed")
    model.respond = play("In time.")
    assert Helper(timeout=60).run_sync("Go", run_id=late.run_id).output == "In time."


def test_a_timeout_interrupts_a_hung_sync_tool(model):
    forever = threading.Event()
    model.respond = play(calls("hang"))
    run = Helper(tools=[tool(lambda: forever.wait(), name_override="hang")], timeout=3).run_sync("Go")
    forever.set()

    assert run.error.startswith("Agent helper timed out after 3 seconds")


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
def test_whatever_the_model_sends_the_run_ends_in_a_named_state(model, here, expected):
    model.script = [UNUSABLE[expected]]
    run = Helper(tools=[add]).run_sync("Go")

    assert run.status == "error" and expected in run.error and len(model.requests) == 1
    assert [span.type for span in run.trace.errors] == ["agent", "llm"]
    record = here.client.items.get(run.run_id)
    assert (record["status"], record["tokens"]) == ("failed", run.usage.total_tokens)


def test_a_key_that_the_provider_quotes_is_stored_nowhere(model, here):
    model.script = [error(401, "Wrong key: a-key-for-the-tests")]
    run = Helper().run_sync("Go")

    stored = [
        run.error,
        str(run.trace),
        here.client.items.get(run.run_id),
        here.client.items.steps(run.run_id),
    ]
    assert "a-key-for" not in str(stored) + here.history(run.run_id) and "Wrong key" in run.error


def test_retries_a_missing_key_and_no_credit(model, here, monkeypatch):
    model.script = [error(503, headers=AT_ONCE)]
    assert "is unavailable" in Helper().run_sync("Go").error and len(model.requests) == 3
    run = Helper(model_settings=ModelSettings(max_retries=0)).run_sync("Go")
    assert (
        len(model.requests) == 4 and here.client.items.get(run.run_id)["error_code"] == "provider_overloaded"
    )

    model.script = [error(429, code="insufficient_quota")]
    with pytest.raises(papayya.CreditExhausted):
        Helper().run_sync("Go")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "Set OPENAI_API_KEY" in Helper().run_sync("Go").error and len(model.requests) == 5
    for name in ("LLAMA_API_KEY", "LLAMA_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    assert "use 'openai:llama3' with OPENAI_BASE_URL" in Helper(model="llama3").run_sync("Go").error


def test_repeated_and_missing_call_ids_are_replaced(model):
    twice = calls(("add", {"a": 1}, "same"), ("add", '{"a": 9, "a": 2}', "same"))
    model.respond = play(twice, twice, echo)
    agent = Helper(tools=[add])
    run = agent.run_sync("Go")

    ids = [item["tool_call_id"] for item in agent.history if item["role"] == "tool"]
    assert run.output == "2 | 3 | 2 | 3" and ids[0] == "same" and len(set(ids)) == 4
    assert run.tool_calls[1].arguments == '{"a": 2}'


def test_a_budget_pauses_the_run_and_can_be_raised(model, here):
    model.respond = play(*[calls(("add", {"a": 1}))] * 3, "Done.")
    with pytest.raises(papayya.WorkloadPaused, match="budget") as paused:
        Helper(tools=[add], budget_usd=0.0004).run_sync("Go")

    assert len(model.requests) == 2
    here.client.items.resume(paused.value.run_id, budget_usd=1)
    run = Helper(tools=[add], budget_usd=0.0004).run_sync("Go", run_id=paused.value.run_id)
    assert run.output == "Done." and len(model.requests) == run.usage.requests == 4


def test_a_model_of_ones_own(here):
    class Parrot:
        async def get_response(self, request):
            said = {"role": "assistant", "content": request.messages[-1]["content"]}
            return papayya.ModelResponse([said], papayya.Usage(1, 3, 4, 7))

    run = Helper(model=Parrot()).run_sync("NUL \0 and half \ud83d")

    assert (run.output, run.usage.total_tokens) == ("NUL \0 and half \ud83d", 7)
    assert tree(run.trace.walk()) == [("Agent", "helper", ("LLM", "Parrot"))]
    assert here.client.items.get(run.run_id)["output"] == run.output
