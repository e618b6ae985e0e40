"""Writes a new run to the ledger, and then starts its workflow."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Iterable

from papayya._ledger.commands import replays, submissions
from papayya._ledger.reports import triage
from papayya._ledger.rows import run_rows
from papayya._util.log import logger
from papayya.client import replay_runs
from papayya.client._queries.run_facts import find_run
from papayya.client.resources.base import Resource
from papayya.client.submission import SubmissionPages
from papayya.errors import SetupError


class RunSubmitter(Resource):
    async def submit(self, run: run_rows.RunRow, items: Iterable[object] | AsyncIterable[object]) -> None:
        """Store the items of a run that has been begun, and start it. On any failure, withdraw the run."""
        try:
            await self._store(run, items)
        except (Exception, KeyboardInterrupt, asyncio.CancelledError):
            with contextlib.suppress(SetupError):
                while not await self._write(submissions.withdraw, run.id):
                    pass
            raise
        await self._start(run)

    async def replay(self, request: replay_runs.ReplayRequest) -> tuple[str, int]:
        """Submit a run that replays the matching items of another. Return its id and its size."""
        source, workflows = await self._read(find_run, request.run_id), await self._workflows()
        await self._read(replays.check_stored, request.slice)
        run = replay_runs.run_for(source, request, workflows.task_queue)
        await self._write(run_rows.create, run)
        try:
            await self._call(replay_runs.add_items(workflows.ledger, run, request))
        finally:
            await self._start(run)  # The sources of the items so far are marked replayed, so these must run.
        return run.id, await self._read(triage.total, triage.Slice(run_id=run.id))

    async def _store(self, run: run_rows.RunRow, items: Iterable[object] | AsyncIterable[object]) -> None:
        pages = SubmissionPages(run)
        if isinstance(items, Iterable):
            for item in items:
                if pages.add(item):
                    await self._write(submissions.add, run.id, pages.next_page())
        else:
            async for item in items:
                if pages.add(item):
                    await self._write(submissions.add, run.id, pages.next_page())
        await self._write(submissions.add, run.id, pages.next_page())

    async def _start(self, run: run_rows.RunRow) -> None:
        await self._write(run_rows.update, run.id, exhausted=True)
        try:
            await self._call((await self._workflows()).start_run(run))
        except SetupError as error:
            logger.warning("Run %s is stored, and a worker will start it once it can. %s", run.id, error)
