"""Finds out whether a tool accepted the arguments that a person edited.

The ledger checks an edit against the tool's schema. The tool's own validators see it only when a
process that has the tool's code continues the item.
"""

import asyncio
import time

import sqlalchemy as sa

from papayya._ledger.commands import decisions
from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import approval_rows, item_rows
from papayya._util.threads import result_of
from papayya.errors import PapayyaAPIError
from papayya.workflows.messages import agent_queue

UNCHECKED = (
    "The tool has not checked the edit yet. If it refuses the edit, the call waits for approval again."
)

_WAIT_SECONDS = 15
_LOOK_SECONDS = 0.05


async def is_accepted(ledger: Ledger, id: str, call_id: str | None) -> bool:
    """Wait for the tool's verdict on an approved edit, if a worker is there to give one.

    Returns False if the edit has not been checked, and raises `PapayyaAPIError` if it was refused.
    `call_id` may be `None` for an item's first call.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    while (accepted := await result_of(ledger.read(_verdict, id, call_id))) is None:
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_LOOK_SECONDS)
    return accepted


def _verdict(db: sa.Connection, id: str, call_id: str | None) -> bool | None:
    """`None` means that a verdict may come soon."""
    row = item_rows.get(
        db, id
    )  # It is read first, so that a verdict is not missed once the item has moved on.
    request = next(each for each in approval_rows.of_item(db, id) if call_id in (None, each.call_id))
    if refusal := decisions.refusal_of_edit(db, id, request):
        raise PapayyaAPIError(400, refusal)
    if request.taken or row is None:
        return request.taken
    has_worker = agent_queue(row.task_queue or "", row.agent) in hosts.served_queues(db)
    return None if row.status == "running" or (row.offered and has_worker) else False
