"""Reads a run's trace, tool calls and guardrail results from its records, so that all its drives show."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from papayya import _runtime
from papayya._redaction.active_policy import current_policy
from papayya._serialization import digests
from papayya.agents._json_data import as_data, as_text
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import Journal, Place, key_for, notes_of, usage_in
from papayya.agents._loop.tool_step import error_text
from papayya.durable._records.entries import noted
from papayya.durable.types import TaskEntry
from papayya.tracing import exporters
from papayya.tracing.spans import Span, Trace
from papayya.tracing.trace_redaction import redacted


@dataclass(frozen=True)
class ToolCall:
    """A call that ran. Nothing in it is redacted."""

    name: str
    arguments: str
    """As JSON."""
    output: str
    """As the model read it."""
    children: tuple["ToolCall", ...] = ()
    """A delegate's own calls."""


def trace_id(item: str, group: str) -> str:
    return digests.digest([item, group])


async def export(conversation: Conversation, status: str, output: Any, error: str | None) -> None:
    conversation.trace = trace_of(conversation, status, output, error, time.time())
    await exporters.export(
        conversation.trace, current_policy(), by_default=_runtime.current().services.is_durable
    )


def trace_of(conversation: Conversation, status: str, output: Any, error: str | None, ended: float) -> Trace:
    journal, agent = conversation.journal, conversation.starter
    id, began = trace_id(journal.attempt.id, journal.group), min(journal.opened_at, ended)
    found = _spans_of(journal, id)
    first, last = key_for(journal.group, "agent"), conversation.place[-1][0]
    for span_id, name in ((first, agent.name), (last, conversation.agent.name)):
        found.setdefault(span_id, Span(span_id, id, None, name, "agent", began, ended))
    found[first].input = conversation.items[conversation.start]["content"]
    found[first].start_time = min(found[first].start_time, began)
    found[last].output, found[last].end_time = as_data(output), ended
    _mark_failed(found[last], error)
    ordered = sorted(found.values(), key=lambda span: span.start_time)
    session = getattr(conversation.session, "session_id", None)
    about = {"run_id": journal.attempt.id, "agent": agent.name, "status": status}
    trace = Trace(
        id, type(agent).__name__, ordered[0].start_time, ended, session and str(session), ordered, about
    )
    return redacted(trace, current_policy())


def _spans_of(journal: Journal, trace_id: str) -> dict[str, Span]:
    spans: dict[str, Span] = {}

    def cover(place: Place, start: float, end: float) -> Span:
        parent = None
        for id, type, name in place:
            span = spans.setdefault(id, Span(id, trace_id, parent, name, type, start, end))  # type: ignore[arg-type]
            span.start_time, span.end_time = min(span.start_time, start), max(span.end_time or end, end)
            parent = id
        return span

    for entry in journal.entries:
        notes = notes_of(entry)
        _describe(cover(notes["place"], notes["start"], notes["end"]), entry)
    for step in journal.unfinished:
        if step.place:
            _mark_failed(cover(step.place, step.start, step.end), "it was stopped before it finished")
    return spans


def _mark_failed(span: Span, error: str | None) -> None:
    span.status, span.error = "error" if error else "ok", error


def _describe(span: Span, entry: TaskEntry) -> None:
    if span.type == "agent":  # The entry is one of the loop's own notes.
        return
    notes, raised = notes_of(entry), noted(entry, "error")
    problem = notes.get("error") or notes.get("problem")
    span.attributes = {"step": entry.label, "outcome": entry.outcome_status, "retries": entry.retry_count}
    if entry.outcome_status != "ok" and not raised:
        span.attributes["outcome_reason"] = entry.outcome_reason
    if span.type == "llm":
        span.output = {"usage": dataclasses.asdict(usage := usage_in(entry))}
        span.attributes.update({name: notes[name] for name in ("operation", "provider") if name in notes})
        span.attributes.update(
            response_model=entry.llm_model, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens
        )
        span.attributes.update(cost_usd=entry.cost_usd, stop_reason=entry.llm_stop_reason)
    elif verdict := notes.get("guardrail"):
        span.output = {"tripped": verdict["tripped"]}
        span.attributes["phase"] = verdict["phase"]
        problem = entry.outcome_reason if verdict["tripped"] else None
    elif span.type in ("retrieval", "custom"):
        span.input, span.output = notes.get("query"), entry.result
    elif call := notes.get("call"):
        span.input, span.output = call["arguments"], _output_of(entry)
        span.attributes.update(
            {name: notes[name] for name in ("verdict", "by") if name in notes}, call_id=call["id"]
        )
    _mark_failed(span, entry.outcome_reason if raised else problem)


def _output_of(entry: TaskEntry) -> str:
    return error_text(entry) if noted(entry, "error") else as_text(entry.result)


def tool_calls_of(entries: Sequence[TaskEntry]) -> tuple[ToolCall, ...]:
    """In the order that the model asked for them."""
    by_caller: dict[str | None, dict[str, TaskEntry]] = collections.defaultdict(dict)
    for entry in entries:
        notes = notes_of(entry)
        if "call" in notes and not notes.get("skipped") and "to" not in notes:
            callers = [id for id, type, _ in notes["place"][:-1] if type == "delegate"]
            by_caller[callers[-1] if callers else None][notes["key"]] = entry

    def calls_of(caller: str | None) -> tuple[ToolCall, ...]:
        ordered = sorted(by_caller[caller].items(), key=lambda pair: notes_of(pair[1])["call"]["order"])
        return tuple(
            ToolCall(notes["place"][-1][2], notes["call"]["arguments"], _output_of(entry), calls_of(key))
            for key, entry in ordered
            for notes in [notes_of(entry)]
        )

    return calls_of(None)


def verdicts_of(entries: Sequence[TaskEntry]) -> list[dict[str, Any]]:
    """A guardrail that was run again counts once, with its latest verdict."""
    return list(
        {
            notes["key"]: notes["guardrail"] for notes in map(notes_of, entries) if "guardrail" in notes
        }.values()
    )
