"""The part of `client.runs` that records and reads who decided what about a run."""

import contextlib
from collections.abc import AsyncIterator

from papayya._ledger.rows import decision_rows, run_rows
from papayya.client._queries.run_facts import find_run
from papayya.client.resources.base import Resource, checked_by
from papayya.durable._records.client_records import decision_record
from papayya.durable._records.record_types import DecisionRecord
from papayya.errors import Refusal


class RunDecisions(Resource):
    async def decisions(self, run_id: str) -> list[DecisionRecord]:
        """Return each decision to resume or cancel a whole run, oldest first, and any refusal of it."""
        id = (await self._read(find_run, str(run_id))).id
        is_single = await self._read(run_rows.get, id) is None
        found = await self._read(decision_rows.of_item if is_single else decision_rows.of_run, id)
        return [decision_record(stored) for stored in found]

    @contextlib.asynccontextmanager
    async def _recorded(
        self, run: run_rows.RunRow, action: str, by: str | None, budget_usd: float | None = None
    ) -> AsyncIterator[None]:
        """Record the decision that the block carries out. That comes first, so no crash can hide it."""
        budget = None if budget_usd is None else float(budget_usd)
        id = await self._write(decision_rows.add_for_run, run.agent, run.id, action, checked_by(by), budget)
        try:
            yield
        except Refusal as error:
            await self._write(decision_rows.refuse_for_run, id, error.problem)
            raise
