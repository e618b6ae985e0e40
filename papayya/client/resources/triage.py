"""`client.triage`: the items that need a person."""

import builtins
from collections.abc import AsyncIterator
from typing import TypedDict

from papayya._ledger.reports import triage
from papayya._ledger.reports.triage import Slice
from papayya._util.options import check_count, whole_number
from papayya.client.resources.base import (
    Blocking,
    Resource,
    as_bad_request,
    blocking,
    blocking_iterator,
    check_choice,
)
from papayya.durable._records.client_records import ClusterRecord, TriageRow, cluster_record, triage_row
from papayya.errors import PapayyaAPIError

MAX_PAGE = 200


class TriagePage(TypedDict):
    items: list[TriageRow]
    next_cursor: str | None
    total: int


class AsyncTriage(Resource):
    """`kind` is `all`, `dlq` (failed or degraded), `quarantine`, `paused` or `approval`.

    `tenant` is another name for `partition_key`, and `run_id` is a run's id.
    """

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
        """A page of rows, newest first. `limit=0` only counts."""
        slice = _slice(partition_key, tenant, kind, agent, run_id, cluster)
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
        """Every row. Dealing with rows along the way skips none."""
        slice, cursor = _slice(partition_key, tenant, kind, agent, run_id, cluster), None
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
        """The rows grouped by step and cause, the largest group first."""
        with as_bad_request():
            check_count("limit", limit, 0)
        found = await self._read(
            triage.clusters, _slice(partition_key, tenant, kind, agent, run_id, None), limit
        )
        return [cluster_record(cluster) for cluster in found]

    async def _page(
        self, slice: Slice, cursor: str | None, size: int, *, lowest: int
    ) -> tuple[builtins.list[TriageRow], str | None]:
        if type(size) is not int or not lowest <= size <= MAX_PAGE:
            raise PapayyaAPIError(400, f"A page holds from {lowest} to {MAX_PAGE} rows, not {size!r}.")
        if cursor is not None and whole_number(str(cursor)) is None:
            raise PapayyaAPIError(400, f"{cursor!r} is not a cursor. Pass the next_cursor of the last page.")
        if size == 0:
            return [], None
        rows = await self._read(triage.page, slice, before=int(cursor) if cursor else None, limit=size + 1)
        following = str(rows[size - 1].number) if len(rows) > size else None
        return [triage_row(row) for row in rows[:size]], following


def _slice(
    partition_key: str | None,
    tenant: str | None,
    kind: str,
    agent: str | None,
    run_id: str | None,
    cluster: str | None,
) -> Slice:
    check_choice("kind", kind, ("all", *triage.KINDS))
    if None not in (partition_key, tenant) and partition_key != tenant:
        raise PapayyaAPIError(400, "tenant is another name for partition_key. Give one of them.")
    return Slice(
        partition_key=partition_key or tenant, kind=kind, agent=agent, run_id=run_id, cluster=cluster
    )


class Triage(Blocking):
    twin = AsyncTriage
    list = blocking(AsyncTriage.list)
    iter = blocking_iterator(AsyncTriage.iter)
    clusters = blocking(AsyncTriage.clusters)
