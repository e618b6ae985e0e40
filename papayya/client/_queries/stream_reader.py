"""Reads an item's stream from the ledger, and makes the event that ends it."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from papayya._fences import Fence
from papayya._ledger.rows import item_rows, stream_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._serialization import values
from papayya._statuses import ACTIVE, FINISHED, ItemStatus
from papayya.agents._loop.step_notes import notes_of, usage_in
from papayya.agents._loop.trace_builder import trace_id
from papayya.agents._run.record_groups import ROOT_GROUP
from papayya.durable._records import ledger_rows
from papayya.durable._records.call_notes import call_notes
from papayya.errors import UnknownItem
from papayya.models.interface import Usage

_PAGE = 500
_GOES_ON_AFTER = (Fence.APPROVAL, Fence.QUESTION, Fence.PARENT)


@dataclass(frozen=True)
class StreamPage:
    events: list[dict[str, Any]]
    row: ItemRow
    is_last: bool
    has_more: bool

    @property
    def pause_seconds(self) -> float:
        """How long to wait before reading again. Only an item that has a host produces tokens."""
        if self.has_more:
            return 0
        return 0.04 if self.row.host_id else 0.1 if self.row.status == ItemStatus.QUEUED else 0.3


def read_page(db: Connection, id: str, after: int) -> StreamPage:
    """Read the events after a position. If the stream ends with them, the last is the `run` event."""
    # The item is read first. So if it has ended, every event that came before its end is read too.
    if (row := item_rows.get(db, id)) is None:
        raise UnknownItem(id)
    events = [{**event, "id": position} for position, event in stream_rows.after(db, id, after, _PAGE)]
    has_more = len(events) == _PAGE
    goes_on = row.status in ACTIVE or row.offered or row.fence in _GOES_ON_AFTER
    if is_last := not (has_more or goes_on):
        events.append(_ending(db, row))
    return StreamPage(events, row, is_last, has_more)


def _ending(db: Connection, row: ItemRow) -> dict[str, Any]:
    """The fields are those with which the HTTP server answers a run that it has waited for."""
    stored, usage, agent = item_rows.values_of(db, row.id), Usage(), row.agent
    for entry in ledger_rows.load_entries(db, row.id):
        if call_notes(entry).group == ROOT_GROUP and not call_notes(entry).started:
            usage.add(usage_in(entry))
            agent = next((name for _, kind, name in notes_of(entry).place[:1] if kind == "agent"), agent)
    is_completed = row.status == ItemStatus.COMPLETED
    counts = ("input_tokens", "output_tokens", "total_tokens", "requests")
    return {
        "type": "run",
        "agent": row.agent,
        "run_id": row.id,
        "status": "completed" if is_completed else "error" if row.status in FINISHED else "paused",
        "output": values.loads(stored.output),
        "error": None if is_completed else stored.error or row.reason,
        "trace_id": trace_id(row.id, ROOT_GROUP),
        "usage": {name: getattr(usage, name) for name in counts},
        "interruptions": [],
        "state": None,
        "last_agent": agent,
    }
