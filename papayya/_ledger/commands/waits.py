"""What a host does with the waits of its attempt, and how the deadline of a wait ends it."""

from dataclasses import dataclass

import sqlalchemy as sa

from papayya._ledger.ownership import leases
from papayya._ledger.ownership.leases import Lease
from papayya._ledger.rows import approval_rows, item_rows, wait_rows
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.wait_rows import Wait
from papayya._statuses import WaitState


@dataclass(frozen=True)
class Standing:
    """A wait as the ledger has it."""

    wait: Wait
    request_id: str | None = None
    data: str | None = None
    """The data of the event that has answered it, as JSON."""


def check_event(
    db: sa.Connection, lease: Lease, wait: Wait, timeout: float | None, refused: tuple[str, str] | None
) -> tuple[ItemRow, Standing]:
    """Open a wait for an event if it is new, and return how it stands. It is safe to repeat.

    `refused` has the request id of the event that the wait was last given, and why that does not fit.
    """
    row, has_changed = leases.lock_own(db, lease), False
    if refused and (answer := wait_rows.answer_of(db, row.id, wait.id)) and answer[0] == refused[0]:
        given = wait_rows.get(db, row.id, wait.id) or wait
        wait_rows.refuse(db, row.id, given, wait_rows.refusal_of(wait, refused[1]))
        has_changed = True
    has_changed |= wait_rows.open_wait(db, row, wait, timeout)
    if wait_rows.expire(db, row.id) or has_changed:
        row = leases.sync_with_waits(db, row, answered=False)
    stored = wait_rows.get(db, row.id, wait.id)
    assert stored is not None
    return row, Standing(stored, *wait_rows.answer_of(db, row.id, wait.id) or ())


def check_approval(
    db: sa.Connection, lease: Lease, request: Approval, *, asks: bool
) -> tuple[ItemRow, Approval | None]:
    """Return a step's request for approval as it stands. If there is none, `asks` makes one."""
    row = leases.lock_own(db, lease)
    is_new = asks and approval_rows.get(db, row.id, request.call_id) is None
    if is_new:
        approval_rows.add_requests(db, row, [request])
    if (row.approvals and approval_rows.expire(db, row.id)) or is_new:
        row = leases.sync_with_approvals(db, row, answered=False)
    found = approval_rows.get(db, row.id, request.call_id)
    return row, found


def withdraw(db: sa.Connection, lease: Lease, wait_id: str) -> tuple[ItemRow, None]:
    """Close a wait that the body has left without an answer."""
    row = leases.lock_own(db, lease)
    wait_rows.withdraw(db, row.id, wait_id)
    if approval_rows.withdraw(db, row.id, wait_id):
        row = leases.sync_with_approvals(db, row, answered=False)
    return leases.sync_with_waits(db, row, answered=False), None


def forget(db: sa.Connection, lease: Lease, id: str) -> tuple[ItemRow, None]:
    """Delete a withdrawn wait or an expired request for approval, so that it can be opened again."""
    row = leases.lock_own(db, lease)
    if (wait := wait_rows.get(db, row.id, id)) and wait.state == WaitState.WITHDRAWN:
        wait_rows.delete(db, row.id, id)
    approval_rows.forget_if_expired(db, row.id, id)
    return row, None


def expire(db: sa.Connection, id: str) -> ItemRow:
    """Lock the item, end its overdue waits, and return it."""
    row = item_rows.lock(db, id)
    if row.waits and wait_rows.expire(db, id):
        return leases.sync_with_waits(db, row, answered=True)
    return row
