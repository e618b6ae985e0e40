"""`client.triage`: finds the items that need a person, and deals with them a cluster at a time."""

import builtins
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from papayya._control.operator_actions import for_each
from papayya._fences import Fence
from papayya._ledger.reports import triage
from papayya._statuses import Disposition
from papayya._util.options import CountOrZero, check_options, check_value, whole_number
from papayya.client._queries import triage_targets
from papayya.client._queries.triage_targets import Selection, Targets
from papayya.client.replay_runs import ReplayRequest
from papayya.client.resources import base
from papayya.client.resources.base import as_bad_request, blocking, checked_by
from papayya.client.resources.items import AsyncItems
from papayya.client.resources.run_submitter import RunSubmitter
from papayya.client.resources.runs import AsyncRuns
from papayya.durable._records.client_records import cluster_record, triage_row
from papayya.durable._records.record_types import ClusterRecord, TriageRow
from papayya.errors import BadArgument, CallsNotStored, PapayyaAPIError, WrongState

MAX_PAGE = 200

_Job = Callable[[], Awaitable[tuple[str, int]]]
"""One piece of an action. It returns the id of the run that it changed or made, and a number of items."""


class TriagePage(TypedDict):
    items: list[TriageRow]
    next_cursor: str | None
    """Pass it as `cursor` for the next page. It is `None` on the last page."""
    total: int


class TriageResult(TypedDict):
    action: str
    """`replayed`, `resumed`, `released`, `dismissed`, `discarded`, `acknowledged` or `cancelled`."""
    count: int
    """How many items were dealt with."""
    remaining: int
    """How many of the selected items were not, because of a refusal or the `limit`."""
    refusals: list[str]
    run_ids: list[str]
    """The runs to wait for: a replay's new runs, and otherwise the runs of the items."""
    agent: str
    cause: str | None


class AsyncTriage(base.Resource):
    """Finds the items that need a person, and deals with them. Its methods are those of `client.triage`."""

    async def list(
        self,
        *,
        partition_key: str | None = None,
        tenant: str | None = None,
        kind: str = "all",
        cursor: str | None = None,
        limit: int = 50,
        agent: str | None = None,
        run_id: str | None = None,
        cluster: str | None = None,
    ) -> TriagePage:
        """Return a page of the items that need a person, newest first.

        Args:
            partition_key: Only this tenant's items.
            tenant: Another name for `partition_key`.
            kind: `all`, `dlq` (failed or degraded), `quarantine`, `paused`, `approval` or `question`.
            cursor: The `next_cursor` of the page before.
            limit: The size of the page, up to 200. With 0, the items are only counted.
            agent: Only this agent's items.
            run_id: Only the items of this run. Here it is a run's id, not an item's.
            cluster: Only the items of this cluster.
        """
        slice = _slice(partition_key, tenant, kind, agent=agent, run_id=run_id, cluster=cluster)
        rows, following = await self._page(slice, cursor, limit, lowest=0)
        return TriagePage(items=rows, next_cursor=following, total=await self._read(triage.total, slice))

    async def iter(
        self,
        *,
        partition_key: str | None = None,
        tenant: str | None = None,
        kind: str = "all",
        page_size: int = 50,
        agent: str | None = None,
        run_id: str | None = None,
        cluster: str | None = None,
    ) -> AsyncIterator[TriageRow]:
        """Yield every item that needs a person, newest first. The filters are those of `list`.

        You may deal with each item as it comes. Doing so skips none of the others.
        """
        slice, cursor = _slice(partition_key, tenant, kind, agent=agent, run_id=run_id, cluster=cluster), None
        while True:
            rows, cursor = await self._page(slice, cursor, page_size, lowest=1)
            for row in rows:
                yield row
            if cursor is None:
                return

    async def clusters(
        self,
        *,
        partition_key: str | None = None,
        tenant: str | None = None,
        kind: str = "all",
        limit: int | None = 200,
        agent: str | None = None,
        run_id: str | None = None,
    ) -> builtins.list[ClusterRecord]:
        """Group the items that need a person by agent, status, step and cause, the largest group first.

        The filters are those of `list`. `limit` is the most clusters to return, or `None` for all.
        """
        check_value("limit", limit, CountOrZero, BadArgument)
        slice = _slice(partition_key, tenant, kind, agent=agent, run_id=run_id)
        return [cluster_record(cluster) for cluster in await self._read(triage.clusters, slice, limit)]

    async def retry(
        self,
        id: str,
        *,
        budget_usd: float | None = None,
        by: str | None = None,
        **selection: Unpack[Selection],
    ) -> TriageResult:
        """Try a cluster's items again: release the quarantined, resume the paused, and replay the rest.

        If one item is refused, the others are still dealt with, and the result lists the refusals. Items
        that a run's cap has paused go on by resuming that whole run, so a `limit` cannot leave any out.

        Args:
            id: A cluster's id from `clusters`, or one item's id.
            budget_usd: In dollars, the new budget of each paused item, or the new cap of each paused run.
            by: Who decided, for the record.
            shown: The cluster record's `shown`, to act on exactly the items that the record counted. Give
                the same `run_id` and `tenant` as you gave to `clusters`.
            run_id: Only the items of this run.
            tenant: Only the items with this `partition_key`.
            limit: The most items to act on. The oldest come first.

        Raises:
            PapayyaAPIError: 404 if there is no such cluster or item. 409 if nothing could be done, if the
                items wait for an approval, or if some of those that were `shown` have left the cluster.
                400 for `shown` with one item, or for `budget_usd` with items that are not paused.

        Example:
            for cluster in client.triage.clusters(kind="dlq"):
                if cluster["error_code"] == "provider_overloaded":
                    client.triage.retry(cluster["id"], shown=cluster["shown"])
        """
        targets, items = await self._targets(id, selection), self._sibling(AsyncItems)
        targets.refuse_approvals()
        if budget_usd is not None and targets.kind != "paused":
            raise BadArgument("budget_usd is for paused items, and these are not paused. Leave it out.")
        if targets.kind == "quarantine":
            return await self._run("released", targets, _item_jobs(targets, items.release, by))
        if targets.kind != "paused":
            return await self._replay(targets, fresh=False, by=by)

        async def resume_run(run_id: str) -> tuple[str, int]:
            await self._sibling(AsyncRuns).resume(run_id, budget_usd=budget_usd, by=by)
            return run_id, len(targets.by_run[run_id])

        if targets.example.fence == Fence.CAP:
            if targets.size > (selection.get("limit") or targets.size):
                raise BadArgument("These items go on only when their whole run does. Leave out limit.")
            jobs: Sequence[_Job] = [partial(resume_run, run_id) for run_id in targets.by_run]
        else:
            jobs = _item_jobs(targets, partial(items.resume, budget_usd=budget_usd), by)
        return await self._run("resumed", targets, jobs)

    async def replay(
        self, id: str, *, fresh: bool = False, by: str | None = None, **selection: Unpack[Selection]
    ) -> TriageResult:
        """Replay a cluster's failed, degraded or quarantined items, on workers.

        A run's finished items are replayed as one new run, under the same cap. Replaying a quarantined item
        discards it. `fresh` reuses no recorded step. The other arguments and the errors are as for `retry`.
        """
        return await self._replay(await self._targets(id, selection), fresh=fresh, by=by)

    async def dismiss(
        self, id: str, *, by: str | None = None, **selection: Unpack[Selection]
    ) -> TriageResult:
        """Give up on a cluster's items: discard the quarantined, and mark the failed or degraded `skipped`.

        Paused items are refused, so use `cancel` for them. The arguments and errors are as for `retry`.
        """
        targets = await self._targets(id, selection)
        if targets.kind != "quarantine":
            return await self._dispose("dismissed", targets, "skipped", by)
        jobs = _item_jobs(targets, self._sibling(AsyncItems).discard, by)
        return await self._run("discarded", targets, jobs)

    async def acknowledge(
        self, id: str, *, by: str | None = None, **selection: Unpack[Selection]
    ) -> TriageResult:
        """Take a cluster's failed or degraded items out of triage, as `acknowledged`.

        The arguments and errors are as for `retry`.
        """
        return await self._dispose("acknowledged", await self._targets(id, selection), "acknowledged", by)

    async def cancel(self, id: str, *, by: str | None = None, **selection: Unpack[Selection]) -> TriageResult:
        """Cancel a cluster's unfinished items. The arguments and errors are as for `retry`."""
        targets = await self._targets(id, selection)
        jobs = _item_jobs(targets, self._sibling(AsyncItems).cancel, by)
        return await self._run("cancelled", targets, jobs)

    async def _targets(self, id: str, selection: Selection) -> Targets:
        with as_bad_request():
            check_options("A triage action", selection, Selection)
        return await self._read(triage_targets.find, str(id), selection)

    async def _replay(self, targets: Targets, *, fresh: bool, by: str | None) -> TriageResult:
        async def submit(request: ReplayRequest) -> tuple[str, int]:
            if request.item is not None:
                return (await self._sibling(AsyncItems).replay(request.item, fresh=fresh, by=by))["run_id"], 1
            run_id, size = await self._sibling(RunSubmitter).replay(request)
            if not size:
                raise CallsNotStored
            return run_id, size

        jobs = [
            partial(submit, request) for request in targets.replay_requests(fresh=fresh, by=checked_by(by))
        ]
        return await self._run("replayed", targets, jobs)

    async def _dispose(
        self, action: str, targets: Targets, disposition: Disposition, by: str | None
    ) -> TriageResult:
        checked_by(by)
        if targets.cluster is None or targets.kind != "dlq":  # The ledger then says why it refuses one.
            await self._write(triage.dispose_by, targets.example.id, disposition, by)
            return _result(action, targets, 1, [targets.example.run_id])
        numbers = tuple(number for own in targets.by_run.values() for number in own.values())
        members = triage.Slice(cluster=targets.cluster, kind="dlq", numbers=numbers)
        count = await self._write(triage.dispose_all, members, disposition, by)
        return _result(action, targets, count, [*targets.by_run])

    async def _run(self, action: str, targets: Targets, jobs: Sequence[_Job]) -> TriageResult:
        """Run the jobs, and go on past any that is refused."""
        done: builtins.list[tuple[str, int]] = []
        refusals: builtins.list[PapayyaAPIError] = []

        async def run(job: _Job) -> None:
            try:
                done.append(await job())
            except PapayyaAPIError as error:
                refusals.append(error)

        if self._blocks:  # There is no event loop to run several on.
            for job in jobs:
                await run(job)
        else:
            await for_each(jobs, run)
        return _result(action, targets, sum(count for _, count in done), [id for id, _ in done], refusals)

    async def _page(
        self, slice: triage.Slice, cursor: str | None, size: int, *, lowest: int
    ) -> tuple[builtins.list[TriageRow], str | None]:
        if type(size) is not int or not lowest <= size <= MAX_PAGE:
            raise BadArgument(f"A page holds from {lowest} to {MAX_PAGE} rows, not {size!r}.")
        if cursor is not None and whole_number(str(cursor)) is None:
            raise BadArgument(f"{cursor!r} is not a cursor. Pass the next_cursor of the last page.")
        if size == 0:
            return [], None
        rows = await self._read(triage.page, slice, before=int(cursor) if cursor else None, limit=size + 1)
        following = str(rows[size - 1].number) if len(rows) > size else None
        return [triage_row(row) for row in rows[:size]], following


def _item_jobs(targets: Targets, act: Callable[..., Awaitable[object]], by: str | None) -> list[_Job]:
    async def job(run_id: str, id: str) -> tuple[str, int]:
        await act(id, by=by)
        return run_id, 1

    return [partial(job, run_id, id) for run_id, own in targets.by_run.items() for id in own]


def _result(
    action: str, targets: Targets, count: int, run_ids: list[str], refusals: Sequence[PapayyaAPIError] = ()
) -> TriageResult:
    """Describe what an action did. If it did nothing, raise its first refusal instead."""
    if not count:
        raise refusals[0] if refusals else WrongState(f"None of these items can be {action}.")
    return TriageResult(
        action=action,
        count=count,
        remaining=targets.size - count,
        refusals=[str(refusal) for refusal in refusals],
        run_ids=[*dict.fromkeys(run_ids)],
        agent=targets.example.agent,
        cause=targets.example.cause,
    )


def _slice(partition_key: str | None, tenant: str | None, kind: str, **filters: Any) -> triage.Slice:
    base.check_choice("kind", kind, ("all", *triage.KINDS))
    if None not in (partition_key, tenant) and partition_key != tenant:
        raise BadArgument("tenant is another name for partition_key. Give one of them.")
    return triage.Slice(partition_key=partition_key or tenant, kind=kind, **filters)


class Triage(base.Blocking):
    """Finds the items that need a person, and deals with them.

    Such an item has failed or is degraded, paused or quarantined. Those that share a cause form a cluster.
    """

    _async_class = AsyncTriage
    list = blocking(AsyncTriage.list)
    iter = base.blocking_iterator(AsyncTriage.iter)
    clusters = blocking(AsyncTriage.clusters)
    retry = blocking(AsyncTriage.retry)
    replay = blocking(AsyncTriage.replay)
    dismiss = blocking(AsyncTriage.dismiss)
    acknowledge = blocking(AsyncTriage.acknowledge)
    cancel = blocking(AsyncTriage.cancel)
