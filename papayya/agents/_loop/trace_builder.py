"""Builds a run's trace, tool calls and guardrail results from its records, so they cover every attempt."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from papayya import _runtime
from papayya._redaction.active_policy import current_policy
from papayya._serialization import digests
from papayya._statuses import Outcome
from papayya._util.display_text import cut
from papayya.agents._json_data import as_data, as_text
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import Journal, key_for
from papayya.agents._loop.step_notes import CallRecord, StepNotes, notes_of, usage_in
from papayya.agents._loop.tool_step import error_text
from papayya.agents.guardrails import GuardrailRecord
from papayya.agents.run_result import RunStatus, ToolCall
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.transcript import conversation_of, requests_of
from papayya.durable.types import TaskEntry
from papayya.models.interface import Usage
from papayya.tracing import exporters
from papayya.tracing.spans import Span, Trace
from papayya.tracing.trace_redaction import redacted

STOPPED = "it was stopped before it finished"


def trace_id(item: str, group: str) -> str:
    """Return the id of a run's trace, which is the same in every attempt."""
    return digests.digest([item, group])


async def export(conversation: Conversation, status: RunStatus, output: Any, error: str | None) -> None:
    """Build the trace as it is now, keep it on the conversation, and send it to the exporters."""
    conversation.trace = trace_of(conversation, status, output, error, time.time())
    is_durable = _runtime.current().services.is_durable
    await exporters.export(conversation.trace, current_policy(), by_default=is_durable)


def trace_of(
    conversation: Conversation, status: RunStatus, output: Any, error: str | None, ended: float
) -> Trace:
    """Return the run's redacted trace. The first agent's span has the input, and the last has the output."""
    journal, agent = conversation.journal, conversation.first_agent
    id, began = trace_id(journal.attempt.id, journal.group), min(journal.opened_at, ended)
    found = _spans_of(journal, id)
    first, last = key_for(journal.group, "agent"), conversation.place[-1][0]
    for span_id, name in ((first, agent.name), (last, conversation.agent.name)):
        found.setdefault(span_id, Span(span_id, id, None, name, "agent", began, ended))
    found[first].input = conversation.items[conversation.start]["content"]
    found[first].start_time = min(found[first].start_time, began)
    found[last].output, found[last].end_time = as_data(output), ended
    _set_error(found[last], error)
    spans = sorted(found.values(), key=lambda span: span.start_time)
    session, name = getattr(conversation.session, "session_id", None), type(agent).__name__
    about = {"run_id": journal.attempt.id, "agent": agent.name, "status": status}
    trace = Trace(id, name, spans[0].start_time, ended, session and str(session), spans, about)
    return redacted(trace, current_policy())


def _spans_of(journal: Journal, trace_id: str) -> dict[str, Span]:
    spans: dict[str, Span] = {}

    def cover(step: StepNotes) -> Span:
        """Create or widen each span that the step lies in, and return the innermost."""
        parent, start, end = None, step.start, step.end
        for id, type, name in step.place:
            span = spans.setdefault(id, Span(id, trace_id, parent, name, type, start, end))
            span.start_time, span.end_time = min(span.start_time, start), max(span.end_time or end, end)
            parent = id
        return span

    for entry in journal.entries:
        _describe(cover(notes_of(entry)), entry)
    for step in journal.unfinished:
        if step.place:
            _set_error(cover(step), STOPPED)
    return spans


def _set_error(span: Span, error: str | None) -> None:
    span.status, span.error = "error" if error else "ok", error


def _describe(span: Span, entry: TaskEntry) -> None:
    """Give a step's span its input, output, attributes and error."""
    if span.type == "agent":  # An internal step has no span of its own.
        return
    notes, raised = notes_of(entry), call_notes(entry).error
    problem = notes.error or notes.problem
    span.attributes = {"step": entry.label, "outcome": entry.outcome_status, "retries": entry.retry_count}
    if entry.outcome_status != Outcome.OK and not raised:
        span.attributes["outcome_reason"] = entry.outcome_reason
    if span.type == "llm":
        span.output = {"usage": dataclasses.asdict(usage := usage_in(entry))}
        if messages := conversation_of(requests := requests_of(entry)):
            span.output |= {"reply": messages.pop()["text"]} if messages[-1]["role"] == "assistant" else {}
            # A tool's own span has its whole result.
            span.input = [{**m, "text": cut(m["text"], 500)} if m["role"] == "tool" else m for m in messages]
        span.attributes.update(_given(operation=notes.operation, provider=notes.provider))
        if requests and requests[-1]["model"] not in (None, span.name):  # A fallback was asked.
            span.attributes["request_model"] = requests[-1]["model"]
        span.attributes["response_model"] = entry.llm_model
        span.attributes.update(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
        span.attributes.update(_token_details(usage))
        span.attributes.update(cost_usd=entry.cost_usd, stop_reason=entry.llm_stop_reason)
    elif verdict := notes.guardrail:
        span.output = {"tripped": verdict["tripped"]}
        span.attributes["phase"] = verdict["phase"]
        problem = entry.outcome_reason if verdict["tripped"] else None
    elif span.type in ("retrieval", "custom"):
        span.input, span.output = notes.query, entry.result
    elif call := notes.call:
        span.input, span.output = call["arguments"], _output_of(entry)
        span.attributes.update(
            _given(verdict=notes.verdict, by=notes.by, target=notes.to), call_id=call["id"]
        )
    if raised:
        span.attributes["error_type"] = raised["classes"][0].removeprefix("builtins:").replace(":", ".")
    _set_error(span, entry.outcome_reason if raised else problem)


def _token_details(usage: Usage) -> dict[str, int]:
    """The counts of cached and reasoning tokens that are not zero."""
    counts = {
        "cache_read_tokens": usage.input_tokens_details.cached_tokens,
        "cache_write_tokens": usage.input_tokens_details.cache_write_tokens,
        "reasoning_tokens": usage.output_tokens_details.reasoning_tokens,
    }
    return {name: count for name, count in counts.items() if count}


def _given(**attributes: str | None) -> dict[str, str]:
    return {name: str(value) for name, value in attributes.items() if value is not None}


def _output_of(entry: TaskEntry) -> str:
    return error_text(entry) if call_notes(entry).error else as_text(entry.result)


def tool_calls_of(entries: Sequence[TaskEntry]) -> tuple[ToolCall, ...]:
    """Return the calls that ran, in the order that the model asked for them, with a delegate's nested."""
    by_caller: dict[str | None, dict[str, tuple[CallRecord, TaskEntry]]] = collections.defaultdict(dict)
    for entry in entries:
        notes = notes_of(entry)
        if notes.call and not notes.skipped and notes.to is None:
            callers = [id for id, type, _ in notes.place[:-1] if type == "delegate"]
            by_caller[callers[-1] if callers else None][notes.key] = notes.call, entry

    def calls_of(caller: str | None) -> tuple[ToolCall, ...]:
        return tuple(
            ToolCall(notes.place[-1][2], call["arguments"], _output_of(entry), calls_of(notes.key))
            for call, entry in sorted(by_caller[caller].values(), key=lambda pair: pair[0]["order"])
            for notes in [notes_of(entry)]
        )

    return calls_of(None)


def guardrail_records_of(entries: Sequence[TaskEntry]) -> list[GuardrailRecord]:
    """Return each guardrail's verdict. One that was run again counts once, with its latest verdict."""
    return list({notes.key: notes.guardrail for notes in map(notes_of, entries) if notes.guardrail}.values())
