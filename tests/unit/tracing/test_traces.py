"""The `observe` options, and the export to OpenTelemetry."""

import asyncio
import uuid

import pytest
from filing_agent import Clerk
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from provider import calls, play

from papayya import Agent, UserError, _runtime, observe, tool
from papayya.testing import ScriptedModel, offline, tool_call
from papayya.tracing import ConsoleExporter, OpenTelemetryExporter


@offline()
def test_a_real_opentelemetry_sdk_receives_each_span_once(model):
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


def test_the_process_policy_lasts_and_none_keeps_an_option():
    with _runtime.use(_runtime.Runtime()), offline(ScriptedModel("Hello.")):
        observe(capture_inputs=False)
        observe(max_output_bytes=2, capture_inputs=None)
        root = Clerk().run_sync("Hi").trace.spans[0]
    assert (root.input, root.output) == (None, "He… [truncated from 6 bytes]")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("redact", "ssn"),
        ("redact", [""]),
        ("redactor", asyncio.sleep),
        ("exporter", ConsoleExporter),
        ("max_input_bytes", -1),
        ("max_output_bytes", True),
        ("capture_inputs", "no"),
    ],
)
def test_a_wrong_option_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=name):
        observe.scoped(**{name: value})


def test_misuse_is_refused():
    with pytest.raises(TypeError, match=r"observe\.scoped"), observe():
        pass
    with pytest.raises(TypeError, match="no option 'redacted'"):
        observe(redacted=["ssn"])


@offline()
def test_a_tool_keeps_a_name_that_looks_like_a_handoffs():
    @tool
    def transfer_to_savings():
        return "Done."

    class Banker(Agent):
        name, tools = "banker", [transfer_to_savings]

    run = Banker(model=ScriptedModel(tool_call("transfer_to_savings"), "Done.")).run_sync("Save")
    assert "transfer_to_savings" in str(run.trace)
