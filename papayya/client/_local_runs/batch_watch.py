"""Finds out which of a local run's items can go on, while they wait for providers' batches."""

import contextlib
import math
import sys
import time
from concurrent.futures import Future

from papayya._ledger.commands import caller_runs
from papayya._ledger.ledger import Ledger
from papayya._ledger.reports import batch_progress
from papayya._ledger.rows import batch_rows, run_rows
from papayya._util.log import logger
from papayya.client._local_runs.element_queue import ElementQueue
from papayya.durable._steps.waiter import Waiter
from papayya.errors import SetupError, WorkloadPaused
from papayya.worker.connections import Connections

_CHECK_SECONDS = 10
_LOG_SECONDS = 600
_CLEAN_UP_SECONDS = 30


class BatchWatch:
    def __init__(self, connections: Connections, ledger: Ledger, run_id: str) -> None:
        self._connections, self._read, self._run_id = connections, ledger.read_with_retry, run_id
        self._checked_at = self._logged_at = -math.inf
        self._counts: tuple[int, int] | None = None
        """How many items were waiting at the last look: in the ledger, and in this pass."""

    async def look(self, queue: ElementQueue, waiter: Waiter, *, is_idle: bool) -> bool:
        """See `ElementRunner.look_for_woken`."""
        if is_due := time.monotonic() - self._checked_at > _CHECK_SECONDS:
            await self._start_workflow(waiter)
        # This is read first, so that an item cannot be woken unseen between the two reads.
        run = await waiter.result(self._read(run_rows.get, self._run_id))
        is_paused = run and run.fence and not await waiter.result(self._read(batch_rows.is_moving, run.id))
        asked = list(queue.waiting)
        known = self._counts[0] if self._counts and self._counts[1] == len(asked) and not is_due else None
        waiting = await waiter.result(self._read(caller_runs.waiting_for_batches, self._run_id, known))
        if waiting is not None:
            has_woken = queue.keep_waiting(asked, waiting)
            self._counts = len(waiting), len(waiting.intersection(asked))
            if has_woken:
                return True
        if run and is_idle and is_paused:
            raise WorkloadPaused(run.pause_reason or str(run.fence), run.id)
        if run and is_idle and time.monotonic() - self._logged_at > _LOG_SECONDS:
            await self._log(run, waiter)
        return False

    async def wait_for_clean_up(self, waiter: Waiter) -> None:
        """Give this process time to delete the batches' files, since no other may be up to do that."""
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while time.monotonic() < deadline and await waiter.result(
            self._read(batch_rows.is_moving, self._run_id)
        ):
            if time.monotonic() - self._checked_at > _CHECK_SECONDS:
                await self._start_workflow(waiter)
            await waiter.sleep(0.1, unless=Future())

    async def _start_workflow(self, waiter: Waiter) -> None:
        """The first call also wakes a workflow that an earlier process has left on a long timer."""
        is_first, self._checked_at = self._checked_at < 0, time.monotonic()

        async def start() -> None:
            await (await self._connections.workflows()).start_batches(self._run_id, wake=is_first)

        with contextlib.suppress(SetupError):
            await self._connections.call(start(), waiter)

    async def _log(self, run: run_rows.RunRow, waiter: Waiter) -> None:
        """Say what the run waits for, unless a progress bar can."""
        reason = await waiter.result(self._read(batch_progress.describe, run))
        if reason and reason.startswith("waiting"):
            self._logged_at = time.monotonic()
            if sys.stderr is None or not sys.stderr.isatty():
                logger.warning("Run %s is %s. It can be stopped, and continued later.", run.id, reason)
