"""Traces: what they hold, what they withhold, and where they go."""

import asyncio
import json
import logging
import uuid

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from provider import calls, echo, play

from papayya import Agent, UserError, db, observe, tool
from papayya.testing import ScriptedModel, offline
from papayya.tracing import ConsoleExporter, DatabaseExporter, OpenTelemetryExporter

SSN = "078-05-1120"


class Kept(list):
    export = list.append


@tool
def file(person: dict):
    return {"saved": [person]}


@tool(retries=1)
def fail(person: dict):
    error = RuntimeError(f"cannot save {person}, ssn={SSN}")
    error.headers = {"retry-after": "0"}
    raise error


@tool(needs_approval=True)
def pay(person: dict | None = None):
    return "paid"


class Clerk(Agent):
    name, model, tools = "clerk", "gpt-4o-mini", [file, fail, pay]


def test_a_trace_stays_whole_across_a_pause_and_a_crash(each_project, model):
    model.respond = play(calls("look"), calls("pay"), calls("crash"), "Done.")
    each_project.write("""
        class Clerk(Agent):
            name, model = "clerk", "gpt-4o-mini"
            tools = [
                tool(lambda: "seen", name_override="look"),
                tool(lambda: "paid", name_override="pay", needs_approval=True),
                tool(lambda: die_once("crash") or "lived", name_override="crash"),
            ]

        if __name__ == "__main__":
            Clerk().run_sync("Go", run_id=ID)
    """)
    each_project.python()
    [paused] = json.loads(each_project.cli("traces", "list", "--json").stdout)
    each_project.client.items.approve(each_project.id)
    each_project.python(expect=-9)
    each_project.worker()
    each_project.wait_until(each_project.id, status="completed")
    [trace] = json.loads(
        each_project.cli("traces", "list", "--agent", "clerk", "--status", "ok", "--json").stdout
    )

    root, *steps = trace["spans"]
    assert [span["name"] for span in steps if span["type"] == "tool"] == ["look", "pay", "crash"]
    assert (len(steps), {span["parent_id"] for span in steps}, root["output"]) == (7, {root["id"]}, "Done.")
    assert trace["id"] == paused["id"] and steps[:3] == paused["spans"][1:]
    assert (paused["metadata"]["status"], trace["metadata"]["status"]) == ("paused", "completed")
    for id in (trace["id"][:8], each_project.id):
        assert "├─ Tool pay" in each_project.cli("traces", "show", id).stdout
    assert "completed" in each_project.cli("traces", "list").stdout
    assert "no trace" in each_project.refusal("traces", "show", "%")


@pytest.mark.parametrize(
    "policy",
    [{"redact": ["SSN"]}, {"redactor": lambda value: json.loads(json.dumps(value).replace(SSN, "x"))}],
    ids=["keys", "redactor"],
)
def test_redaction_reaches_nested_keys_arguments_logs_and_temporal(here, model, caplog, policy):
    caplog.set_level(logging.DEBUG, "papayya")
    person = {"person": {"name": "Ann", "ids": [{"ssn": SSN}]}}
    model.respond = play(
        calls(("file", person), ("fail", person), ("pay", person)), f"```json\n{json.dumps(person)}```"
    )
    with observe.scoped(**policy):
        state = Clerk().run_sync(json.dumps(person)).to_state()
        state.approve(state.pending[0])
        run = Clerk().run_sync(state)

    logs = "\n".join(each.getMessage() for each in caplog.records if each.name.startswith("papayya"))
    stored = asyncio.run(db.traces().get(run.trace.id))
    for shown in (repr(run.trace.spans), repr(stored.spans), logs, here.history(run.run_id)):
        assert "Ann" in shown and SSN not in shown
    assert SSN in run.output and SSN in run.tool_calls[0].output
    assert SSN in here.client.items.get(run.run_id)["output"]


def test_concurrent_tasks_have_policies_of_their_own(here, model):
    model.respond = play(calls(("file", {"person": {"name": "é" * 50}})), echo)
    barrier, first, second = asyncio.Barrier(2), Kept(), Kept()

    async def under(**policy):
        with observe.scoped(max_tool_result_bytes=22), observe.scoped(**policy):
            await barrier.wait()
            run = await Clerk().run("Whisper")
            await barrier.wait()
        return run

    async def both():
        return await asyncio.gather(
            under(capture_inputs=False, exporter=first), under(capture_outputs=False, exporter=[second])
        )

    deaf, mute = asyncio.run(both())
    assert (first, second) == ([deaf.trace], [mute.trace])
    assert {span.input for span in deaf.trace.spans} == {span.output for span in mute.trace.spans} == {None}
    assert deaf.trace.spans[2].output == '{"saved": [{"name": "… [truncated from 125 bytes]'
    assert "Whisper" not in here.history(deaf.run_id) and "saved" in here.history(deaf.run_id)
    assert "Whisper" in here.history(mute.run_id) and "saved" not in here.history(mute.run_id)
    assert asyncio.run(db.traces().get(deaf.trace.id)) is None


def test_the_process_policy_lasts_and_misuse_is_refused(project, model):
    project.write("""
        class Clerk(Agent):
            name, model = "clerk", "gpt-4o-mini"

        papayya.observe(capture_inputs=False), papayya.observe(max_output_bytes=2, capture_inputs=None)
        root = Clerk().run_sync("Hi").trace.spans[0]
        print(root.input, root.output)
    """)
    assert project.python() == "None He… [truncated from 6 bytes]\n"
    with pytest.raises(TypeError, match=r"observe\.scoped"), observe():
        pass
    for wrong in ({"redact": "ssn"}, {"exporter": ConsoleExporter}, {"max_input_bytes": -1}):
        with pytest.raises(UserError, match=next(iter(wrong))):
            observe.scoped(**wrong)


def test_a_broken_exporter_or_redactor_costs_nothing_and_shows_nothing(here, model, caplog, capsys):
    class Broken:
        def export(self, trace):
            raise OSError("no route")

    id = str(uuid.uuid4())
    with observe.scoped(
        exporter=[Broken(), ConsoleExporter(), DatabaseExporter()], redactor=lambda value: 1 / 0
    ):
        run, _ = (Clerk().run_sync("Hi", run_id=id) for _ in range(2))
    assert (run.output, run.trace.spans[0].input) == ("Hello.", "[REDACTED]") and "no route" in caplog.text
    assert capsys.readouterr().out == f"{run.trace}\n"
    assert asyncio.run(db.traces().list(limit=1, agent="Clerk")) == [run.trace]


def test_a_real_opentelemetry_sdk_receives_each_span_once(here, model):
    class Front(Agent):
        name, model, instructions, subagents = "front", "gpt-4o-mini", "front", [Clerk.handoff]

    received, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(received))
    model.respond = play(
        None, calls("pay", ("fail", {"person": {}})), "Done.", front=[calls("transfer_to_clerk")]
    )
    with observe.scoped(exporter=OpenTelemetryExporter(provider)):
        state = Front().run_sync("Go \ud800", session=str(uuid.uuid4())).to_state()
        state.approve(state.pending[0])
        run = Front().run_sync(state)

    sent = received.get_finished_spans()
    named = {span.name: span for span in sent}
    assert len(sent) == len(run.trace.spans) and len({span.context.trace_id for span in sent}) == 1
    assert [span.name for span in sent if span.parent is None] == ["invoke_agent front"]
    assert named["execute_tool pay"].parent.span_id == named["invoke_agent clerk"].context.span_id
    assert named["execute_tool pay"].attributes["gen_ai.tool.call.result"] == "paid"
    assert not named["execute_tool fail"].status.is_ok
    assert sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in sent) == 3000
    expected = {"provider.name": "openai", "operation.name": "chat", "conversation.id": run.trace.session_id}
    assert {name: named["chat gpt-4o-mini"].attributes[f"gen_ai.{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("card=4111 1111 1111 user=ann", "card=[REDACTED] user=ann"),
        ("Order(card= Card(n='4)1', cvc=1), n=2)", "Order(card= [REDACTED], n=2)"),
        (r'got "{\"card\": \"41, 11\", \"n\": 2}"', r'got "{\"card\": [REDACTED], \"n\": 2}"'),
        ("a {'Card': [1, {'b': ']'}], 'discard': 2", "a {'Card': [REDACTED], 'discard': 2"),
    ],
)
def test_keys_are_found_in_text_that_quotes_data(text, shown):
    with offline(ScriptedModel("Hi.")), observe.scoped(redact=["card"]):
        assert Clerk().run_sync(text).trace.spans[0].input == shown
