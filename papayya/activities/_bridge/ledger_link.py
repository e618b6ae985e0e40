"""Lets a body's waits, children and stream reach the ledger under the lease of its attempt."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from temporalio.service import RPCError

from papayya._control import child_workflows
from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.ownership.leases import Lease, LeaseLost
from papayya._ledger.rows import stream_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._util.threads import post, submit
from papayya.activities._bridge.report_sender import ReportSender
from papayya.activities._bridge.stream_writer import StreamWriter
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import LOST
from papayya.durable._waits.item_stream import ItemStream

P = ParamSpec("P")
T = TypeVar("T")


class TemporalLink:
    """The `LedgerLink` of one attempt. Build it on the host's loop. The body calls it from any thread."""

    def __init__(
        self,
        workflows: WorkflowClient,
        attempt: ItemAttempt,
        lease: Lease,
        reports: ReportSender,
        streams: StreamWriter,
    ) -> None:
        self._workflows, self._attempt, self._lease = workflows, attempt, lease
        self._reports, self._streams, self._loop = reports, streams, asyncio.get_running_loop()
        self._has_waited_for_signals = False
        self._stream: asyncio.Task[ItemStream] | None = None

    @property
    def row(self) -> ItemRow:
        return self._reports.row

    def write(
        self,
        operation: Callable[Concatenate[sa.Connection, Lease, P], tuple[ItemRow, T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]:
        async def write() -> T:
            await self.wait_for_signals()
            await self._streams.flush(self._lease)  # The operation may add an event, which must come after.
            try:
                row, result = await self._workflows.ledger.write_with_retry(
                    operation, self._lease, *args, **kwargs
                )
            except LeaseLost:
                self._attempt.stop(LOST, now=True)
                raise (self._attempt.ending or LOST).error(self._lease.item) from None
            self._reports.update(row)
            self._attempt.count_children(row.child_nanos)
            return result

        return submit(self._loop, write())

    async def wait_for_signals(self) -> None:
        """Let the workflow apply any signal that was sent while no process was up, before a deadline can."""
        row = self.row
        if not (self._attempt.on_worker or self._has_waited_for_signals or row.epoch == 1):
            if row.approvals or row.waits:
                await self._reports.wait_for_signals()
            self._has_waited_for_signals = True

    def start_workflows(self, rows: Sequence[ItemRow]) -> Future[None]:
        async def start() -> None:
            while not self._reports.closing:  # Otherwise a worker's sweep starts them.
                try:
                    return await child_workflows.start(self._workflows, rows)
                except RPCError:
                    await asyncio.sleep(1)
            return None

        return submit(self._loop, start())

    def start_batches(self, run_id: str) -> None:
        post(self._loop, self._workflows.start_batches_soon, run_id)

    def stream(self) -> Future[ItemStream]:
        async def load() -> ItemStream:
            read, earlier = self._workflows.ledger.read_with_retry, []
            if self._lease.epoch > 1:
                earlier = [event for _, event in await read(stream_rows.after, self._lease.item, 0)]
            return ItemStream(earlier, self._add, is_live=self.row.streams)

        async def loaded() -> ItemStream:
            self._stream = self._stream or asyncio.create_task(load())
            return await asyncio.shield(self._stream)

        return submit(self._loop, loaded())

    def flush_stream(self) -> Future[None]:
        return submit(self._loop, self._streams.flush(self._lease))

    def _add(self, event: dict[str, Any]) -> None:
        if not self._reports.closing:
            self._streams.add(self._lease, event)
