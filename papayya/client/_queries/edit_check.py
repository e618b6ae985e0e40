"""Finds out whether a tool accepted the arguments that a person edited.

The ledger checks an edit against the tool's schema. The tool's own validators see the edit only when a
process that has the tool's code continues the item.
"""

import asyncio
import time

from sqlalchemy import Connection

from papayya._ledger.commands import decisions
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import approval_rows, item_rows
from papayya._statuses import ItemStatus
from papayya.client.resources.base import Resource
from papayya.errors import BadArgument
from papayya.workflows.messages import agent_queue

UNCHECKED = (
    "The tool has not checked the edit yet. If it refuses the edit, the call waits for approval again."
)

_WAIT_SECONDS = 15
_POLL_SECONDS = 0.05


class EditCheck(Resource):
    async def is_accepted(self, id: str, call_id: str | None) -> bool:
        """Wait for the tool's verdict on an approved edit, if a worker is there to give one.

        Returns False if the edit has not been checked, and raises `BadArgument` if it was refused.
        `call_id` may be `None` for an item's first call.
        """
        deadline = time.monotonic() + _WAIT_SECONDS
        while (accepted := await self._read(_verdict, id, call_id)) is None and time.monotonic() < deadline:
            await self._call(asyncio.sleep(_POLL_SECONDS))
        return bool(accepted)


def _verdict(db: Connection, id: str, call_id: str | None) -> bool | None:
    """Return whether the tool has accepted the edit, or `None` if its verdict may come soon."""
    # The item is read before the request. In the other order, a verdict could arrive and the item finish
    # between the two reads, and that verdict would be missed.
    row = item_rows.get(db, id)
    request = next(each for each in approval_rows.of_item(db, id) if call_id in (None, each.call_id))
    if refusal := decisions.refusal_of_edit(db, id, request):
        raise BadArgument(refusal)
    if request.taken or row is None:
        return request.taken
    has_worker = agent_queue(row.task_queue or "", row.agent) in hosts.served_queues(db)
    return None if row.status == ItemStatus.RUNNING or (row.offered and has_worker) else False
