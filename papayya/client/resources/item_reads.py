"""The methods of `client.items` that only read."""

import asyncio
import builtins
import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any, NotRequired, TypedDict

from papayya._ledger.reports import triage
from papayya._ledger.rows import approval_rows, decision_rows, item_rows, map_rows, step_rows, wait_rows
from papayya._statuses import ItemStatus
from papayya._util.clock import timestamp
from papayya._util.options import CountOrZero, check_value
from papayya.client._queries import item_reader
from papayya.client.resources.base import Resource, as_bad_request, check_choice
from papayya.durable._records import client_records, entries, ledger_rows
from papayya.durable._records.record_types import DecisionRecord, ItemRecord, StepRecord, TriageRow
from papayya.errors import BadArgument

_POLL_SECONDS = 0.1
_POLLS_PER_CHECK = 10
"""How many times a stream reads the ledger for each time that it asks Temporal."""


class StreamEvent(TypedDict):
    event: str
    """`step`, or `terminal` for the last event."""
    id: NotRequired[int]
    """A step's number, from 1."""
    data: Any
    """A step's record. The last event has the item's `status`, `outcome` and `reason`."""


class Cohort(TypedDict):
    members: list[TriageRow]
    total: int
    """How many items match, whatever the limit."""
    truncated: bool


class AsyncItemReads(Resource):
    async def get(self, item_id: str) -> ItemRecord:
        """Return an item's record.

        Args:
            item_id: The item's id, or your own `item_id`, which means the newest item that has it.

        Raises:
            PapayyaAPIError: 404 if there is no such item.
        """
        return await self._record(await self._find(item_id))

    async def resolve(self, item_id: str) -> builtins.list[ItemRecord]:
        """Return every item that was given this `item_id`, newest first."""
        return await self.list(item_id=item_id)

    async def list(
        self,
        *,
        run_id: str | None = None,
        agent: str | None = None,
        partition_key: str | None = None,
        item_id: str | None = None,
        item_id_prefix: str | None = None,
        status: str | None = None,
        parent_id: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> builtins.list[ItemRecord]:
        """Return the items that match every filter, newest first.

        Args:
            run_id: Only the items of this run. Here it is a run's id, not an item's.
            agent: Only this agent's items.
            partition_key: Only this tenant's items.
            item_id: Only the items that were given this key.
            item_id_prefix: Only the items whose key starts with this text.
            status: `queued`, `running`, `paused`, `quarantine`, `completed`, `failed` or `cancelled`.
            parent_id: Only the children of the item with this id.
            limit: The most records to return. By default there is no limit.
            after: For the next page, the `id` of the last record of the page before.

        Raises:
            PapayyaAPIError: 400 for a bad `status` or `limit`, and 404 if `after` names no item.
        """
        if status is not None:
            check_choice("status", status, tuple(ItemStatus))
        check_value("limit", limit, CountOrZero, BadArgument)
        found = await self._read(
            item_rows.search,
            run_id=run_id,
            agent=agent,
            partition_key=partition_key,
            item_id=None if item_id is None else str(item_id),
            item_id_prefix=item_id_prefix,
            where=None if parent_id is None else map_rows.is_child_of(parent_id),
            statuses=[status] if status else [],
            before=None if after is None else (await self._row(after)).number,
            limit=limit,
        )
        readings = await self._call(item_reader.refresh(self._connections, found))
        return await self._records([each for each in readings if status in (None, each.row.status)])

    async def steps(self, run_id: str) -> builtins.list[StepRecord]:
        """Return an item's recorded steps, in the order that they ran. `run_id` is the item's id."""
        recorded = await self._read(ledger_rows.load_entries, (await self._row(run_id)).id)
        return [client_records.step_record(entry) for entry in entries.split(recorded)[0]]

    async def stream(self, run_id: str, *, from_step: int | None = None) -> AsyncIterator[StreamEvent]:
        """Yield an event for each step that an item has recorded, and then for each new one.

        At the point where `wait` would return, the stream ends with a `terminal` event.

        Args:
            run_id: The item's id.
            from_step: How many steps to leave out, such as the `id` of the last event that you saw.
        """
        check_value("from_step", from_step, CountOrZero, BadArgument)
        current, position, number, polls = await self._find(run_id), 0, 0, 0
        while True:
            for at, text in await self._read(step_rows.ended_after, current.row.id, position):
                position, number = at, number + 1
                if number > (from_step or 0):
                    step = client_records.step_record(ledger_rows.read_entry(text))
                    yield StreamEvent(event="step", id=number, data=step)
            if current.is_at_rest:
                break
            await self._call(asyncio.sleep(_POLL_SECONDS))
            polls += 1
            row = await self._read(item_rows.get, current.row.id)
            if (row and row.revision != current.row.revision) or polls % _POLLS_PER_CHECK == 0:
                current = await self._find(current.row.id)
        row = current.row
        reason = current.waiting or row.reason or row.outcome_reason
        ending = {"status": str(row.status), "outcome": str(row.outcome), "reason": reason}
        yield StreamEvent(event="terminal", data=ending)

    async def wait(self, run_id: str, *, timeout: float | None = None) -> ItemRecord:
        """Wait until an item has finished, or cannot go on without a person, and return its record.

        An item that failed raises nothing, so check the record's `status`.

        Args:
            run_id: The item's id.
            timeout: The longest to wait, in seconds. By default there is no limit.

        Raises:
            TimeoutError: The time ran out. The message says what the item is waiting for.
            PapayyaAPIError: 404 if there is no such item.
        """
        waiting = item_reader.wait_until_at_rest(self._connections, str(run_id), timeout)
        return await self._record(await self._call(waiting))

    async def decisions(self, run_id: str) -> builtins.list[DecisionRecord]:
        """Return each decision or signal that reached an item, oldest first, and any refusal of it."""
        found = await self._read(decision_rows.of_item, (await self._row(run_id)).id)
        return [client_records.decision_record(stored) for stored in found]

    async def cohort(
        self,
        *,
        agent: str | None = None,
        tenant: str | None = None,
        run_id: str | None = None,
        outcome: str | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        include_triaged: bool = False,
        limit: int | None = None,
    ) -> Cohort:
        """Find the finished or quarantined items that have an outcome, newest first.

        Args:
            agent: Only this agent's items.
            tenant: Only the items with this `partition_key`.
            run_id: Only the items of this run. Here it is a run's id, not an item's.
            outcome: `not_ok` (the default), `degraded`, `failed`, `cancelled` or `any`.
            since: Only items created at or after this time. It needs a zone, as in `2026-03-01T00:00:00Z`.
            until: Only items created before this time.
            include_triaged: Also include items that were replayed, dismissed, acknowledged or discarded.
            limit: The most members to return. By default there is no limit.

        Raises:
            PapayyaAPIError: 400 for a bad outcome, time or limit.
        """
        check_choice("outcome", outcome := outcome or "not_ok", triage.OUTCOMES)
        with as_bad_request():
            check_value("limit", limit, CountOrZero)
            slice = triage.Slice(
                agent=agent,
                partition_key=tenant,
                run_id=run_id,
                outcome=outcome,
                since=_as_timestamp("since", since),
                until=_as_timestamp("until", until),
                include_triaged=include_triaged,
            )
        members = list(map(client_records.triage_row, await self._read(triage.page, slice, limit=limit)))
        total = await self._read(triage.total, slice)
        return Cohort(members=members, total=total, truncated=total > len(members))

    async def _find(self, key: str) -> item_reader.ItemReading:
        return await self._call(item_reader.read_item(self._connections, str(key)))

    async def _row(self, key: str) -> item_rows.ItemRow:
        """Find an item, and ask Temporal only if the ledger does not have it."""
        return await self._read(item_rows.find, str(key)) or (await self._find(key)).row

    async def _record(self, found: item_reader.ItemReading) -> ItemRecord:
        return (await self._records([found]))[0]

    async def _records(self, readings: Sequence[item_reader.ItemReading]) -> builtins.list[ItemRecord]:
        stored = await self._read(item_rows.with_values, [each.row.id for each in readings])
        found = {row.id: values for row, values in stored}
        records = []
        for each in readings:
            pending = await self._read(approval_rows.pending, each.row.id) if each.row.approvals else ()
            waits = await self._read(wait_rows.pending, each.row.id) if each.row.waits else ()
            values = found.get(each.row.id, item_rows.ItemValues())
            records.append(client_records.item_record(each.row, values, each.waiting, pending, waits))
        return records


def _as_timestamp(what: str, given: str | datetime | None) -> str | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError, AttributeError, OverflowError):
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(given.upper())
        if moment.tzinfo is not None:
            return timestamp(moment.timestamp())
    raise ValueError(f'{what} must be a time with its zone, like "2026-03-01T00:00:00Z", not {given!r}.')
