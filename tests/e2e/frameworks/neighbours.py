"""Captures requests beside OpenTelemetry, through `httpx`, Gemini's SDK, and libraries that wrap errors."""

import json

import httpx
import instructor
import openai
import pydantic
from google import genai
from instructor.core import InstructorRetryException
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from papayya.durable import DurableRunConfig, Item

MESSAGES = [{"role": "user", "content": "Hi"}]
GEMINI = {
    "modelVersion": "gemini-2.5-flash",
    "candidates": [{"content": {"role": "model", "parts": [{"text": "Hello."}]}, "finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100},
}


class Ticket(pydantic.BaseModel):
    order: int


def gemini_server(request):
    if "stream" in request.url.path:
        return httpx.Response(200, content=f"data: {json.dumps(GEMINI)}\r\n\r\n".encode())
    return httpx.Response(200, json=GEMINI)


def extract():
    client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode.JSON)
    return client.chat.completions.create(model="gpt-5.5", messages=list(MESSAGES), response_model=Ticket)


spans, tracing = InMemorySpanExporter(), TracerProvider()
tracing.add_span_processor(SimpleSpanProcessor(spans))
mock = {"client_args": {"transport": httpx.MockTransport(gemini_server)}}
gemini = genai.Client(api_key="none", http_options=mock)

with Item(DurableRunConfig("job", pause_after_degraded=0)) as item:
    # It is instrumented after papayya has hooked it, and then no longer.
    HTTPXClientInstrumentor().instrument(tracer_provider=tracing)
    traced = openai.OpenAI(http_client=httpx.Client())
    traced.chat.completions.create(model="gpt-5.5", messages=MESSAGES)
    list(traced.chat.completions.create(model="gpt-5.5", messages=MESSAGES, stream=True))
    HTTPXClientInstrumentor().uninstrument()
    traced.chat.completions.create(model="gpt-5.5", messages=MESSAGES)
    said = [gemini.models.generate_content(model="gemini-2.5-flash", contents="Hi").text]
    said += [
        each.text for each in gemini.models.generate_content_stream(model="gemini-2.5-flash", contents="Hi")
    ]
    try:
        item.llm_step("extract", extract)()
    except InstructorRetryException:
        steps = [[step.label, step.cost_usd, step.retry_count] for step in item.complete().tasks]
print(json.dumps({"spans": len(spans.get_finished_spans()), "said": said, "steps": steps}))
