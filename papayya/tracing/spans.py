"""A run as a tree of timed spans."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

SpanStatus = Literal["ok", "error"]
SpanType = Literal["agent", "llm", "tool", "retrieval", "handoff", "delegate", "guardrail", "custom"]

_ERROR_CHARACTERS = 200


@dataclass
class Span:
    """One operation. Times are epoch seconds."""

    id: str
    trace_id: str
    parent_id: str | None
    name: str
    type: SpanType
    start_time: float
    end_time: float | None = None
    status: SpanStatus = "ok"
    attributes: dict[str, Any] = field(default_factory=dict)
    input: Any = None
    output: Any = None
    error: str | None = None

    @property
    def duration(self) -> float | None:
        return None if self.end_time is None else self.end_time - self.start_time


@dataclass(frozen=True)
class SpanRow:
    """A span as a person reads it."""

    span: Span
    label: str
    name: str
    duration: str
    tokens: str | None
    children: tuple["SpanRow", ...]

    @property
    def hands_off(self) -> bool:
        return self.span.type == "handoff"


@dataclass
class Trace:
    """`spans` is flat: `walk` gives the tree, and `str` draws it."""

    id: str
    name: str
    start_time: float
    end_time: float | None = None
    session_id: str | None = None
    spans: list[Span] = field(default_factory=list, repr=False)
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def duration(self) -> float | None:
        return None if self.end_time is None else self.end_time - self.start_time

    @property
    def errors(self) -> list[Span]:
        return [span for span in self.spans if span.status == "error"]

    @property
    def status(self) -> SpanStatus:
        return "error" if self.errors else "ok"

    def walk(self) -> tuple[SpanRow, ...]:
        """The root spans, each with its children, in the order they started."""
        known = {span.id for span in self.spans}
        children: dict[str | None, list[Span]] = collections.defaultdict(list)
        for span in sorted(self.spans, key=lambda span: span.start_time):
            children[span.parent_id if span.parent_id in known else None].append(span)

        def row(span: Span) -> SpanRow:
            return SpanRow(
                span,
                "LLM" if span.type == "llm" else span.type.capitalize(),
                span.name.removeprefix("transfer_to_"),
                _seconds(span.duration),
                _tokens(span),
                tuple(map(row, children[span.id])),
            )

        return tuple(map(row, children[None]))

    def __str__(self) -> str:
        status = "degraded" if self.status == "ok" and any(map(_is_flawed, self.spans)) else self.status
        heading = f"Trace {self.name} {_seconds(self.duration)} {status}"
        return "\n".join([heading, *_draw(self.walk(), "")])


def display_status(trace: Trace) -> str:
    """The status of a trace's run, or `degraded` for a completed run with a step that did not work."""
    status = str(trace.metadata.get("status", trace.status))
    return "degraded" if status in ("completed", "ok") and any(map(_is_flawed, trace.spans)) else status


def outcome_of(row: SpanRow) -> str:
    """`error`, or else the outcome of the span's step. A span that holds a flawed step is `degraded`."""

    def holds_flaw(row: SpanRow) -> bool:
        return any(_is_flawed(child.span) or holds_flaw(child) for child in row.children)

    return _problem_of(row.span) or ("degraded" if holds_flaw(row) else "ok")


def _is_flawed(span: Span) -> bool:
    """A reply that was cut off or empty raised nothing, so its span's `status` is `ok`."""
    return span.attributes.get("outcome") in ("degraded", "failed")


def _problem_of(span: Span) -> str | None:
    return "error" if span.status == "error" else span.attributes["outcome"] if _is_flawed(span) else None


def _seconds(duration: float | None) -> str:
    return "open" if duration is None else f"{duration:.2f}s"


def _tokens(span: Span) -> str | None:
    usage = span.output.get("usage") if span.type == "llm" and isinstance(span.output, dict) else None
    return f"{usage.get('total_tokens', 0)} tokens" if isinstance(usage, dict) else None


def _draw(rows: Sequence[SpanRow], indent: str) -> Iterator[str]:
    for row in rows:
        is_last = row is rows[-1]
        why = row.span.error or row.span.attributes.get("outcome_reason")
        problem = _problem_of(row.span)
        problem = f"{problem}: {why[:_ERROR_CHARACTERS]}" if problem and why else problem
        line = " ".join(filter(None, [row.label, row.name, row.duration, row.tokens, problem]))
        shown = "".join(character if character.isprintable() else " " for character in line)
        yield f"{indent}{'└─' if is_last else '├─'} {shown}"
        yield from _draw(row.children, indent + ("   " if is_last else "│  "))
