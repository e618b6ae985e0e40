"""`client.runs`: submits many items as one run, follows it, and acts on it."""

import asyncio
import builtins
import contextlib
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, TypedDict

from temporalio.service import RPCError

from papayya._control import operator_actions
from papayya._fences import to_nanos
from papayya._ledger.commands import caller_runs, retention, submissions
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries, triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._serialization import digests
from papayya._statuses import OPEN, RUN_FINISHED, RunStatus
from papayya._util.clock import timestamp
from papayya._util.log import logger
from papayya._util.options import Count, CountOrZero, MustBe, check_url, check_value
from papayya._util.threads import in_thread, result_of
from papayya.activities._batches.batch_round import cancel_now
from papayya.client._queries import item_reader, item_results, run_facts
from papayya.client._queries.run_diff import RunDiff
from papayya.client.item_factory import describe_item
from papayya.client.replay_runs import ReplayRequest
from papayya.client.resources import base
from papayya.client.resources.base import as_bad_request, blocking
from papayya.client.resources.items import AsyncItems
from papayya.client.resources.run_comparer import RunComparer
from papayya.client.resources.run_decisions import RunDecisions
from papayya.client.resources.run_submitter import RunSubmitter
from papayya.client.submission import batch_fields
from papayya.durable._records.client_records import run_record
from papayya.durable._records.record_types import RunRecord
from papayya.durable.item_creation import check_id
from papayya.durable.types import DurableRunConfig
from papayya.errors import BadArgument, SetupError, WrongState
from papayya.worker._upkeep.reconciler import reconcile_run
from papayya.workflows import messages

_RECONCILE_SECONDS = 3
_Text = Annotated[str | None, MustBe("a text that is not empty", min_length=1)]


class Pruned(TypedDict):
    cutoff: str
    """What was last changed before this time counted as old."""
    runs: int
    items: int
    items_in_triage: int
    """How many of those items nobody had dealt with yet."""
    stray_traces: int
    """Traces that belong to no item. Those of the deleted items go too, and are not counted."""
    reports: int
    sessions: int


class AsyncRuns(RunDecisions):
    """Submits many items as one run, follows it and acts on it. Its methods are those of `client.runs`."""

    async def create(
        self,
        agent_id: str,
        items: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        *,
        name: str | None = None,
        budget_cents_cap: float | None = None,
        concurrency_cap: int | None = None,
        callback_url: str | None = None,
        idempotency_key: str | None = None,
        batch: bool = False,
        batch_deadline: float | timedelta | None = None,
    ) -> RunRecord:
        """Submit many items to the workers as one run, and return its record without waiting.

        The items are streamed into the ledger, and none starts until all are there. If one is refused,
        none is kept.

        Args:
            agent_id: The agent's name.
            items: Dicts of `input` and, optionally, `item_id`, `partition_key` and `metadata`. Under
                `client.aio` this may be an async iterable.
            name: A name to show for the run.
            budget_cents_cap: What the whole run may spend, in cents. The run pauses when it gets there.
            concurrency_cap: The most items in flight at once, across all workers.
            callback_url: An http or https address that is sent the run's final record.
            idempotency_key: Repeating a key returns the same run, and finishes its submission if that
                was cut off.
            batch: Send the model requests through the providers' batch APIs, which cost half and may take
                a day.
            batch_deadline: How long to wait for batches, as a `timedelta` or in seconds. The rest then goes
                live.

        Raises:
            PapayyaAPIError: 400 for a bad argument or item.

        Example:
            run = client.runs.create("summarise", [{"input": text} for text in texts])
            print(client.runs.wait(run["id"])["counts"])
        """
        with as_bad_request():
            describe_item(DurableRunConfig(agent_id), None)
            for what, text in (("name", name), ("idempotency_key", idempotency_key)):
                if text is not None:
                    check_id(what, text)
            check_value("concurrency_cap", concurrency_cap, Count)
            check_url("callback_url", callback_url)
            cap = to_nanos("budget_cents_cap", budget_cents_cap, per_dollar=100)
            batching = batch_fields(batch, batch_deadline)
            kinds = (Iterable,) if self._blocks else (Iterable, AsyncIterable)
            if isinstance(items, str | bytes | Mapping) or not isinstance(items, kinds):
                raise ValueError(f"items must be an iterable of dicts, not a {type(items).__name__}.")
        keyed = digests.id_for((await self._workflows()).ledger.id, agent_id, idempotency_key)
        run = run_rows.RunRow(
            id=str(uuid.uuid4()) if idempotency_key is None else keyed,
            agent=agent_id,
            name=name,
            task_queue=self._settings.task_queue,
            cap_nanos=cap,
            concurrency_cap=concurrency_cap,
            callback_url=callback_url,
            **batching,
        )
        if not await self._write(submissions.begin, run):
            return await self.get(run.id)
        await self._sibling(RunSubmitter).submit(run, items)
        return await self._record(run.id)

    async def get(self, run_id: str) -> RunRecord:
        """Return a run's record: its status, its items counted by status, and its cost."""
        await self._reconcile(await self._find(run_id))
        return await self._record(run_id)

    async def list(
        self, *, agent: str | None = None, item_id: str | None = None, limit: int | None = None
    ) -> builtins.list[RunRecord]:
        """Return the runs that match every filter, newest first.

        Args:
            agent: Only this agent's runs.
            item_id: Only the runs that have an item with this key.
            limit: The most records to return. By default there is no limit.
        """
        check_value("limit", limit, CountOrZero, BadArgument)
        key = None if item_id is None else str(item_id)
        found = await self._read(summaries.newest, agent=agent, item_id=key, limit=limit)
        served = await self._read(hosts.served_queues)
        return [
            await self.get(each.run.id) if _has_lost_caller(each) else self._as_record(each, served)
            for each in await self._read(lambda db: [summaries.summarise(db, run) for run in found])
        ]

    async def wait(self, run_id: str, *, timeout: float | None = None) -> RunRecord:
        """Wait until a run has finished, or cannot go on without a person, and return its record.

        Args:
            run_id: The run's id.
            timeout: The longest to wait, in seconds. By default there is no limit.

        Raises:
            TimeoutError: The time ran out. The message says what the run is waiting for.
        """
        run, started = await self._find(run_id), time.monotonic()
        checked, pause, warned = started, 0.02, False
        while not await self._read(summaries.is_idle, run.id):
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                record = await self._record(run.id)
                why = record["reason"] or ", ".join(f"{n} {key}" for key, n in record["counts"].items())
                raise TimeoutError(f"Run {run.id!r} is still {record['status']} after {timeout:g} s: {why}.")
            if time.monotonic() - checked > _RECONCILE_SECONDS:
                run, checked = await self._find(run.id), time.monotonic()
                await self._reconcile(run, with_items=False)
                queue = messages.agent_queue(run.task_queue or self._settings.task_queue, run.agent)
                is_unserved = queue not in await self._read(hosts.served_queues)
                is_half_submitted = run.task_queue and not run.exhausted
                if not warned and run.host_id is None and (is_half_submitted or is_unserved):
                    warned = True
                    if reason := (await self._record(run.id))["reason"]:
                        logger.warning("Run %s is not running: %s", run.id, reason)
            await self._call(asyncio.sleep(pause if timeout is None else min(pause, timeout - waited)))
            pause = min(pause * 1.5, 0.3)
        return await self._record(run.id)

    async def results(self, run_id: str) -> AsyncIterator[item_results.ItemResult]:
        """Yield the result of each of a run's items, in the order of their inputs, without waiting.

        Each result is a dict of `item_id`, `status`, `outcome`, `reason`, `output`, `error` and `cost_usd`.
        An item that was replayed gives the result of its replay, unless that failed or was cancelled.
        """
        ids = await self._read(caller_runs.in_row_order, (await self._find(run_id)).id)
        for start in range(0, len(ids), item_results.PAGE):
            page = await self._read(item_results.read, ids[start : start + item_results.PAGE])
            for result in page.values():
                yield result

    async def diff(
        self,
        a: str,
        b: str,
        *,
        expected: str | None = None,
        field: str | None = None,
        limit: int | None = 100,
    ) -> RunDiff:
        """Compare two runs: which rows changed and how, and their outcomes, cost and time.

        Rows are paired by their `item_id`, or by their content if they have only numbers.

        Args:
            a: The id of the first run, which is usually the earlier.
            b: The id of the second run.
            expected: A column of the runs' input that has each row's right answer. With it, each run is given
                its `accuracy`.
            field: The field of a result that is graded. By default it is the field that is named like the
                column, or the only field.
            limit: The most changed rows to list in `rows`, or `None` for all. All are counted.

        Raises:
            PapayyaAPIError: 400 if there is no such column or field.

        Example:
            diff = client.runs.diff("v1", "v2", expected="label")
            print(diff["changed"], diff["a"]["accuracy"], diff["b"]["accuracy"])
        """
        check_value("limit", limit, CountOrZero, BadArgument)
        for name, text in (("expected", expected), ("field", field)):
            check_value(name, text, _Text, BadArgument)
        if field is not None and expected is None:
            raise BadArgument("A field is graded against a column, so name the expected column too.")
        shown = range(2**31 if limit is None else limit)
        return await self._sibling(RunComparer).compare(str(a), str(b), expected, field, shown)

    async def resume(
        self, run_id: str, *, budget_usd: float | None = None, live: bool = False, by: str | None = None
    ) -> RunRecord:
        """Lift a run's pause, and resume its paused items.

        Args:
            run_id: The run's id.
            budget_usd: The run's new cap in dollars, which includes what it has already spent.
            live: Put no more of its requests in batches. The batches that are out are left to finish.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 409 if nothing is paused, the run was cancelled, or it needs a higher cap.
        """
        with as_bad_request():
            cap = to_nanos("budget_usd", budget_usd)
        run = await self._find(run_id)
        if await self._is_single(run):
            await self._sibling(AsyncItems).resume(run.id, budget_usd=budget_usd, by=by)
        else:
            workflows = await self._workflows()
            async with self._recorded(run, "resume", by, budget_usd):
                await self._call(operator_actions.resume_run(workflows, run.id, cap, goes_live=live))
        return await self._record(run.id)

    async def cancel(self, run_id: str, *, by: str | None = None) -> RunRecord:
        """Stop a run's unfinished items. Those that have finished keep their results.

        The run's batches are cancelled too. An item that has its reply from one still finishes, if it needs
        no further step. Cancelling the run a second time cancels such items as well. `by` is who decided.

        Raises:
            PapayyaAPIError: 409 if the run has already finished.
        """
        run = await self._find(run_id)
        if await self._is_single(run):
            await self._sibling(AsyncItems).cancel(run.id, by=by)
            return await self._record(run.id)
        status = (await self._record(run.id))["status"]
        is_collecting = await self._read(run_rows.has_replies_to_collect, run)
        if status in RUN_FINISHED and (run.delivered or not run.cancelled) and not is_collecting:
            raise WrongState(f"Cannot cancel run {run.id!r}: it is already {status}.")
        workflows = await self._workflows()
        async with self._recorded(run, "cancel", by):
            await self._write(run_rows.update, run.id, cancelled=True)
        if run.task_queue:
            with contextlib.suppress(SetupError):  # Its workflow also ends once it reads the ledger.
                await self._call(workflows.cancel(run.id))
        if run.batch_since is not None:  # No host may be up to do this.
            await self._call(
                result_of(in_thread(partial(cancel_now, workflows.ledger, run.id), name="papayya-batches"))
            )
        keeps_replies = not (is_collecting and run.delivered)
        await self._call(operator_actions.cancel_run(workflows, run.id, keeps_replies=keeps_replies))
        return await self._record(run.id)

    async def replay(
        self,
        run_id: str,
        *,
        tenant: str | None = None,
        outcome: str = "not_ok",
        fresh: bool = False,
        cluster: str | None = None,
        reason: str | None = None,
        concurrency_cap: int | None = None,
        by: str | None = None,
    ) -> RunRecord:
        """Submit a new run that replays some of a run's finished items, and return the new run's record.

        Items that were already triaged are left out. But with `fresh`, an item that has been replayed is
        replayed again, if its latest replay matches. The new run has the same cap.
        As its items finish, its record counts `recovered`, `still_not_ok`, `newly_broken` and `still_ok`.

        Args:
            run_id: The id of the run to replay. It may still be running.
            tenant: Only the items with this `partition_key`.
            outcome: Which items to replay: `not_ok`, `degraded`, `failed`, `cancelled` or `any`.
            fresh: Reuse no recorded step.
            cluster: Only the items of this cluster, as `triage.clusters` names it.
            reason: Only the items whose reason has this text in it, in any case.
            concurrency_cap: The most items in flight at once. It defaults to the run's own.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 409 if items match, but none has a stored call that a worker could repeat.
        """
        base.check_choice("outcome", outcome, triage.OUTCOMES)
        check_value("reason", reason, _Text, BadArgument)
        check_value("concurrency_cap", concurrency_cap, Count, BadArgument)
        asked = ReplayRequest(
            run_id=str(run_id),
            outcome=outcome,
            fresh=fresh,
            concurrency=concurrency_cap,
            tenant=tenant,
            cluster=cluster,
            reason=reason,
            by=base.checked_by(by),
        )
        new_id, _ = await self._sibling(RunSubmitter).replay(asked)
        return await self._record(new_id)

    async def prune(self, *, older_than: timedelta, dry_run: bool, sessions: bool = False) -> Pruned:
        """Delete old finished runs with their items, steps and traces, and old evaluation reports.

        Unfinished work, memories, knowledge and each agent's last report are always kept. So is a run that
        is tied to a kept one by a replay or as its parent or child, or that an unfinished run reuses.

        Args:
            older_than: How long ago something must have last changed.
            dry_run: `True` only counts, and `False` deletes. It has no default, as deleting is final.
            sessions: Also delete the sessions that have been idle for that long.

        Returns:
            How much was old enough to delete. A run that is continued meanwhile is counted, but kept.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise BadArgument(f"older_than must be a timedelta of zero or more, not {older_than!r}.")
        cutoff = max(time.time() - older_than.total_seconds(), 0)
        runs = await self._read(retention.old_runs, cutoff)
        others = await self._read(retention.old_rows, cutoff, sessions=sessions)
        counts = {noun: await self._read(retention.count, *rows) for noun, rows in others.items()}
        pruned = Pruned(
            cutoff=timestamp(cutoff),
            runs=len(runs),
            items=sum(runs.values()),
            items_in_triage=await self._read(retention.untriaged, runs),
            stray_traces=counts["stray trace"],
            reports=counts["report"],
            sessions=counts.get("session", 0),
        )
        if not dry_run:
            ids = [*runs]
            for start in range(0, len(ids), retention.PAGE):
                while await self._write(retention.delete_runs, ids[start : start + retention.PAGE], cutoff):
                    pass
            for rows in others.values():
                while await self._write(retention.delete_some, *rows):
                    pass
            await self._write(retention.delete_old_starts)
        return pruned

    async def _find(self, id: str) -> run_rows.RunRow:
        return await self._read(run_facts.find_run, str(id))

    async def _is_single(self, run: run_rows.RunRow) -> bool:
        """Whether the run is only an item that was created directly, and so has no row of its own."""
        return await self._read(run_rows.get, run.id) is None

    async def _reconcile(self, run: run_rows.RunRow, *, with_items: bool = True) -> None:
        """Bring the ledger up to date with what Temporal knows of the run, and of its open items."""
        if run.task_queue and run.exhausted and not run.delivered:
            try:
                await self._call(reconcile_run(await self._workflows(), run))
            except (SetupError, RPCError) as error:
                logger.warning("The run is shown as the ledger last saw it. %s", error)
                return
        if with_items or not run.task_queue:
            most = item_reader.MAX_RECONCILED
            rows = await self._read(item_rows.search, run_id=run.id, statuses=OPEN, admitted=True, limit=most)
            await self._call(item_reader.refresh(self._connections, rows))

    async def _record(self, id: str) -> RunRecord:
        summary = await self._read(summaries.summarise, await self._find(id))
        return self._as_record(summary, await self._read(hosts.served_queues))

    def _as_record(self, summary: summaries.RunSummary, served: Mapping[str, int]) -> RunRecord:
        return run_record(summary, run_facts.waiting(summary, self._settings.task_queue, served))


def _has_lost_caller(summary: summaries.RunSummary) -> bool:
    """Whether the run's caller has gone, and left items that the ledger still has as running."""
    has_dead_host = summary.run.host_id is not None and not summary.has_live_caller
    return summary.status == RunStatus.RUNNING and has_dead_host


class Runs(base.Blocking):
    """Submits many items as one run, follows it and acts on it.

    An item that was created directly counts as a run of one, with the item's id. A method that is given an
    unknown id raises `PapayyaAPIError` with the status 404.
    """

    _async_class = AsyncRuns
    create = blocking(AsyncRuns.create)
    get = blocking(AsyncRuns.get)
    list = blocking(AsyncRuns.list)
    wait = blocking(AsyncRuns.wait)
    results = base.blocking_iterator(AsyncRuns.results)
    diff = blocking(AsyncRuns.diff)
    resume = blocking(AsyncRuns.resume)
    cancel = blocking(AsyncRuns.cancel)
    replay = blocking(AsyncRuns.replay)
    decisions = blocking(AsyncRuns.decisions)
    prune = blocking(AsyncRuns.prune)
