"""What the HTTP server reads and writes, besides the runs themselves.

In the server's routes, a run is one run of an `Agent`. That is one item in the ledger.
"""

import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from papayya._ledger.open_databases import Database
from papayya._ledger.ownership import eviction, hosts
from papayya._ledger.rows import approval_rows, item_rows, session_owner_rows
from papayya._serialization import digests, previews, values
from papayya.agents._loop.step_notes import usage_in
from papayya.agents._run.record_groups import ROOT_GROUP
from papayya.client.resources.base import Resource
from papayya.durable._records import ledger_rows
from papayya.durable._records.call_notes import call_notes
from papayya.models.interface import Usage


@dataclass(frozen=True)
class StoredRun:
    row: item_rows.ItemRow
    input: Any
    has_live_host: bool


@dataclass(frozen=True)
class ResumableRun:
    row: item_rows.ItemRow
    input: Any
    approvals: list[approval_rows.Approval]
    """Every request for approval that the run has made, decided or not."""
    usage: Usage


class ServedRuns(Resource):
    """Runs are read from the database that agents use, so the server also works under `testing.offline`."""

    async def id_for(self, *parts: str) -> str:
        """The item id for an idempotency key or an event. Another ledger gives another id."""
        return digests.id_for((await Database().open()).id, *parts)

    async def agent_of(self, id: str) -> str | None:
        """The name of the agent whose run has this id, if there is such a run."""
        row = await (await Database().open()).read(item_rows.get, id)
        return row.agent if row else None

    async def user_of(self, id: str) -> str | None:
        """The user that the run with this id was made for, if there is such a run and it has one."""
        return await (await Database().open()).read(_user_of, id)

    async def claim_session(self, id: str, user_id: str | None, *, is_vouched_for: bool) -> bool:
        """Whether the user may use the session. If it has no owner yet, it becomes theirs."""
        ledger = await Database().open()
        return await ledger.write(session_owner_rows.claim, id, user_id, is_vouched_for=is_vouched_for)

    async def find(self, id: str) -> StoredRun | None:
        return await (await Database().open()).read(_find, id)

    async def prepare_resume(self, id: str, agent: str) -> ResumableRun | None:
        """Read what a resume needs. If the run's host has died, this frees the run for another."""
        return await (await Database().open()).write(_prepare_resume, id, agent)

    async def submit_once(self, row: item_rows.ItemRow, input_text: str, input_tree: Any) -> bool:
        """Submit what `submission.new_item` made, unless its id is taken. Returns whether it was new."""
        workflows = await self._workflows()
        # If Temporal then fails, the item stays stored. The next delivery, or a worker's sweep, starts it.
        if is_new := await self._write(item_rows.create, row, input_text):
            await self._call(workflows.ensure_workflow(row, previews.preview(input_tree, "input")))
        else:
            await self._call(workflows.restart_workflow(row.id))
        return is_new


def _user_of(db: Connection, id: str) -> str | None:
    input = json.loads(item_rows.values_of(db, id).input or "null") if item_rows.get(db, id) else None
    user_id = input.get("user_id") if isinstance(input, dict) and "message" in input else None
    return user_id if isinstance(user_id, str) else None


def _find(db: Connection, id: str) -> StoredRun | None:
    if (row := item_rows.get(db, id)) is None:
        return None
    has_live_host = row.host_id is not None and hosts.is_alive(db, row.host_id)
    return StoredRun(row, values.loads(item_rows.values_of(db, id).input), has_live_host)


def _prepare_resume(db: Connection, id: str, agent: str) -> ResumableRun | None:
    if (row := item_rows.lock_if_exists(db, id)) is None or row.agent != agent:
        return None
    usage = Usage()
    for entry in ledger_rows.load_entries(db, id):
        if call_notes(entry).group == ROOT_GROUP:
            usage.add(usage_in(entry))
    input = values.loads(item_rows.values_of(db, id).input)
    return ResumableRun(eviction.evict(db, row), input, approval_rows.of_item(db, id), usage)
