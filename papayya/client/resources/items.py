"""`client.items`: submits single items and acts on them. The rest is in `item_reads` and `item_events`."""

import functools
import json
from typing import Any, TypedDict

from temporalio.service import RPCError

from papayya._control import operator_actions
from papayya._fences import to_nanos
from papayya._ledger.commands import decisions, replays
from papayya._ledger.reports import triage
from papayya._ledger.rows import approval_rows, item_rows
from papayya._serialization import previews
from papayya._statuses import Action, Disposition
from papayya._util.log import logger
from papayya._util.options import Count, check_url, check_value
from papayya.client._queries.item_reader import ItemReading
from papayya.client.replay_runs import close_source
from papayya.client.resources.base import Blocking, as_bad_request, blocking, blocking_iterator, checked_by
from papayya.client.resources.item_events import AsyncItemEvents
from papayya.client.submission import new_item
from papayya.durable._records import entries, ledger_rows
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.client_records import item_record
from papayya.durable._records.record_types import ItemRecord
from papayya.durable.types import DurableRunConfig
from papayya.errors import BadArgument, ItemWorked, SetupError, WrongState
from papayya.workflows.signals import read_ruling


class Resumed(TypedDict):
    run_id: str
    status: str
    redriven: bool
    """Whether a worker can continue the item. If not, it goes on when its caller opens it again."""
    reexecuting: int
    """How many recorded steps will run again."""


class Replayed(TypedDict):
    run_id: str
    """The new item's id."""
    replayed_from: str
    status: str
    reused_steps: int
    """How many steps the new item will reuse, if today's code makes the same calls."""


class AsyncItems(AsyncItemEvents):
    """Submits single items, reads them and acts on them. Its methods are those of `client.items`."""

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
        stream: bool = False,
    ) -> ItemRecord:
        """Submit an item to the workers that have this agent, and return its record without waiting.

        The item stays queued until such a worker takes it.

        Args:
            agent_id: The agent's name.
            input: Any value that can be stored. The worker checks it against the agent's parameters.
            item_id: Your own key for the item, such as a ticket's number. It need not be unique.
            model: A model's name, which is only recorded.
            max_steps: The most LLM steps that the item may make, in place of the agent's limit.
            budget_cents: The item's budget in cents, in place of the agent's.
            callback_url: An http or https address that is sent the item's final record.
            parent_run_id: The id of the item's parent. It defaults to that of the active item or its run.
            partition_key: The tenant that the item belongs to.
            metadata: Values of your own, which are kept in the record.
            stream: Have an `Agent` ask its model to stream, so that `events` gives each token as it comes.

        Raises:
            PapayyaAPIError: 400 for a bad argument, or an input that cannot be stored.

        Example:
            item = client.items.create("summarise", "Some text", item_id="T-1")
            print(client.items.wait(item["id"])["output"])
        """
        with as_bad_request():
            check_value("max_steps", max_steps, Count)
            check_url("callback_url", callback_url)
            config = DurableRunConfig(agent_id, None, metadata, None, item_id, partition_key, parent_run_id)
            row, text, tree = new_item(
                config,
                input,
                self._settings.task_queue,
                model=model,
                max_steps=max_steps,
                budget_nanos=to_nanos("budget_cents", budget_cents, per_dollar=100),
                callback_url=callback_url,
                streams=bool(stream),
            )
        await self._call(self._submit(row, text, previews.preview(tree, "input")))
        return item_record(row, item_rows.ItemValues(input=text))

    async def cancel(self, run_id: str, *, by: str | None = None) -> ItemRecord:
        """Stop an unfinished item, and its children.

        Its async steps are interrupted. A sync step in flight runs to its end and is recorded.

        Raises:
            PapayyaAPIError: 409 if the item has already finished.
        """
        return await self._record(await self._decide(run_id, "cancel", by))

    async def resume(self, run_id: str, *, budget_usd: float | None = None, by: str | None = None) -> Resumed:
        """Let a paused item go on.

        Args:
            run_id: The item's id.
            budget_usd: The item's new budget in dollars, which includes what it has already spent.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 409 if the item is not paused.
        """
        with as_bad_request():
            to_nanos("budget_usd", budget_usd)
        recorded = await self._read(ledger_rows.load_entries, (await self._row(run_id)).id)
        latest = {entry.label: entry for entry in entries.split(recorded)[0]}
        row = (await self._decide(run_id, "resume", by, budget_usd=budget_usd and float(budget_usd))).row
        again = sum(not (entries.can_serve(each) or call_notes(each).superseded) for each in latest.values())
        return Resumed(
            run_id=row.id, status=str(row.status), redriven=row.call_style is not None, reexecuting=again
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
        """Approve a tool call that waits for a person, so that it runs.

        Args:
            run_id: The item's id.
            call_id: Which call to approve. It may be left out if the item has only ever asked once.
            always: Also approve the tool's other calls in this item.
            arguments: Run the tool with these arguments, in place of all those that the model gave.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 409 if the call has already been decided, since the first valid decision
                wins, and 400 if `arguments` do not fit the tool, or the agent requires a `by`.
        """
        fields = {"call_id": call_id, "always": always, "arguments": arguments, "by": by}
        return await self._answer_call(run_id, "approve", fields)

    async def reject(
        self,
        run_id: str,
        call_id: str | None = None,
        *,
        always: bool = False,
        message: str | None = None,
        by: str | None = None,
    ) -> ItemRecord:
        """Reject a tool call that waits for a person. The agent goes on without running it.

        Args:
            run_id: The item's id.
            call_id: Which call to reject. It may be left out if the item has only ever asked once.
            always: Also reject the tool's other calls in this item.
            message: What the model reads as the call's result.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 409 if the call has already been decided.
        """
        fields = {"call_id": call_id, "always": always, "message": message, "by": by}
        return await self._answer_call(run_id, "reject", fields)

    async def quarantine(self, run_id: str, reason: str, *, by: str | None = None) -> ItemRecord:
        """Set an unfinished item aside, with all its state, until it is released or discarded.

        Raises:
            PapayyaAPIError: 400 if `reason` is blank, and 409 if the item is finished or quarantined.
        """
        if not isinstance(reason, str) or not reason.strip():
            raise BadArgument("A quarantine needs a reason. Say why the item is being held.")
        return await self._record(await self._decide(run_id, "quarantine", by, reason=reason))

    async def release(self, run_id: str, *, by: str | None = None) -> ItemRecord:
        """Let a quarantined item go on. Any other item is refused with a 409."""
        return await self._record(await self._decide(run_id, "release", by))

    async def discard(self, run_id: str, *, by: str | None = None) -> ItemRecord:
        """Cancel a quarantined item. Any other item is refused with a 409."""
        return await self._record(await self._decide(run_id, "discard", by))

    async def dismiss(self, run_id: str, *, by: str | None = None) -> ItemRecord:
        """Take a failed or degraded item out of triage, as `skipped`. Its status does not change."""
        return await self._dispose(run_id, "skipped", by)

    async def acknowledge(self, run_id: str, *, by: str | None = None) -> ItemRecord:
        """Take a failed or degraded item out of triage, as `acknowledged`. Its status does not change."""
        return await self._dispose(run_id, "acknowledged", by)

    async def replay(
        self,
        run_id: str,
        *,
        from_step: str | int | None = None,
        force: bool = False,
        fresh: bool = False,
        by: str | None = None,
    ) -> Replayed:
        """Submit a new item with the same input as a finished one, for a worker to run under today's code.

        The new item reuses the `ok` steps before the first step that was not `ok`. Every later step runs
        again, side effects included. A quarantined item can be replayed too, which discards it.

        A child is replayed through its parent, whose replay is returned. That keeps the children that worked.

        Args:
            run_id: The id of the item to replay.
            from_step: The first step to run again: its label, or its position from 1.
            force: Replay an item even if it worked, or was replayed before.
            fresh: Reuse no step.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 409 if the item cannot be replayed, and 400 if it has no such step.
        """
        if fresh and from_step is not None:
            raise BadArgument("fresh reuses no step, so it cannot be given with from_step.")
        source, workflows = (await self._find(run_id)).row, await self._workflows()
        replay = functools.partial(replays.replay, task_queue=workflows.task_queue, by=checked_by(by))
        try:
            row, reused = await self._write(replay, source.id, from_step=from_step, fresh=fresh, force=force)
        except ItemWorked as error:
            raise error.with_remedy("To run it again all the same, use force=True.") from None
        input = (await self._read(item_rows.values_of, row.id)).input or "null"
        try:
            await self._call(workflows.ensure_workflow(row, previews.preview(json.loads(input), "input")))
            await self._call(close_source(workflows, source))
        except SetupError as error:
            logger.warning("Replay %s is stored, and a worker will start it once it can. %s", row.id, error)
        return Replayed(
            run_id=row.id,
            replayed_from=row.replayed_from or source.id,
            status=str(row.status),
            reused_steps=reused,
        )

    async def _answer_call(self, key: str, action: Action, fields: dict[str, Any]) -> ItemRecord:
        with as_bad_request(f"Cannot {action}: "):
            ruling = approval_rows.Ruling(**read_ruling(action, fields).model_dump())
        row = (await self._find(key)).row
        await self._read(approval_rows.check_ruling, row, ruling, checked_by(fields["by"]))
        decision = decisions.Decision(action, ruling=ruling, by=fields["by"])
        return await self._record(await self._send(row, decision))

    async def _dispose(self, key: str, disposition: Disposition, by: str | None) -> ItemRecord:
        row = await self._write(triage.dispose_by, (await self._row(key)).id, disposition, checked_by(by))
        return await self._record(ItemReading(row))

    async def _decide(self, key: str, action: Action, by: str | None, **fields: Any) -> ItemReading:
        """Check that the item's status allows the action, and then apply it."""
        decision, current = decisions.Decision(action, by=checked_by(by), **fields), await self._find(key)
        if refusal := await self._read(decisions.refusal_of, current.row, action):
            raise WrongState(refusal)
        if not current.in_ledger:
            await self._write(item_rows.create, current.row, None)
        return await self._send(current.row, decision)

    async def _send(self, row: item_rows.ItemRow, decision: decisions.Decision) -> ItemReading:
        workflows = await self._workflows()
        row = await self._call(operator_actions.apply_decision(workflows, row.id, decision))
        if row.run_id != row.id:
            await self._call(operator_actions.wake_run(workflows, row.run_id))
        return ItemReading(row)

    async def _submit(self, row: item_rows.ItemRow, input: str, preview: Any) -> None:
        workflows = await self._connections.workflows()
        await workflows.ledger.write(item_rows.create, row, input)
        try:
            await workflows.ensure_workflow(row, preview)
        except RPCError:
            # The caller will believe that nothing was submitted, so delete the item. If a worker already
            # has it, the submission worked after all.
            if await workflows.ledger.write(item_rows.delete_unstarted, row.id):
                raise


class Items(Blocking):
    """Submits single items, reads them and acts on them.

    A method's first argument is an item's id, even where it is called `run_id`. Your own `item_id` works
    too, and means the newest item that has it. A refusal raises `PapayyaAPIError`, whose `status` is 400
    (bad argument), 404 (unknown id) or 409 (wrong state). Each method that acts on an item takes `by`, the
    person to record in its `decisions`.
    """

    _async_class = AsyncItems
    create = blocking(AsyncItems.create)
    get = blocking(AsyncItems.get)
    resolve = blocking(AsyncItems.resolve)
    list = blocking(AsyncItems.list)
    steps = blocking(AsyncItems.steps)
    stream = blocking_iterator(AsyncItems.stream)
    events = blocking_iterator(AsyncItems.events)
    send = blocking(AsyncItems.send)
    answer = blocking(AsyncItems.answer)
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
