"""What the turn loop records on its steps, besides their results. The field names are the stored keys."""

from collections.abc import Sequence
from typing import Any, TypedDict

from papayya._statuses import ApprovalVerdict
from papayya.agents._run_context.run_context import Changes
from papayya.agents.guardrails import GuardrailRecord
from papayya.durable._records.call_notes import Notes, call_notes
from papayya.durable.types import TaskEntry
from papayya.models._wire.attachments import Attachment
from papayya.models.interface import Usage, usage_of
from papayya.tracing.spans import SpanType

Place = tuple[tuple[str, SpanType, str], ...]
"""The spans that a step lies in, outermost first. Each is its id, its type and its name."""


class CallRecord(TypedDict):
    """The tool call that a step answers."""

    id: str
    arguments: str
    """As JSON, after any edit by the person who approved the call."""
    order: list[int]
    """The position of the model's reply in the run's messages, and of the call in that reply."""


class DecisionRecord(TypedDict):
    """The result of the internal step that records a person's decision on a tool call."""

    verdict: ApprovalVerdict
    by: str | None
    message: str | None
    edit: str | None
    """The arguments that the person gave in place of the model's, as JSON."""
    asked: bool
    """Whether this call waited for the person, rather than being covered by a decision for `always`."""


class StepNotes(Notes):
    """A typed view of `CallNotes.part`, the turn loop's notes on one step."""

    # Every step that has ended has these.
    key: str = ""
    """What the loop finds the step by."""
    place: Place = ()
    start: float = 0.0
    """When the step began, in epoch seconds. `end` is when it ended."""
    end: float = 0.0
    began: float = 0.0
    """When the step began, on the run's clock, which stops while it is parked. `elapsed` is when it ended."""
    elapsed: float = 0.0
    context: Changes | None = None
    """What has changed in the run's context since the previous step ended."""

    # Model calls.
    turn: str = ""
    """The stored form of `reply_id`."""
    usage: list[int] | None = None
    """What all the step's tries used, as `counts_of` lists it."""
    last_tokens: int | None = None
    """If it made several requests, the total tokens of the last, which say how full the window is."""
    compacted: list[Any] | None = None
    """What was kept of a conversation that did not fit the window: positions in it, or new messages."""
    provider: str | None = None
    operation: str | None = None
    """`"embeddings"` for an embedding."""
    calls: Sequence[str] = ()
    """The ids of the reply's tool calls."""
    problem: str | None = None
    """Why the reply cannot be used."""

    # Tool calls.
    call: CallRecord | None = None
    skipped: bool = False
    """The tool did not run."""
    error: str | None = None
    """What went wrong, in a case where the step itself did not fail."""
    decided: bool = False
    """The call waited for a person, or a call within its delegate did."""
    verdict: ApprovalVerdict | None = None
    by: str | None = None
    """Who gave the verdict."""
    blocked: bool = False
    """The delegate's input guardrail tripped, so the call's arguments must leave the conversation."""
    attachments: Sequence[Attachment] = ()
    """The images and files that the result has markers for."""
    to: str | None = None
    """The agent that the call handed the conversation to."""

    # Other steps.
    guardrail: GuardrailRecord | None = None
    query: str | None = None
    """What memory or knowledge was searched for."""
    saves: Sequence[str] = ()
    """The key and the `reply_id` of the answer that the step saved to the session."""

    @property
    def reply_id(self) -> str:
        """A random id of the model's reply. The keys of the steps that follow the reply derive from it.

        So a reply that is asked for again matches none of the records that followed the earlier reply.
        """
        return self.turn


def notes_of(entry: TaskEntry) -> StepNotes:
    return StepNotes.view(call_notes(entry).part)


def recorded_usage(entry: TaskEntry) -> Usage:
    """Return what the step used when it first ran."""
    counts = notes_of(entry).usage
    return usage_of(counts) if counts else Usage()


def usage_in(entry: TaskEntry) -> Usage:
    """Return what this execution used, which is nothing if a replay reused it from another item."""
    return Usage() if entry.reused_from else recorded_usage(entry)
