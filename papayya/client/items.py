"""`client.items`: submits single items, reads them, and acts on them."""

import builtins
import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any, TypedDict

from temporalio.service import RPCError, RPCStatusCode

from papayya.activities.site import RPC_TIMEOUT, totals_of
from papayya.client import reading
from papayya.client.opening import describe_item
from papayya.client.reading import Reading
from papayya.client.records import ItemRecord, StepRecord, item_record, step_record
from papayya.db import decisions, items
from papayya.db.items import ItemRow, ItemValues
from papayya.durable import entries, previews, rows, values
from papayya.durable.history import answers
from papayya.durable.types import DurableRunConfig
from papayya.errors import EncodingError, PapayyaAPIError
from papayya.settings import Settings
from papayya.threads import result_of
from papayya.worker.project import Project
from papayya.worker.reconcile import restart_workflow
from papayya.workflows.messages import Report

STATUSES = (*items.OPEN, *items.FINISHED)


class Resumed(TypedDict):
    run_id: str
    status: str
    redriven: bool
    """Whether a worker will drive it. If not, it goes on when its caller opens it again."""
    reexecuting: int
    """How many recorded steps will run again."""


class Items:
    """Wherever a method takes an id, the user's own `item_id` works too: the newest item with it is meant."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @property
    def _project(self) -> Project:
        return Project.of(self._settings)

    def create(
        self,
        agent_id: str,
        input: Any,
        *,
        item_id: str | None = None,
        model: str | None = None,
        max_steps: int | None = None,
        parent_run_id: str | None = None,
    ) -> ItemRecord:
        """Submit an item to the workers that have this agent, without waiting. It queues until one does."""
        try:
            if max_steps is not None and (type(max_steps) is not int or not 0 < max_steps < 2**31):
                raise ValueError(f"max_steps must be a positive whole number, not {max_steps!r}.")
            config = DurableRunConfig(agent_id, item_id=item_id, parent_run_id=parent_run_id)
            row = rows.item_row(describe_item(config, None))
            tree = values.encode(input, "The item's input")
            text = values.write(tree, "The item's input")
        except (ValueError, EncodingError) as error:
            raise PapayyaAPIError(400, str(error)) from None
        row = dataclasses.replace(
            row,
            status="queued",
            submitted=True,
            call_style="input",
            model=model,
            max_steps=max_steps,
            task_queue=self._settings.task_queue,
            input_fingerprint=previews.fingerprint(tree),
        )
        self._project.run(self._submit(row, text, previews.preview(tree)))
        return item_record(row, ItemValues(input=text))

    def get(self, item_id: str) -> ItemRecord:
        return self._records([self._read(item_id)])[0]

    def resolve(self, item_id: str) -> builtins.list[ItemRecord]:
        """Every item with this `item_id`, newest first."""
        return self.list(item_id=item_id)

    def list(
        self,
        *,
        run_id: str | None = None,
        agent: str | None = None,
        partition_key: str | None = None,
        item_id: str | None = None,
        item_id_prefix: str | None = None,
        status: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[ItemRecord]:
        """The items that match every filter, newest first. `run_id` is a run's id here."""
        if status is not None and status not in STATUSES:
            raise PapayyaAPIError(400, f"There is no status {status!r}. Use one of {', '.join(STATUSES)}.")
        if limit is not None and limit < 0:
            raise PapayyaAPIError(400, f"limit must be zero or more, not {limit}.")
        found = self._project.read(
            items.search,
            run_id=run_id,
            agent=agent,
            partition_key=partition_key,
            item_id=None if item_id is None else str(item_id),
            item_id_prefix=item_id_prefix,
            statuses=[status] if status else [],
            limit=limit,
        )
        readings = self._project.run(reading.refresh(self._project, found))
        return self._records([each for each in readings if status in (None, each.row.status)])

    def steps(self, run_id: str) -> builtins.list[StepRecord]:
        """The item's recorded steps, in execution order."""
        row = self._project.read(items.find, str(run_id)) or self._read(run_id).row
        return [
            step_record(entry) for entry in entries.split(self._project.read(rows.load_entries, row.id))[0]
        ]

    def wait(self, run_id: str, *, timeout: float | None = None) -> ItemRecord:
        """The record, once nothing more can happen without a person. Else `TimeoutError` after `timeout`."""
        settled = self._project.run(reading.wait_until_settled(self._project, str(run_id), timeout))
        return self._records([settled])[0]

    def cancel(self, run_id: str) -> ItemRecord:
        """Stop an unfinished item. Async steps are interrupted; a sync one in flight is still recorded."""
        return self._records([self._decide(run_id, "cancel")])[0]

    def resume(self, run_id: str) -> Resumed:
        """Let a paused item go on."""
        row = self._decide(run_id, "resume").row
        latest = {
            entry.label: entry for entry in entries.split(self._project.read(rows.load_entries, row.id))[0]
        }
        again = sum(not answers(entry) for entry in latest.values())
        return Resumed(
            run_id=row.id, status=row.status, redriven=row.call_style is not None, reexecuting=again
        )

    def quarantine(self, run_id: str, reason: str) -> ItemRecord:
        """Hold an unfinished item, with all its state, until it is released or discarded."""
        if not isinstance(reason, str) or not reason.strip():
            raise PapayyaAPIError(400, "A quarantine needs a reason. Say why the item is being held.")
        return self._records([self._decide(run_id, "quarantine", reason)])[0]

    def release(self, run_id: str) -> ItemRecord:
        """Let a quarantined item go on."""
        return self._records([self._decide(run_id, "release")])[0]

    def discard(self, run_id: str) -> ItemRecord:
        """Cancel a quarantined item."""
        return self._records([self._decide(run_id, "discard")])[0]

    def _read(self, key: str) -> Reading:
        return self._project.run(reading.read_item(self._project, str(key)))

    def _records(self, readings: Sequence[Reading]) -> builtins.list[ItemRecord]:
        stored = self._project.read(items.with_values, [each.row.id for each in readings])
        found = {row.id: values for row, values in stored}
        return [
            item_record(each.row, found.get(each.row.id, ItemValues()), each.waiting) for each in readings
        ]

    def _decide(self, key: str, action: str, reason: str | None = None) -> Reading:
        current = self._read(key)
        if refusal := decisions.refusal_of(current.row, action):
            raise PapayyaAPIError(409, refusal)
        return self._project.run(self._send(current, action, reason))

    async def _submit(self, row: ItemRow, input: str, shown: Any) -> None:
        site = await self._project.site()
        await result_of(site.ledger.write(items.create, row, input))
        try:
            await site.start_workflow(row, shown, Report(totals=totals_of(row), standing=site.standing(row)))
        except RPCError:
            # The error says that nothing was submitted, so make that so, unless a worker already has it.
            if await result_of(site.ledger.write(items.delete_unstarted, row.id)):
                raise

    async def _send(self, current: Reading, action: str, reason: str | None) -> Reading:
        """Signal the workflow, then learn the result from the ledger, which needs no worker."""
        site, id, request_id = await self._project.site(), current.row.id, str(uuid.uuid4())
        if action == "cancel":
            heard = await self._cancel_workflow(id)
        else:
            shown = reason and previews.shorten(reason, 1900)
            heard = await site.tell(id, action, {"request_id": request_id, "reason": shown})
        if not current.in_ledger:
            await result_of(site.ledger.write(items.create, current.row, None))
        decided = site.ledger.write(decisions.decide, id, action=action, request_id=request_id, reason=reason)
        row, refusal = await result_of(decided)
        # A cancellation carries no request id, so the workflow may have applied this very one.
        if refusal and not (action == "cancel" and row.status == "cancelled"):
            raise PapayyaAPIError(409, refusal)
        if not heard and row.task_queue and row.host_id is None:
            await restart_workflow(site, id)
        return Reading(row)

    async def _cancel_workflow(self, id: str) -> bool:
        try:
            await (
                (await self._project.site()).temporal.get_workflow_handle(id).cancel(rpc_timeout=RPC_TIMEOUT)
            )
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True
