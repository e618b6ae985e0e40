"""The trace that every `Run` carries, what it may show, and where it goes."""

from papayya.tracing.config import observe
from papayya.tracing.exporters import ConsoleExporter, DatabaseExporter, TraceExporter
from papayya.tracing.otel import OpenTelemetryExporter
from papayya.tracing.spans import Span, SpanRow, SpanStatus, SpanType, Trace
from papayya.tracing.trace_store import TraceStore

__all__ = [
    "ConsoleExporter",
    "DatabaseExporter",
    "OpenTelemetryExporter",
    "Span",
    "SpanRow",
    "SpanStatus",
    "SpanType",
    "Trace",
    "TraceExporter",
    "TraceStore",
    "observe",
]
