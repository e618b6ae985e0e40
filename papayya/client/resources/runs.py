"""`client.runs`: submits many items as one run, follows it, and acts on it."""

import asyncio
import builtins
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from temporalio.service import RPCError

from papayya._control import operator_actions
from papayya._fences import to_nanos
from papayya._ledger.commands import replays, submissions
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries, triage
from papayya._ledger.reports.summaries import RunSummary
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests
from papayya._settings import Settings
from papayya._util.options import check_callback_url, check_count
from papayya.client import replay_runs
from papayya.client._queries import item_reader, run_facts
from papayya.client.item_factory import describe_item
from papayya.client.resources.base import Blocking, Resource, as_bad_request, blocking, check_choice
from papayya.client.resources.items import AsyncItems
from papayya.client.submission import SubmissionPages
from papayya.durable._records.client_records import RunRecord, run_record
from papayya.durable.item_creation import check_id
from papayya.durable.types import DurableRunConfig
from papayya.errors import PapayyaAPIError, SetupError
from papayya.worker._upkeep.reconciler import reconcile_run
from papayya.workflows import messages

logger = logging.getLogger("papayya")

_RECONCILE_SECONDS = 3


class AsyncRuns(Resource):
    """An item that was created directly is a run of one, with the item's id."""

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
    ) -> RunRecord:
        """Submit dicts of `input` and, optionally, `item_id`, `partition_key` and `metadata`.

        They are streamed into the ledger, and none starts until all are there. If one is refused, none
        is kept. A repeated `idempotency_key` gives the same run, completing it if that was cut off.
        """
        with as_bad_request():
            describe_item(DurableRunConfig(agent_id), None)
            for what, text in (("name", name), ("idempotency_key", idempotency_key)):
                if text is not None:
                    check_id(what, text)
            check_count("concurrency_cap", concurrency_cap)
            check_callback_url(callback_url)
            cap = to_nanos("budget_cents_cap", budget_cents_cap, per_dollar=100)
            kinds = (Iterable,) if self._blocks else (Iterable, AsyncIterable)
            if isinstance(items, str | bytes | Mapping) or not isinstance(items, kinds):
                raise ValueError(f"items must be an iterable of dicts, not a {type(items).__name__}.")
        workflows = await self._workflows()
        keyed = digests.id_for(workflows.ledger.id, agent_id, idempotency_key)
        run = RunRow(
            id=str(uuid.uuid4()) if idempotency_key is None else keyed,
            agent=agent_id,
            name=name,
            task_queue=self._settings.task_queue,
            cap_nanos=cap,
            concurrency_cap=concurrency_cap,
            callback_url=callback_url,
        )
        if not await self._write(submissions.begin, run):
            return await self.get(run.id)
        try:
            await self._store(run, items)
        except (Exception, KeyboardInterrupt, asyncio.CancelledError):
            with contextlib.suppress(SetupError):
                while not await self._write(submissions.withdraw, run.id):
                    pass
            raise
        return await self._launch(run)

    async def get(self, run_id: str) -> RunRecord:
        await self._reconcile(await self._find(run_id))
        return await self._record(run_id)

    async def list(
        self, *, agent: str | None = None, item_id: str | None = None, limit: int | None = None
    ) -> builtins.list[RunRecord]:
        """Newest first. `item_id` finds the runs that have an item with that key."""
        with as_bad_request():
            check_count("limit", limit, 0)
        key = None if item_id is None else str(item_id)
        found = await self._read(summaries.newest, agent=agent, item_id=key, limit=limit)
        served = await self._read(hosts.served_queues)
        described = await self._read(lambda db: [summaries.summarise(db, run) for run in found])
        return [
            await self.get(each.run.id)
            if _may_be_dead(each)
            else run_record(each, self._waiting(each, served))
            for each in described
        ]

    async def wait(self, run_id: str, *, timeout: float | None = None) -> RunRecord:
        """The record, once nothing more can happen without a person. Else `TimeoutError` after `timeout`."""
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
                served = await self._read(hosts.served_queues)
                stuck = run.task_queue and not run.exhausted
                if not warned and run.host_id is None and (stuck or self._queue_of(run) not in served):
                    warned = True
                    if reason := (await self._record(run.id))["reason"]:
                        logger.warning("Run %s is not running: %s", run.id, reason)
            await self._call(asyncio.sleep(pause if timeout is None else min(pause, timeout - waited)))
            pause = min(pause * 1.5, 0.3)
        return await self._record(run.id)

    async def resume(self, run_id: str, *, budget_usd: float | None = None) -> RunRecord:
        """Lift the run's pause and resume its paused items. `budget_usd` is its new cap, in all."""
        with as_bad_request():
            cap = to_nanos("budget_usd", budget_usd)
        run = await self._find(run_id)
        if await self._is_single(run):
            await self._items.resume(run.id, budget_usd=budget_usd)
        else:
            await self._call(operator_actions.resume_run(await self._workflows(), run.id, cap))
        return await self._record(run.id)

    async def cancel(self, run_id: str) -> RunRecord:
        """Stop the run's unfinished items. Those that have finished keep their results."""
        run = await self._find(run_id)
        if await self._is_single(run):
            await self._items.cancel(run.id)
            return await self._record(run.id)
        status = (await self._record(run.id))["status"]
        if status in summaries.FINISHED and (run.delivered or not run.cancelled):
            raise PapayyaAPIError(409, f"Cannot cancel run {run.id!r}: it is already {status}.")
        workflows = await self._workflows()
        await self._write(run_rows.update, run.id, cancelled=True)
        if run.task_queue:
            with contextlib.suppress(SetupError):  # Its workflow also ends once it reads the ledger.
                await self._call(workflows.cancel(run.id))
        await self._call(operator_actions.cancel_run(workflows, run.id))
        return await self._record(run.id)

    async def replay(
        self,
        run_id: str,
        *,
        tenant: str | None = None,
        outcome: str = "not_ok",
        fresh: bool = False,
        cluster: str | None = None,
    ) -> RunRecord:
        """Submit a new run that replays a slice of this one, leaving out items already triaged.

        It has the same cap and `concurrency_cap`. Its record reports what changed, as its items finish.
        """
        check_choice("outcome", outcome, triage.OUTCOMES)
        slice = Slice(
            run_id=str(run_id), partition_key=tenant, outcome=outcome, cluster=cluster, finished=True
        )
        return await self._replay(slice, fresh=fresh)

    async def _replay(self, slice: Slice, *, fresh: bool) -> RunRecord:
        source, workflows = await self._find(str(slice.run_id)), await self._workflows()
        await self._read(replays.check_stored, slice)
        run = replay_runs.run_for(source, workflows.task_queue)
        await self._write(run_rows.create, run)
        try:
            await self._call(replay_runs.add_slice(workflows.ledger, run, slice, fresh=fresh))
        finally:
            record = await self._launch(run)  # Its sources are marked, so what is there must run.
        return record

    @property
    def _items(self) -> AsyncItems:
        return AsyncItems(self._settings, blocks=self._blocks)

    async def _store(self, run: RunRow, given: Iterable[object] | AsyncIterable[object]) -> None:
        pages = SubmissionPages(run)
        if isinstance(given, Iterable):
            for item in given:
                if pages.add(item):
                    await self._write(submissions.add, run.id, pages.next_page())
        else:
            async for item in given:
                if pages.add(item):
                    await self._write(submissions.add, run.id, pages.next_page())
        await self._write(submissions.add, run.id, pages.next_page())

    async def _launch(self, run: RunRow) -> RunRecord:
        await self._write(run_rows.update, run.id, exhausted=True)
        try:
            await self._call((await self._workflows()).start_run(run))
        except SetupError as error:
            logger.warning("Run %s is stored, and a worker will start it once it can. %s", run.id, error)
        return await self._record(run.id)

    async def _find(self, id: str) -> RunRow:
        if run := await self._read(summaries.find, str(id)):
            return run
        item = await self._read(item_rows.get, str(id))
        hint = (
            f"That is an item of run {item.run_id!r}."
            if item
            else "Give its whole id, and check PAPAYYA_DATABASE_URL."
        )
        raise PapayyaAPIError(404, f"There is no run {id!r} in this ledger. {hint}")

    async def _is_single(self, run: RunRow) -> bool:
        return await self._read(run_rows.get, run.id) is None

    async def _reconcile(self, run: RunRow, *, with_items: bool = True) -> None:
        if run.task_queue and run.exhausted and not run.delivered:
            try:
                await self._call(reconcile_run(await self._workflows(), run))
            except (SetupError, RPCError) as error:
                logger.warning("The run is shown as the ledger last saw it. %s", error)
                return
        if with_items or not run.task_queue:
            moving = await self._read(
                item_rows.search,
                run_id=run.id,
                statuses=item_rows.OPEN,
                admitted=True,
                limit=item_reader.MAX_RECONCILED,
            )
            await self._call(item_reader.refresh(self._project, moving))

    async def _record(self, id: str) -> RunRecord:
        summary = await self._read(summaries.summarise, await self._find(id))
        return run_record(summary, self._waiting(summary, await self._read(hosts.served_queues)))

    def _queue_of(self, run: RunRow) -> str:
        return messages.agent_queue(run.task_queue or self._settings.task_queue, run.agent)

    def _waiting(self, summary: RunSummary, served: Mapping[str, int]) -> str | None:
        return run_facts.waiting(summary, self._settings.task_queue, served)


async def replay_slice(settings: Settings, slice: Slice, *, fresh: bool = False) -> RunRecord:
    """Do as `runs.replay` does, for any slice of one run's finished items."""
    return await AsyncRuns(settings)._replay(slice, fresh=fresh)


def _may_be_dead(summary: RunSummary) -> bool:
    """Whether its caller has gone, leaving items that the ledger still has as running."""
    return summary.status == "running" and summary.run.host_id is not None and not summary.has_live_caller


class Runs(Blocking):
    twin = AsyncRuns
    create = blocking(AsyncRuns.create)
    get = blocking(AsyncRuns.get)
    list = blocking(AsyncRuns.list)
    wait = blocking(AsyncRuns.wait)
    resume = blocking(AsyncRuns.resume)
    cancel = blocking(AsyncRuns.cancel)
    replay = blocking(AsyncRuns.replay)
