"""Stores the new run of a replay, whether workers or this process will run its items."""

import collections
import uuid
from dataclasses import dataclass

from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.commands import replays
from papayya._ledger.ledger import Ledger
from papayya._ledger.limits import rate_fence
from papayya._ledger.reports import triage
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._statuses import ItemStatus
from papayya.errors import BadArgument


@dataclass(frozen=True, kw_only=True)
class ReplayRequest:
    """What to replay: one item, or else the finished items of a run that match the filters."""

    run_id: str
    fresh: bool = False
    by: str | None = None

    # For one item:
    item: str | None = None
    from_step: str | int | None = None
    force: bool = False

    # For the items of a run:
    tenant: str | None = None
    outcome: str = "not_ok"
    cluster: str | None = None
    reason: str | None = None
    concurrency: int | None = None
    numbers: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("tenant", "cluster"):
            if getattr(self, name) == "":  # An unset shell variable must not select everything.
                raise BadArgument(f"The {name} is empty. Name one, or leave it out to replay items of any.")

    @property
    def slice(self) -> triage.Slice:
        return triage.Slice(
            run_id=self.run_id,
            partition_key=self.tenant,
            outcome=self.outcome,
            cluster=self.cluster,
            numbers=self.numbers,
            reason=self.reason,
            finished=True,
            with_replays=self.fresh and self.numbers is None,
        )


def run_for(
    source: RunRow,
    request: ReplayRequest,
    task_queue: str,
    app: str | None = None,
    host_id: str | None = None,
) -> RunRow:
    """Describe a new run that replays items of `source`, by default under the same limits."""
    return RunRow(
        id=str(uuid.uuid4()),
        agent=source.agent,
        name=source.name,
        app=app or source.app,
        host_id=host_id,
        task_queue=task_queue,
        cap_nanos=source.cap_nanos,
        concurrency_cap=request.concurrency or source.concurrency_cap,
        replayed_from=source.id,
    )


async def add_items(ledger: Ledger, run: RunRow, request: ReplayRequest) -> None:
    """Add a replay of each matching item to the new run, a page at a time."""
    per_tenant: collections.Counter[str | None] = collections.Counter()
    after = 0
    while page := await ledger.read(triage.page_after, request.slice, after):
        queue_positions = {}
        for row in page:
            per_tenant[row.partition_key] += 1
            queue_positions[row.id] = per_tenant[row.partition_key]
        await ledger.write(replays.replay_all, run, queue_positions, fresh=request.fresh, by=request.by)
        after = page[-1].number
    if after:  # Someone is dealing with the failures, so they should not pause the agent again.
        await ledger.write(rate_fence.reset, run.agent)


async def close_source(workflows: WorkflowClient, source: ItemRow) -> None:
    """Replaying a quarantined item cancels it in the ledger. Signal that to its workflow and its run's."""
    if source.status == ItemStatus.QUARANTINE:
        await workflows.cancel(source.id)
        await workflows.wake_run(source.run_id)
