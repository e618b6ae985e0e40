"""Sends traces to OpenTelemetry, following its conventions for generative AI."""

import os
from typing import Any

from papayya.errors import UserError
from papayya.models._wire.request_cleanup import without_surrogates
from papayya.tracing import genai_attributes
from papayya.tracing.spans import Span, SpanRow, Trace

_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT"
_OLDER_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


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
            from opentelemetry.util import types
        except ModuleNotFoundError:
            remedy = "Run `pip install opentelemetry-sdk`."
            raise UserError(f"OpenTelemetryExporter needs its SDK. {remedy}") from None
        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise UserError(f"OpenTelemetryExporter takes a TracerProvider, not {tracer_provider!r}.")
        self._api, self._tracer = trace, trace.get_tracer("papayya", tracer_provider=tracer_provider)
        # Before version 1.45, the SDK drops a span's attribute if its value holds a dict.
        self._takes_structures = types.AttributeValue == types.AnyValue

    def export(self, trace: Trace) -> None:
        """Send the trace's spans. A paused run is sent only when it ends, as sent spans cannot change."""
        if trace.metadata.get("status") != "paused":
            first = None
            # A handoff gives several roots, but OpenTelemetry allows one. The rest go under the first.
            for row in trace.walk():
                sent = self._send(trace, row, row.span.name, first, until=None if first else trace.end_time)
                first = first or sent

    def _send(self, trace: Trace, row: SpanRow, agent: str, parent: Any, until: float | None = None) -> Any:
        span, api = row.span, self._api
        agent = span.name if span.type == "agent" else agent
        name, attributes = genai_attributes.describe(trace, row, agent)
        sent = self._tracer.start_span(
            without_surrogates(name),
            parent and api.set_span_in_context(parent),
            api.SpanKind.CLIENT if span.type == "llm" else api.SpanKind.INTERNAL,
            without_surrogates(attributes | self._content(span)),
            start_time=round(span.start_time * 1e9),
        )
        for child in row.children:
            self._send(trace, child, agent, sent)
        if span.status == "error":
            sent.set_status(api.StatusCode.ERROR, without_surrogates(span.error))
        sent.end(round((until or span.end_time or span.start_time) * 1e9))
        return sent

    def _content(self, span: Span) -> dict[str, Any]:
        older = os.environ.get(_OLDER_CAPTURE_CONTENT, "").upper().replace("TRUE", "SPAN_ONLY")
        if (os.environ.get(_CAPTURE_CONTENT) or older or "SPAN_ONLY").upper() not in (
            "SPAN_ONLY",
            "SPAN_AND_EVENT",
        ):
            return {}
        content = genai_attributes.content_of(span)
        if self._takes_structures:
            return content
        return {name: genai_attributes.as_text(value) for name, value in content.items()}
