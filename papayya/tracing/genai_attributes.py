"""Names a span and its attributes as version 0.1.0 of OpenTelemetry's GenAI conventions does."""

import contextlib
import json
from typing import Any

from papayya.tracing.spans import Span, SpanRow, SpanType, Trace

_OPERATIONS: dict[SpanType, str] = {"agent": "invoke_agent", "llm": "chat", "retrieval": "retrieval"}
_OPERATIONS |= {"tool": "execute_tool", "delegate": "execute_tool", "handoff": "execute_tool"}
_MEMORY_OPERATIONS = {("retrieval", "memory"): "search_memory", ("custom", "remember"): "upsert_memory"}
_TRANSFER_MODES = {"handoff": "pass_control", "delegate": "return_to_caller"}
_PROVIDERS = {"google": "gcp.gemini"}
_RENAMED = {
    "call_id": "gen_ai.tool.call.id",
    "target": "gen_ai.transfer.target.name",
    "provider": "gen_ai.provider.name",
    "request_model": "gen_ai.request.model",
    "response_model": "gen_ai.response.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_write.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "error_type": "error.type",
    "operation": "gen_ai.operation.name",
}


def describe(trace: Trace, row: SpanRow, agent: str) -> tuple[str, dict[str, Any]]:
    """A span's name, and those of its attributes that are not content. `agent` is the one that it lies in."""
    span = row.span
    operation, failed = _operation_of(span), span.status == "error"
    found = {_RENAMED.get(name, f"papayya.{name}"): value for name, value in span.attributes.items()}
    found |= {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": trace.session_id,
        "papayya.trace_id": trace.id,
        "papayya.run_id": trace.metadata.get("run_id"),
        "error.type": found.get("error.type", "_OTHER") if failed else None,
    }
    subject: list[str | None] = [span.name]
    if span.type == "agent":
        found["gen_ai.agent.name"] = agent
    elif span.type == "llm":
        subject = [found.setdefault("gen_ai.request.model", span.name)]
        provider = found.get("gen_ai.provider.name", "unknown")
        found["gen_ai.provider.name"] = _PROVIDERS.get(provider, provider)
        reason = found.pop("papayya.stop_reason", None) or ("error" if failed else None)
        found["gen_ai.response.finish_reasons"] = [reason] if reason and operation == "chat" else None
    elif operation == "execute_tool":
        found |= {"gen_ai.agent.name": agent, "gen_ai.tool.name": span.name, "gen_ai.tool.type": "function"}
        found["gen_ai.transfer.mode"] = _TRANSFER_MODES.get(span.type)
        delegate = next((child.span.name for child in row.children if child.span.type == "agent"), None)
        if span.type in _TRANSFER_MODES:
            subject.append(found.setdefault("gen_ai.transfer.target.name", delegate))
    if span.type == "retrieval":
        found["gen_ai.data_source.id"] = span.name
    if operation in _MEMORY_OPERATIONS.values():
        subject = []
        found["gen_ai.memory.record.count"] = len(span.output) if isinstance(span.output, list) else None
    return " ".join(filter(None, [operation or span.type, *subject])), _given(found)


def content_of(span: Span) -> dict[str, Any]:
    """The attributes that hold a span's input and output."""
    operation, input, output = _operation_of(span), span.input, span.output
    if span.type == "llm":  # Its record has only the messages that are new, so it is not the whole request.
        return {}
    if span.type == "agent":
        sent, received = _messages("user", input), _messages("assistant", output)
        return _given({"gen_ai.input.messages": sent, "gen_ai.output.messages": received})
    if operation == "execute_tool":
        result = _parsed(output) if span.status == "ok" else None
        return _given({"gen_ai.tool.call.arguments": _parsed(input), "gen_ai.tool.call.result": result})
    found: dict[str, Any] = {"papayya.input": as_text(input), "papayya.output": as_text(output)}
    if operation == "retrieval":
        found["gen_ai.retrieval.query.text"] = as_text(input)
    elif operation in _MEMORY_OPERATIONS.values():
        found["gen_ai.memory.query.text"] = as_text(input)
        if isinstance(output, list):  # A search returns its matches as the lines of a bulleted list.
            bullet = "- " if operation == "search_memory" else ""
            found["gen_ai.memory.records"] = [{"content": str(each).removeprefix(bullet)} for each in output]
    return _given(found)


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)


def _operation_of(span: Span) -> str | None:
    usual = _MEMORY_OPERATIONS.get((span.type, span.name)) or _OPERATIONS.get(span.type)
    return span.attributes.get("operation") or usual


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _messages(role: str, value: Any) -> list[dict[str, Any]] | None:
    return None if value is None else [{"role": role, "parts": [{"type": "text", "content": as_text(value)}]}]


def _parsed(value: Any) -> Any:
    """The object or the list that a text holds as JSON. Any other text stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.startswith(("{", "[")):
            return json.loads(value, parse_int=_integer)
    return value


def _integer(digits: str) -> int | str:
    """OpenTelemetry's integers have 64 bits, so a larger one stays text."""
    return int(digits) if int(digits).bit_length() < 64 else digits
