"""`client.items`: submits single items, reads them, and acts on them."""

import asyncio
import builtins
import json
import logging
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any, NotRequired, TypedDict

from temporalio.service import RPCError

from papayya._control import operator_actions
from papayya._fences import to_nanos
from papayya._ledger.commands import decisions, replays
from papayya._ledger.reports import triage
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import approval_rows, item_rows, step_rows
from papayya._ledger.rows.approval_rows import Ruling
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._serialization import previews
from papayya._util.clock import timestamp
from papayya._util.options import check_callback_url, check_count
from papayya._util.threads import result_of
from papayya.client.replay_runs import close_source
from papayya.client._queries import item_reader
from papayya.client._queries.item_reader import ItemReading
from papayya.client.resources.base import (
    Blocking,
    Resource,
    as_bad_request,
    blocking,
    blocking_iterator,
    check_choice,
)
from papayya.client.submission import new_item
from papayya.durable._matching.matcher import can_serve
from papayya.durable._records import entries, ledger_rows
from papayya.durable._records.client_records import (
    DecisionRecord,
    ItemRecord,
    StepRecord,
    TriageRow,
    decision_record,
    item_record,
    step_record,
    triage_row,
)
from papayya.durable.types import DurableRunConfig
from papayya.errors import PapayyaAPIError, SetupError
from papayya.workflows.signals import read_ruling

logger = logging.getLogger("papayya")

STATUSES = (*item_rows.OPEN, *item_rows.FINISHED)

_STREAM_SECONDS = 0.1
_STREAM_LOOKS = 10
"""How many looks at the ledger go by between checks with Temporal."""


class Resumed(TypedDict):
    run_id: str
    status: str
    redriven: bool
    """Whether a worker will drive it. If not, it goes on when its caller opens it again."""
    reexecuting: int
    """How many recorded steps will run again."""


class Replayed(TypedDict):
    run_id: str
    replayed_from: str
    status: str
    reused_steps: int
    """How many steps it will reuse, if today's code makes the same calls."""


class StreamEvent(TypedDict):
    event: str
    """`step`, or finally `terminal`."""
    id: NotRequired[int]
    data: Any


class Cohort(TypedDict):
    members: list[TriageRow]
    total: int
    truncated: bool


class AsyncItems(Resource):
    """Wherever a method takes an id, the user's own `item_id` works too: the newest item with it is meant."""

    async def create(
        self,
        agent_id: str,
        input: Any,
        *,
        item_id: str | None = None,
        model: str | None = None,
        max_steps: int | None = None,
        budget_cents: float | None = None,
        callback_url: str | None = None,
        parent_run_id: str | None = None,
        partition_key: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> ItemRecord:
        """Submit an item to the workers that have this agent, without waiting. It queues until one does."""
        with as_bad_request():
            check_count("max_steps", max_steps)
            check_callback_url(callback_url)
            config = DurableRunConfig(agent_id, None, metadata, None, item_id, partition_key, parent_run_id)
            row, text, tree = new_item(
                config,
                input,
                self._settings.task_queue,
                model=model,
                max_steps=max_steps,
                budget_nanos=to_nanos("budget_cents", budget_cents, per_dollar=100),
                callback_url=callback_url,
            )
        await self._call(self._submit(row, text, previews.preview(tree, "input")))
        return item_record(row, ItemValues(input=text))

    async def get(self, item_id: str) -> ItemRecord:
        return await self._record(await self._find(item_id))

    async def resolve(self, item_id: str) -> builtins.list[ItemRecord]:
        """Every item with this `item_id`, newest first."""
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
        limit: int | None = None,
        after: str | None = None,
    ) -> builtins.list[ItemRecord]:
        """The items that match every filter, newest first. `run_id` is a run's id here.

        For the next page, pass the `id` of the last record as `after`.
        """
        if status is not None:
            check_choice("status", status, STATUSES)
        with as_bad_request():
            check_count("limit", limit, 0)
        found = await self._read(
            item_rows.search,
            run_id=run_id,
            agent=agent,
            partition_key=partition_key,
            item_id=None if item_id is None else str(item_id),
            item_id_prefix=item_id_prefix,
            statuses=[status] if status else [],
            before=None if after is None else (await self._row(after)).number,
            limit=limit,
        )
        readings = await self._call(item_reader.refresh(self._project, found))
        return await self._records([each for each in readings if status in (None, each.row.status)])

    async def steps(self, run_id: str) -> builtins.list[StepRecord]:
        """The item's recorded steps, in execution order."""
        recorded = await self._read(ledger_rows.load_entries, (await self._row(run_id)).id)
        return [step_record(entry) for entry in entries.split(recorded)[0]]

    async def stream(self, run_id: str, *, from_step: int | None = None) -> AsyncIterator[StreamEvent]:
        """Past and then live steps, numbered from 1, after `from_step`. It ends where `wait` would."""
        with as_bad_request():
            check_count("from_step", from_step, 0)
        current, position, number, looks = await self._find(run_id), 0, 0, 0
        while True:
            for at, text in await self._read(step_rows.ended_after, current.row.id, position):
                position, number = at, number + 1
                if number > (from_step or 0):
                    yield StreamEvent(event="step", id=number, data=step_record(ledger_rows.read_entry(text)))
            if current.is_at_rest:
                break
            await self._call(asyncio.sleep(_STREAM_SECONDS))
            looks += 1
            row = await self._read(item_rows.get, current.row.id)
            if (row and row.revision != current.row.revision) or looks % _STREAM_LOOKS == 0:
                current = await self._find(current.row.id)
        row = current.row
        reason = current.waiting or row.reason or row.outcome_reason
        yield StreamEvent(
            event="terminal", data={"status": row.status, "outcome": row.outcome, "reason": reason}
        )

    async def wait(self, run_id: str, *, timeout: float | None = None) -> ItemRecord:
        """The record, once nothing more can happen without a person. Else `TimeoutError` after `timeout`."""
        return await self._record(
            await self._call(item_reader.wait_until_at_rest(self._project, str(run_id), timeout))
        )

    async def cancel(self, run_id: str) -> ItemRecord:
        """Stop an unfinished item. Async steps are interrupted; a sync one in flight is still recorded."""
        return await self._record(await self._decide(run_id, "cancel"))

    async def resume(self, run_id: str, *, budget_usd: float | None = None) -> Resumed:
        """Let a paused item go on. `budget_usd` is its new budget, in all."""
        with as_bad_request():
            to_nanos("budget_usd", budget_usd)
        recorded = await self._read(ledger_rows.load_entries, (await self._row(run_id)).id)
        latest = {entry.label: entry for entry in entries.split(recorded)[0]}
        row = (await self._decide(run_id, "resume", budget_usd=budget_usd and float(budget_usd))).row
        again = sum(
            not can_serve(entry) and not entries.noted(entry, "superseded") for entry in latest.values()
        )
        return Resumed(
            run_id=row.id, status=row.status, redriven=row.call_style is not None, reexecuting=again
        )

    async def approve(
        self,
        run_id: str,
        call_id: str | None = None,
        *,
        always: bool = False,
        arguments: dict[str, Any] | None = None,
        by: str | None = None,
    ) -> ItemRecord:
        """Let a tool call that waits for a person run, with `arguments` in place of its own if given.

        `call_id` may be left out if the item has only ever asked once. `always` also approves the
        tool's other calls in this run. The first valid decision wins, and a later one is a 409.
        """
        fields = {"call_id": call_id, "always": always, "arguments": arguments, "by": by}
        return await self._rule(run_id, "approve", fields)

    async def reject(
        self,
        run_id: str,
        call_id: str | None = None,
        *,
        always: bool = False,
        message: str | None = None,
        by: str | None = None,
    ) -> ItemRecord:
        """Skip a tool call that waits for a person. The model reads `message` as its result."""
        fields = {"call_id": call_id, "always": always, "message": message, "by": by}
        return await self._rule(run_id, "reject", fields)

    async def decisions(self, run_id: str) -> builtins.list[DecisionRecord]:
        """What became of each signal or decision that reached the item, oldest first."""
        found = await self._read(decisions.of_item, (await self._row(run_id)).id)
        return [decision_record(stored) for stored in found]

    async def quarantine(self, run_id: str, reason: str) -> ItemRecord:
        """Hold an unfinished item, with all its state, until it is released or discarded."""
        if not isinstance(reason, str) or not reason.strip():
            raise PapayyaAPIError(400, "A quarantine needs a reason. Say why the item is being held.")
        return await self._record(await self._decide(run_id, "quarantine", reason=reason))

    async def release(self, run_id: str) -> ItemRecord:
        """Let a quarantined item go on."""
        return await self._record(await self._decide(run_id, "release"))

    async def discard(self, run_id: str) -> ItemRecord:
        """Cancel a quarantined item."""
        return await self._record(await self._decide(run_id, "discard"))

    async def dismiss(self, run_id: str) -> ItemRecord:
        """Take a failed or degraded item out of triage, as `skipped`."""
        return await self._dispose(run_id, "skipped")

    async def acknowledge(self, run_id: str) -> ItemRecord:
        """Take a failed or degraded item out of triage, as `acknowledged`."""
        return await self._dispose(run_id, "acknowledged")

    async def replay(
        self, run_id: str, *, from_step: str | int | None = None, force: bool = False, fresh: bool = False
    ) -> Replayed:
        """Submit a new item with the same input, to run under today's code.

        It reuses the `ok` steps before the first that was not, or before `from_step`: a label, or a
        position from 1. `fresh` reuses none. `force` allows an item that worked, or was replayed before.
        """
        if fresh and from_step is not None:
            raise PapayyaAPIError(400, "fresh reuses no step, so it cannot be given with from_step.")
        source, workflows = (await self._find(run_id)).row, await self._workflows()
        row, reused = await self._write(
            replays.replay,
            source.id,
            task_queue=workflows.task_queue,
            from_step=from_step,
            fresh=fresh,
            force=force,
        )
        input = (await self._read(item_rows.values_of, row.id)).input or "null"
        try:
            await self._call(workflows.ensure_workflow(row, previews.preview(json.loads(input), "input")))
            await self._call(close_source(workflows, source))
        except SetupError as error:
            logger.warning("Replay %s is stored, and a worker will start it once it can. %s", row.id, error)
        return Replayed(run_id=row.id, replayed_from=source.id, status=row.status, reused_steps=reused)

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
        """The finished or quarantined items with this outcome, newest first, by when they were created."""
        check_choice("outcome", outcome := outcome or "not_ok", triage.OUTCOMES)
        with as_bad_request():
            check_count("limit", limit, 0)
            slice = Slice(
                agent=agent,
                partition_key=tenant,
                run_id=run_id,
                outcome=outcome,
                since=_moment("since", since),
                until=_moment("until", until),
                include_triaged=include_triaged,
            )
        members, total = (
            await self._read(triage.page, slice, limit=limit),
            await self._read(triage.total, slice),
        )
        return Cohort(
            members=[triage_row(row) for row in members], total=total, truncated=total > len(members)
        )

    async def _find(self, key: str) -> ItemReading:
        return await self._call(item_reader.read_item(self._project, str(key)))

    async def _row(self, key: str) -> ItemRow:
        """Without asking Temporal, if the ledger has it."""
        return await self._read(item_rows.find, str(key)) or (await self._find(key)).row

    async def _record(self, found: ItemReading) -> ItemRecord:
        return (await self._records([found]))[0]

    async def _records(self, readings: Sequence[ItemReading]) -> builtins.list[ItemRecord]:
        stored = await self._read(item_rows.with_values, [each.row.id for each in readings])
        found = {row.id: values for row, values in stored}
        records = []
        for each in readings:
            pending = await self._read(approval_rows.pending, each.row.id) if each.row.approvals else ()
            records.append(item_record(each.row, found.get(each.row.id, ItemValues()), each.waiting, pending))
        return records

    async def _rule(self, key: str, action: str, fields: dict[str, Any]) -> ItemRecord:
        with as_bad_request(f"Cannot {action}: "):
            ruling = Ruling(**read_ruling(action, fields).model_dump())
        row = (await self._find(key)).row
        await self._read(approval_rows.check_ruling, row, ruling)
        return await self._record(await self._send(row, action, ruling=ruling, by=fields["by"]))

    async def _dispose(self, key: str, disposition: str) -> ItemRecord:
        return await self._record(
            ItemReading(await self._write(triage.dispose, (await self._row(key)).id, disposition))
        )

    async def _decide(
        self, key: str, action: str, *, reason: str | None = None, budget_usd: float | None = None
    ) -> ItemReading:
        current = await self._find(key)
        if refusal := await self._read(decisions.refusal_of, current.row, action):
            raise PapayyaAPIError(409, refusal)
        if not current.in_ledger:
            await self._write(item_rows.create, current.row, None)
        return await self._send(current.row, action, reason=reason, budget_usd=budget_usd)

    async def _send(self, row: ItemRow, action: str, **fields: Any) -> ItemReading:
        workflows = await self._workflows()
        row = await self._call(operator_actions.decide(workflows, row.id, action, **fields))
        if row.run_id != row.id:
            await self._call(operator_actions.wake_run(workflows, row.run_id))
        return ItemReading(row)

    async def _submit(self, row: ItemRow, input: str, shown: Any) -> None:
        workflows = await self._project.workflows()
        await result_of(workflows.ledger.write(item_rows.create, row, input))
        try:
            await workflows.ensure_workflow(row, shown)
        except RPCError:
            # The error says that nothing was submitted, so make that so, unless a worker already has it.
            if await result_of(workflows.ledger.write(item_rows.delete_unstarted, row.id)):
                raise


def _moment(what: str, given: str | datetime | None) -> str | None:
    if given is None:
        return None
    try:
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(given.upper())
        if moment.tzinfo is not None:
            return timestamp(moment.timestamp())
    except (ValueError, AttributeError, OverflowError):
        pass
    raise ValueError(f'{what} must be a time with its zone, like "2026-03-01T00:00:00Z", not {given!r}.')


class Items(Blocking):
    twin = AsyncItems
    create = blocking(AsyncItems.create)
    get = blocking(AsyncItems.get)
    resolve = blocking(AsyncItems.resolve)
    list = blocking(AsyncItems.list)
    steps = blocking(AsyncItems.steps)
    stream = blocking_iterator(AsyncItems.stream)
    wait = blocking(AsyncItems.wait)
    cancel = blocking(AsyncItems.cancel)
    resume = blocking(AsyncItems.resume)
    approve = blocking(AsyncItems.approve)
    reject = blocking(AsyncItems.reject)
    decisions = blocking(AsyncItems.decisions)
    quarantine = blocking(AsyncItems.quarantine)
    release = blocking(AsyncItems.release)
    discard = blocking(AsyncItems.discard)
    dismiss = blocking(AsyncItems.dismiss)
    acknowledge = blocking(AsyncItems.acknowledge)
    replay = blocking(AsyncItems.replay)
    cohort = blocking(AsyncItems.cohort)
