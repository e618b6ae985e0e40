"""Takes an item away from a host that has died, so that another host can claim it."""

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.limits import run_budget
from papayya._ledger.ownership import hosts, leases
from papayya._ledger.rows import item_rows
from papayya._ledger.tables import items
from papayya._statuses import ItemStatus


def evict_dead_host(db: sa.Connection, id: str, asking_host: str | None = None) -> item_rows.ItemRow:
    """Lock the item and `evict` its host, unless that is the host that asks."""
    row = item_rows.lock(db, id)
    return row if row.host_id == asking_host else evict(db, row)


def lapsed_hosts(db: sa.Connection) -> set[str]:
    """The hosts that hold items, but no live lease."""
    holders = sa.select(items.c.host_id).where(items.c.host_id.is_not(None)).distinct()
    return set(db.scalars(holders)) - set(hosts.alive(db))


def evict(db: sa.Connection, row: item_rows.ItemRow) -> item_rows.ItemRow:
    """Free a locked item from its host if that host is dead, and return the item.

    The death counts as a crash of the item if its body had started. Too many in a row quarantine it.
    """
    if row.host_id is None or hosts.is_alive(db, row.host_id):
        return row
    run_budget.mark_open_calls_lost(db, row)
    if row.status != ItemStatus.RUNNING:
        return leases.clear_host(db, row)
    if row.fence != Fence.NOT_STARTED:
        row = item_rows.update(db, row, crashes=row.crashes + 1)
        # People often kill their own commands, so a caller's item is given a second try alone.
        if row.crashes > leases.ALONE_AFTER_CRASHES + (0 if row.submitted else 1):
            reason = (
                f"its host died {row.crashes} times in a row before another step was recorded, even when "
                "the item was run alone; it may use too much memory, or crash the interpreter"
            )
            return item_rows.change_status(db, row, ItemStatus.QUARANTINE, reason, host_id=None)
    return leases.requeue(db, row)
