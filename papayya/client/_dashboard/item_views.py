"""Reads for an item's page, and for the buttons that act on an item."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from papayya._ledger.reports import summaries
from papayya._ledger.rows import approval_rows, item_rows, step_rows
from papayya._statuses import Outcome
from papayya.client._dashboard.inbox_views import OpenCall, OpenQuestion, open_calls, open_questions
from papayya.client._dashboard.pagination import Page
from papayya.client.resources.base import Resource
from papayya.durable._records import ledger_rows
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.client_records import step_record
from papayya.durable._records.record_types import StepRecord
from papayya.durable._records.transcript import RequestMessage, conversation_of
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.errors import NotFound, UnknownItem
from papayya.models._protocols.fields import field
from papayya.tracing import trace_store


@dataclass(frozen=True)
class TimelineStep:
    position: int
    record: StepRecord
    input: Any
    output: Any
    """The step's result, or its error."""
    start: float
    end: float
    """When the step ended, in seconds since the epoch, as `start` is."""
    is_internal: bool
    """Whether the step is papayya's own bookkeeping, and worked."""

    @property
    def conversation(self) -> list[RequestMessage]:
        return conversation_of(self.record["requests"])


@dataclass(frozen=True)
class ItemDetail:
    row: item_rows.ItemRow | None
    """It is `None` for an item that was started with Temporal's tools, until a worker takes it."""
    calls: list[OpenCall]
    traces: list[str]
    questions: list[OpenQuestion]
    child_runs: list[summaries.RunSummary]


class ItemViews(Resource):
    """Each method takes an item's own id, and never an `item_id`."""

    async def detail(self, id: str) -> ItemDetail:
        """What the item's page shows besides its public record and its steps."""
        row, calls = await self._read(item_rows.get, id), await self._read(open_calls, [id])
        traces = await self._read(trace_store.ids_of_item, id)
        questions = await self._read(open_questions, [row] if row else [])
        children = await self._read(summaries.of_children, id) if row and row.child_run else []
        return ItemDetail(row, calls, traces, questions, children)

    async def steps(self, id: str, after: int, size: int) -> Page[TimelineStep]:
        """A page of the item's steps that ended after a position, in order."""
        return Page(await self._read(_timeline, id, after, size + 1), size)

    async def row(self, id: str) -> item_rows.ItemRow:
        if (row := await self._read(item_rows.get, id)) is None:
            raise UnknownItem(id)
        return row

    async def approval(self, id: str, call_id: str) -> approval_rows.Approval:
        """The item's request for approval of a call, whether or not it has been decided."""
        for approval in await self._read(approval_rows.of_item, id):
            if approval.call_id == call_id:
                return approval
        raise NotFound(f"Item {id!r} has not asked about a call {call_id!r}.")


def _timeline(db: Connection, id: str, after: int, limit: int) -> list[TimelineStep]:
    return [_timeline_step(*found) for found in step_rows.ended_after(db, id, after, limit)]


def _timeline_step(position: int, stored: str) -> TimelineStep:
    entry = ledger_rows.read_entry(stored)
    record, notes = step_record(entry), call_notes(entry)
    input = field(notes.part, "call", "arguments") or entry.input_snapshot or notes.arguments or None
    end = datetime.fromisoformat(entry.completed_at).timestamp()
    start = end - entry.duration_ms / 1000
    is_internal = str(notes.label).startswith(RESERVED_PREFIX) and entry.outcome_status == Outcome.OK
    return TimelineStep(position, record, input, record["error"] or entry.result, start, end, is_internal)
