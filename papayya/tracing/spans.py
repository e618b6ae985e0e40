"""`Trace` and `Span`: an agent's run as a tree of timed operations."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from papayya._statuses import Outcome

SpanStatus = Literal["ok", "error"]
"""Whether a span's operation ended with an error."""
SpanType = Literal["agent", "llm", "tool", "retrieval", "handoff", "delegate", "guardrail", "custom"]
"""The kind of operation that a span stands for."""

_ERROR_CHARACTERS = 200


@dataclass
class Span:
    """One timed operation in a trace, such as a model call or a tool call."""

    id: str
    """The span's id."""
    trace_id: str
    """The id of the trace that the span is in."""
    parent_id: str | None
    """The id of the span that contains this one, or `None` for a root."""
    name: str
    """The name of the agent, model, tool or guardrail."""
    type: SpanType
    """The kind of operation."""
    start_time: float
    """When it started, in seconds since the epoch."""
    end_time: float | None = None
    """When it ended, in seconds since the epoch, or `None` if it has not."""
    status: SpanStatus = "ok"
    """`error` if it failed. An empty or cut-off reply is `ok` here, and has an `outcome` attribute."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """Facts about the operation, such as `input_tokens`, `call_id` and `outcome`."""
    input: Any = None
    """What the operation was given, as JSON data, as far as `observe` lets it be shown."""
    output: Any = None
    """What the operation returned, in the same form."""
    error: str | None = None
    """The error's message, if it failed."""

    @property
    def duration(self) -> float | None:
        """How long it took in seconds, or `None` if it has not ended."""
        return None if self.end_time is None else self.end_time - self.start_time


@dataclass(frozen=True)
class SpanRow:
    """A span with its children and with text for display. `Trace.walk` returns these."""

    span: Span
    """The span itself."""
    label: str
    """Its type, as in `Tool` or `LLM`."""
    name: str
    """Its name. For a handoff, this is without `transfer_to_`."""
    duration: str
    """Its duration, as in `1.25s`, or `open` if it has not ended."""
    tokens: str | None
    """A model call's usage, as in `120 tokens`. It is `None` for other spans."""
    children: tuple["SpanRow", ...]
    """The spans directly inside this one, in the order that they started."""

    @property
    def hands_off(self) -> bool:
        """Whether the span is a handoff to another agent."""
        return self.span.type == "handoff"


@dataclass
class Trace:
    """The spans of one agent run. `print(run.trace)` draws them as a tree."""

    id: str
    """The trace's id, which stays the same when a paused run is resumed."""
    name: str
    """The class name of the agent that the run started with."""
    start_time: float
    """When the run started, in seconds since the epoch."""
    end_time: float | None = None
    """When the run ended, in seconds since the epoch, or `None` if it has not."""
    session_id: str | None = None
    """The id of the run's session, if it has one."""
    spans: list[Span] = field(default_factory=list, repr=False)
    """Every span, in a flat list. `walk` arranges them as a tree."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Facts about the run, such as its `run_id`, `agent` and `status`."""

    @property
    def duration(self) -> float | None:
        """How long the run took in seconds, or `None` if it has not ended."""
        return None if self.end_time is None else self.end_time - self.start_time

    @property
    def errors(self) -> list[Span]:
        """The spans whose status is `error`."""
        return [span for span in self.spans if span.status == "error"]

    @property
    def status(self) -> SpanStatus:
        """`error` if any span failed, even if the run went on to complete. Otherwise `ok`."""
        return "error" if self.errors else "ok"

    def walk(self) -> tuple[SpanRow, ...]:
        """Return the root spans, each with its children, in the order that they started."""
        known = {span.id for span in self.spans}
        children: dict[str | None, list[Span]] = collections.defaultdict(list)
        for span in sorted(self.spans, key=lambda span: span.start_time):
            children[span.parent_id if span.parent_id in known else None].append(span)

        def row(span: Span) -> SpanRow:
            label = "LLM" if span.type == "llm" else span.type.capitalize()
            name = span.name.removeprefix("transfer_to_") if span.type == "handoff" else span.name
            below = tuple(map(row, children[span.id]))
            return SpanRow(span, label, name, _seconds(span.duration), _tokens(span), below)

        return tuple(map(row, children[None]))

    def __str__(self) -> str:
        status = Outcome.DEGRADED if self.status == "ok" and any(map(_is_flawed, self.spans)) else self.status
        heading = f"Trace {self.name} {_seconds(self.duration)} {status}"
        return "\n".join([heading, *_draw(self.walk(), "")])


def display_status(trace: Trace) -> str:
    """The status of a trace's run, or `degraded` for a completed run with a step that did not work."""
    status = str(trace.metadata.get("status", trace.status))
    return Outcome.DEGRADED if status in ("completed", "ok") and any(map(_is_flawed, trace.spans)) else status


def outcome_of(row: SpanRow) -> str:
    """`error`, or else the outcome of the span's step. It is `degraded` if a step inside it did not work."""

    def contains_flaw(row: SpanRow) -> bool:
        return any(_is_flawed(child.span) or contains_flaw(child) for child in row.children)

    return _problem_of(row.span) or (Outcome.DEGRADED if contains_flaw(row) else Outcome.OK)


def _is_flawed(span: Span) -> bool:
    """Whether the span's step did not work. An empty reply raises nothing, so `status` cannot tell."""
    return span.attributes.get("outcome") in (Outcome.DEGRADED, Outcome.FAILED)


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
