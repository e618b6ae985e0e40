"""The trace that every `Run` carries."""

from papayya.tracing.traces import Span, SpanRow, SpanStatus, SpanType, Trace

__all__ = ["Span", "SpanRow", "SpanStatus", "SpanType", "Trace"]
