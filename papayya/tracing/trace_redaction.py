"""Applies the `observe` policy to a trace."""

import dataclasses
import json
from typing import Any

from papayya._redaction import credentials
from papayya._redaction.policy import Policy
from papayya._util.display_text import cut_bytes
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
    # A guardrail's output is a verdict. A model call's messages were redacted when they were recorded.
    if span.type not in ("llm", "guardrail"):
        output = shown(output, rules.max_tool_result_bytes if span.type == "tool" else rules.max_output_bytes)
    input = span.input if rules.capture_inputs else None
    return dataclasses.replace(
        span,
        input=input if span.type == "llm" else shown(input, rules.max_input_bytes),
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
    shortened = cut_bytes(text, limit)
    return data if data is None or shortened is text else shortened
