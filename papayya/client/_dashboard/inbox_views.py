"""Reads for the inbox, which lists everything that waits for a person."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from papayya._fences import Fence
from papayya._ledger.commands import decisions
from papayya._ledger.reports import listings, summaries, triage
from papayya._ledger.rows import approval_rows, item_rows, run_rows, wait_rows
from papayya._serialization import values
from papayya._statuses import RUN_FINISHED
from papayya.client._dashboard.pagination import Page
from papayya.client._dashboard.query_cache import CachingResource
from papayya.client._queries import blocked_work, typed_answers
from papayya.durable._records.client_records import wait_record
from papayya.durable._records.record_types import WaitRecord

_PAGE_SIZE = 50
_MAX_BUTTONS = 8


@dataclass(frozen=True)
class OpenCall:
    """A tool call that waits for approval."""

    row: item_rows.ItemRow
    request: approval_rows.Approval
    message: Any
    """The message that the agent was answering."""
    objection: str | None
    """Why the call cannot be approved now, if it cannot."""
    refusal: str | None
    """Why the tool refused the latest edit of its arguments, if it did."""


@dataclass(frozen=True)
class OpenQuestion:
    row: item_rows.ItemRow
    wait: WaitRecord

    @property
    def choices(self) -> list[str]:
        """The answers to offer as buttons, if there are few enough."""
        choices = typed_answers.choices_of(self.wait["schema"])
        return choices if len(choices) <= _MAX_BUTTONS else []

    @property
    def hint(self) -> str:
        return typed_answers.hint_for(self.wait["schema"])


@dataclass(frozen=True, kw_only=True)
class Inbox:
    awaiting_answer: Page[item_rows.ItemRow]
    questions: list[OpenQuestion]
    question_count: int
    """How many items wait for an answer, on all pages."""
    awaiting_approval: Page[item_rows.ItemRow]
    calls: list[OpenCall]
    """The open calls of those items."""
    approval_count: int
    """How many items wait for approval, on all pages."""
    paused: list[summaries.RunSummary]
    blocked: list[blocked_work.BlockedWork]
    clusters: list[triage.Cluster]
    """It leaves out the items that wait at their run's cap, since `paused` has those runs."""


class InboxViews(CachingResource):
    async def contents(self, before: int | None) -> Inbox:
        """The inbox. Its approvals and questions have pages: those of the items numbered below `before`."""
        awaiting = await self._items(listings.AWAITING_APPROVAL, before)
        asking = await self._items(listings.AWAITING_ANSWER, before)
        runs = await self._read(run_rows.paused, _PAGE_SIZE)
        paused = [await self._read_cached(summaries.summary, run.id) for run in runs]
        clusters = []
        for kind in ("quarantine", "paused", "dlq"):
            clusters += await self._read_cached(triage.clusters, triage.Slice(kind=kind), _PAGE_SIZE)
        return Inbox(
            awaiting_answer=asking,
            questions=await self._read(open_questions, list(asking)),
            question_count=await self._read(triage.total, listings.AWAITING_ANSWER),
            awaiting_approval=awaiting,
            calls=await self._read(open_calls, [row.id for row in awaiting]),
            approval_count=await self._read(triage.total, listings.AWAITING_APPROVAL),
            paused=[each for each in paused if each and each.status not in RUN_FINISHED],
            blocked=(await self._read_cached(blocked_work.find))[:_PAGE_SIZE],
            clusters=[each for each in clusters if each.example.fence != Fence.CAP],
        )

    async def size(self) -> int:
        """How many things wait for a person. Every page shows this in its navigation."""
        return await self._read_cached(_inbox_size)

    async def cluster(self, id: str) -> triage.Cluster | None:
        """The cluster with this id, unless it has no items left."""
        return next(iter(await self._read_cached(triage.clusters, _members(id), 1)), None)

    async def cluster_items(self, id: str, before: int | None) -> Page[item_rows.ItemRow]:
        """A page of a cluster's items that are numbered below `before`, newest first."""
        return await self._items(_members(id), before)

    async def _items(self, slice: triage.Slice, before: int | None) -> Page[item_rows.ItemRow]:
        return Page(await self._read(triage.page, slice, before=before, limit=_PAGE_SIZE + 1), _PAGE_SIZE)


def open_calls(db: Connection, item_ids: list[str]) -> list[OpenCall]:
    """These items' calls that wait for approval."""
    calls = []
    for row, stored in item_rows.with_values(db, item_ids):
        if row.approvals:
            input = values.loads(stored.input)
            message = input.get("message") if isinstance(input, dict) else input
            for request in approval_rows.pending(db, row.id):
                refusal = decisions.refusal_of_edit(db, row.id, request)
                calls.append(OpenCall(row, request, message, approval_rows.why_not_approvable(row), refusal))
    return calls


def open_questions(db: Connection, rows: list[item_rows.ItemRow]) -> list[OpenQuestion]:
    waits = ((row, wait) for row in rows if row.waits for wait in wait_rows.pending(db, row.id))
    return [OpenQuestion(row, wait_record(wait)) for row, wait in waits if wait.question is not None]


def _members(cluster_id: str) -> triage.Slice:
    return triage.Slice(cluster=cluster_id or "none", kind="all")  # An empty id would match every cluster.


def _inbox_size(db: Connection) -> int:
    return listings.count_waiting(db) + len(blocked_work.find(db))
