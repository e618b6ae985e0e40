"""Applies the `observe` policy to a trace."""

import dataclasses
import json
from typing import Any

from papayya._redaction import credentials
from papayya._redaction.policy import Policy
from papayya.tracing.spans import Span, Trace


def redacted(trace: Trace, rules: Policy) -> Trace:
    """A copy of the trace that shows only what the policy allows. Inputs and outputs must be JSON data."""
    return dataclasses.replace(trace, spans=[_span(span, rules) for span in trace.spans])


def _span(span: Span, rules: Policy) -> Span:
    def shown(value: Any, limit: int) -> Any:
        return _truncated(_without_secrets(rules.clean(value)), limit)

    def shown_text(text: str | None) -> Any:
        return text and _truncated(_without_secrets(rules.clean_text(text)), rules.max_output_bytes)

    reason = span.attributes.get("outcome_reason")
    output = span.output if rules.capture_outputs else None
    if span.type not in ("llm", "guardrail"):  # Their outputs are counts and verdicts, never a user's text.
        output = shown(output, rules.max_tool_result_bytes if span.type == "tool" else rules.max_output_bytes)
    return dataclasses.replace(
        span,
        input=shown(span.input, rules.max_input_bytes) if rules.capture_inputs else None,
        output=output,
        error=shown_text(span.error),
        attributes={**span.attributes, "outcome_reason": shown_text(reason)} if reason else span.attributes,
    )


def _without_secrets(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_secrets(part) for key, part in data.items()}
    if isinstance(data, list):
        return [_without_secrets(part) for part in data]
    return credentials.without_secrets(data) if isinstance(data, str) else data


def _truncated(data: Any, limit: int) -> Any:
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    encoded = text.encode(errors="replace")
    if data is None or len(encoded) <= limit:
        return data
    return f"{encoded[:limit].decode(errors='ignore')}… [truncated from {len(encoded):,} bytes]"
