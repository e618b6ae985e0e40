"""The names and attributes that OpenTelemetry's SDK receives."""

import json

import pytest
from filing_agent import Clerk
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util import types
from provider import calls, chat, error, play

from papayya import Agent, Knowledge, Memory, observe
from papayya.testing import ScriptedModel, offline
from papayya.tracing import OpenTelemetryExporter

pytestmark = pytest.mark.usefixtures("model")


def spans_of(agent, text="Hello", **options):
    """Run the agent inside a span named `request`, and return the spans by name."""
    received, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(received))
    request = provider.get_tracer("shop").start_as_current_span("request")
    with observe.scoped(exporter=OpenTelemetryExporter(provider), **options), request:
        agent.run_sync(text)
    return {span.name: span for span in received.get_finished_spans()}


def gen_ai(span):
    attributes = json.loads(span.to_json())["attributes"]
    return {name[7:]: value for name, value in attributes.items() if name.startswith("gen_ai.")}


def message(role, text):
    return [{"role": role, "parts": [{"type": "text", "content": text}]}]


@offline()
def test_an_agent_its_model_and_its_tools(model):
    answer = chat("Filed.", cached=600)
    answer["usage"]["completion_tokens_details"] = {"reasoning_tokens": 40}
    model.respond = play(
        calls(("file", {"person": {"age": 7, "id": 2**70}}), ("fail", {"person": {}})), answer
    )

    spans = spans_of(Clerk())

    assert spans["invoke_agent clerk"].parent.span_id == spans["request"].context.span_id
    assert gen_ai(spans["invoke_agent clerk"]) == {
        "operation.name": "invoke_agent",
        "agent.name": "clerk",
        "input.messages": message("user", "Hello"),
        "output.messages": message("assistant", "Filed."),
    }
    assert gen_ai(spans["chat gpt-4o-mini"]) == {
        "operation.name": "chat",
        "provider.name": "openai",
        "request.model": "gpt-4o-mini",
        "response.model": "gpt-4o-mini",
        "response.finish_reasons": ["stop"],
        "usage.input_tokens": 1000,
        "usage.output_tokens": 100,
        "usage.cache_read.input_tokens": 600,
        "usage.reasoning.output_tokens": 40,
    }
    assert spans["chat gpt-4o-mini"].attributes["papayya.cost_usd"] == pytest.approx(0.000165)
    tool, person = gen_ai(spans["execute_tool file"]), {"age": 7, "id": str(2**70)}
    assert tool.pop("tool.call.id") and tool == {
        "operation.name": "execute_tool",
        "agent.name": "clerk",
        "tool.name": "file",
        "tool.type": "function",
        "tool.call.arguments": {"person": person},
        "tool.call.result": {"saved": [person]},
    }
    failed = spans["execute_tool fail"].attributes
    assert failed["error.type"] == "RuntimeError" and "gen_ai.tool.call.result" not in failed


@offline()
@pytest.mark.parametrize(
    ("subagent", "tool", "mode"),
    [(Clerk.handoff, "transfer_to_clerk", "pass_control"), (Clerk.delegate, "clerk", "return_to_caller")],
)
def test_a_transfer_names_its_target(model, subagent, tool, mode):
    class Front(Agent):
        name, model, instructions, subagents = "front", "gpt-4o-mini", "front", [subagent]

    model.respond = play("Done.", front=[calls((tool, {"input": "Go"})), "Done."])
    found = gen_ai(spans_of(Front())[f"execute_tool {tool} clerk"])
    assert [found[name] for name in ("agent.name", "transfer.mode", "transfer.target.name")] == [
        *("front", mode, "clerk")
    ]


@offline()
def test_a_model_call_names_the_provider_and_the_model_that_it_went_to(model, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "key")
    monkeypatch.setenv("GEMINI_BASE_URL", model.url)
    model.respond = lambda request: error(404) if request["model"] == "gpt-4o-mini" else chat()

    found = gen_ai(spans_of(Clerk(model=["gpt-4o-mini", "gemini-2.5-flash"]))["chat gemini-2.5-flash"])
    assert (found["provider.name"], found["request.model"]) == ("gcp.gemini", "gemini-2.5-flash")

    refused = spans_of(Clerk())["chat gpt-4o-mini"]
    assert gen_ai(refused)["response.finish_reasons"] == ["error"]
    assert refused.attributes["error.type"] == "papayya.errors.ModelBehaviorError"

    [own] = [span for name, span in spans_of(Clerk(model=ScriptedModel("Hi."))).items() if "chat" in name]
    assert gen_ai(own)["provider.name"] == "unknown"


@offline()
def test_memory_and_knowledge(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PAPAYYA_HOME", str(tmp_path / "home"))
    (tmp_path / "tea.txt").write_text("Tea costs two dollars.")
    model.respond = lambda request: chat('["Likes tea"]')
    agent = Clerk(memory=Memory(), knowledge=Knowledge(tmp_path))

    assert gen_ai(spans_of(agent, "Likes tea")["upsert_memory"])["memory.records"] == [
        {"content": "Likes tea"}
    ]
    spans = spans_of(agent, "Likes tea")

    assert gen_ai(spans["search_memory"]) == {
        "operation.name": "search_memory",
        "data_source.id": "memory",
        "memory.query.text": "Likes tea",
        "memory.record.count": 1,
        "memory.records": [{"content": "Likes tea"}],
    }
    assert gen_ai(spans["retrieval knowledge"])["retrieval.query.text"] == "Likes tea"
    assert spans["retrieval knowledge"].attributes["papayya.input"] == "Likes tea"
    for name in ("embeddings text-embedding-3-small", "chat gpt-4o-mini"):  # The last chat is the extraction.
        assert gen_ai(spans[name])["provider.name"] == "openai"


@offline()
@pytest.mark.parametrize(("setting", "is_sent"), [("NO_CONTENT", False), ("no", False), ("span_only", True)])
def test_the_conventions_variable_keeps_content_out(model, monkeypatch, setting, is_sent):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT", setting)
    model.respond = play(calls(("file", {"person": {"name": "marker"}})), "Filed marker.")
    assert any("marker" in span.to_json() for span in spans_of(Clerk(), "I am marker").values()) == is_sent


@offline()
@pytest.mark.parametrize("is_sent", [False, True])
def test_the_older_variable_is_obeyed_too(monkeypatch, is_sent):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", str(is_sent).lower())
    spans = spans_of(Clerk(model=ScriptedModel("Hi.")), "I am marker")
    assert any("marker" in span.to_json() for span in spans.values()) == is_sent


@offline(ScriptedModel("Hi."))
def test_an_sdk_without_structured_attributes_gets_json_text(monkeypatch):
    monkeypatch.setattr(types, "AttributeValue", str | bool | int | float)
    sent = gen_ai(spans_of(Clerk())["invoke_agent clerk"])["input.messages"]
    assert json.loads(sent) == message("user", "Hello")
