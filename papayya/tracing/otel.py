"""Sends traces to OpenTelemetry, following its conventions for generative AI."""

import json
from typing import Any

from papayya.errors import UserError
from papayya.models._wire.request_cleanup import without_surrogates
from papayya.tracing.spans import Span, SpanRow, SpanType, Trace

_OPERATIONS: dict[SpanType, str] = {"agent": "invoke_agent", "llm": "chat", "retrieval": "retrieval"}
_OPERATIONS |= {"tool": "execute_tool", "delegate": "execute_tool", "handoff": "execute_tool"}
_NAMED_BY = {
    "invoke_agent": "gen_ai.agent.name",
    "chat": "gen_ai.request.model",
    "embeddings": "gen_ai.request.model",
    "execute_tool": "gen_ai.tool.name",
    "retrieval": "gen_ai.data_source.id",
}
_RENAMED = {
    "call_id": "gen_ai.tool.call.id",
    "provider": "gen_ai.provider.name",
    "response_model": "gen_ai.response.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


class OpenTelemetryExporter:
    """A `TraceExporter` that turns each trace into OpenTelemetry spans, under the current span.

    Example:
        ```python
        papayya.observe(exporter=[DatabaseExporter(), OpenTelemetryExporter()])
        ```

    Args:
        tracer_provider: The `TracerProvider` to make the spans with. The default is the global one.

    Raises:
        UserError: OpenTelemetry is not installed, or `tracer_provider` is not a provider.
    """

    def __init__(self, tracer_provider: Any = None) -> None:
        try:
            from opentelemetry import trace
        except ModuleNotFoundError:
            remedy = "Run `pip install opentelemetry-sdk`."
            raise UserError(f"OpenTelemetryExporter needs its SDK. {remedy}") from None
        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise UserError(f"OpenTelemetryExporter takes a TracerProvider, not {tracer_provider!r}.")
        self._api, self._tracer = trace, trace.get_tracer("papayya", tracer_provider=tracer_provider)

    def export(self, trace: Trace) -> None:
        """Send the trace's spans. A paused run is sent only when it ends, as sent spans cannot change."""
        if trace.metadata.get("status") != "paused":
            first = None
            # A handoff gives several roots, but OpenTelemetry allows one. The rest go under the first.
            for row in trace.walk():
                sent = self._send(trace, row, first, until=None if first else trace.end_time)
                first = first or sent

    def _send(self, trace: Trace, row: SpanRow, parent: Any, until: float | None = None) -> Any:
        span, api = row.span, self._api
        operation = span.attributes.get("operation") or _OPERATIONS.get(span.type)
        sent = self._tracer.start_span(
            without_surrogates(f"{operation or span.type} {span.name}"),
            parent and api.set_span_in_context(parent),
            api.SpanKind.CLIENT if span.type == "llm" else api.SpanKind.INTERNAL,
            _attributes(trace, span, operation),
            start_time=round(span.start_time * 1e9),
        )
        for child in row.children:
            self._send(trace, child, sent)
        if span.status == "error":
            sent.set_status(api.StatusCode.ERROR, without_surrogates(span.error))
        sent.end(round((until or span.end_time or span.start_time) * 1e9))
        return sent


def _attributes(trace: Trace, span: Span, operation: str | None) -> dict[str, Any]:
    own = {name: value for name, value in span.attributes.items() if name != "operation"}
    found = {_RENAMED.get(name, f"papayya.{name}"): value for name, value in own.items()}
    found |= {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": trace.session_id,
        "papayya.trace_id": trace.id,
        "papayya.run_id": trace.metadata.get("run_id"),
        "error.type": "_OTHER" if span.status == "error" else None,
    }
    if operation in _NAMED_BY:
        found[_NAMED_BY[operation]] = span.name
    if reason := found.pop("papayya.stop_reason", None):
        found["gen_ai.response.finish_reasons"] = [reason]
    if operation == "execute_tool":
        found["gen_ai.tool.call.arguments"] = _text(span.input)
        found["gen_ai.tool.call.result"] = _text(span.output)
    elif operation == "invoke_agent":
        found["gen_ai.input.messages"] = _messages(span.input, role="user")
        found["gen_ai.output.messages"] = _messages(span.output, role="assistant", finish_reason="stop")
    elif span.type != "llm":
        found |= {"papayya.input": _text(span.input), "papayya.output": _text(span.output)}
    return {name: without_surrogates(value) for name, value in found.items() if value is not None}


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)


def _messages(value: Any, **about: str) -> str | None:
    return None if value is None else _text([{**about, "parts": [{"type": "text", "content": _text(value)}]}])
