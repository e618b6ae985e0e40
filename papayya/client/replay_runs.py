"""Stores the run of a replay, and can host it in this process instead of leaving it to workers."""

import collections
import dataclasses
import uuid
from collections.abc import Iterator
from typing import Any

from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.commands import replays
from papayya._ledger.ledger import Ledger
from papayya._ledger.limits import rate_fence
from papayya._ledger.reports import triage
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import values
from papayya._util.threads import result_of
from papayya.client._local_runs.element_ids import Element
from papayya.client._local_runs.local_run import LocalRun
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec

_PAGE = 50


def run_for(source: RunRow, task_queue: str, **fields: Any) -> RunRow:
    """A new run to replay items of this one, under the same limits."""
    run = RunRow(
        id=str(uuid.uuid4()),
        agent=source.agent,
        name=source.name,
        app=source.app,
        task_queue=task_queue,
        cap_nanos=source.cap_nanos,
        concurrency_cap=source.concurrency_cap,
        replayed_from=source.id,
    )
    return dataclasses.replace(run, **fields)


async def add_slice(ledger: Ledger, run: RunRow, slice: Slice, *, fresh: bool) -> None:
    turns: collections.Counter[str | None] = collections.Counter()
    after = 0
    while page := await result_of(ledger.read(triage.page_after, slice, after)):
        places = {}
        for row in page:
            turns[row.partition_key] += 1
            places[row.id] = turns[row.partition_key]
        await result_of(ledger.write(replays.replay_all, run, places, fresh=fresh))
        after = page[-1].number
    if after:  # The failures in the window are being dealt with.
        await result_of(ledger.write(rate_fence.reset, run.agent))


async def close_source(workflows: WorkflowClient, source: ItemRow) -> None:
    """Replaying a quarantined item has cancelled it in the ledger. Its workflow and its run's must hear."""
    if source.status == "quarantine":
        await workflows.cancel(source.id)
        await workflows.wake_run(source.run_id)


class HostedReplay(LocalRun):
    """Its items are already in the ledger. While its run has this host, no worker is given any."""

    def __init__(self, agent: AgentSpec, run: RunRow) -> None:
        super().__init__(agent, run_id=run.id)
        self._run = run

    async def begin(self, waiter: Waiter) -> None:
        self._ledger = await self._project.call(self._project.ledger(), waiter)

    async def end(self, waiter: Waiter) -> None:
        """Its workflow closes it."""

    def elements(self) -> Iterator[Element]:
        after = 0
        while page := self._project.read(item_rows.of_run, self.id, after, _PAGE):
            for row, stored in self._project.read(item_rows.with_values, [id for _, id in page]):
                yield Element(
                    row.id, values.loads(stored.input), row.item_id, row.partition_key, row.call_style
                )
            after = page[-1][0]
