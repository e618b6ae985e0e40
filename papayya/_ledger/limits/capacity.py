"""Whether there is room to host an item: its run's `concurrency_cap`, and its tenant's limits."""

import re
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.tables import items as table
from papayya._ledger.tables import lock_name, starts
from papayya._util.options import check_count

TENANT_RATE = Fence.TENANT_RATE  # TEMPORARY
_RECHECK_SECONDS = 10
_MAX_RECHECK_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class TenantLimits:
    """An agent's limits for each tenant. Items without one share them."""

    concurrency: int | None = None
    rate: str | None = None

    def __post_init__(self) -> None:
        check_count("concurrency_per_key", self.concurrency)
        if self.rate is not None and not re.fullmatch(r" *[1-9][0-9]{0,8} */ *(min|sec) *", str(self.rate)):
            raise ValueError(f'rate_limit must look like "30/min" or "2/sec", not {self.rate!r}.')

    @property
    def window(self) -> tuple[int, int]:
        """So many starts in so many seconds."""
        count, _, unit = str(self.rate).partition("/")
        return int(count), 60 if "min" in unit else 1


@dataclass(frozen=True)
class AtCapacity:
    limit: Fence
    reason: str
    retry_seconds: float
    """When to ask again, if nothing wakes the item first."""


def claim_capacity(
    db: sa.Connection, row: ItemRow, limits: TenantLimits, run_cap: int | None, *, starting: bool
) -> AtCapacity | None:
    """Keep a place for the item until the transaction ends, or say why there is none."""
    if run_cap is not None:
        lock_name(db, f"room of run {row.run_id}")
        if _hosted(db, row, table.c.run_id == row.run_id) >= run_cap:
            return _full(db, row, Fence.RUN_FULL, f"waiting: its run is at concurrency_cap={run_cap}")
    if limits.concurrency is None and limits.rate is None:
        return None
    lock_name(db, f"room of tenant {row.agent, row.partition_key}")
    who = "items without a tenant are" if row.partition_key is None else f"tenant {row.partition_key!r} is"
    if limits.concurrency is not None and _hosted(db, row, _same_tenant(row)) >= limits.concurrency:
        return _full(
            db, row, Fence.TENANT_FULL, f"waiting: {who} at concurrency_per_key={limits.concurrency}"
        )
    if limits.rate is not None and starting and (seconds := _start(db, row, *limits.window)):
        return AtCapacity(Fence.TENANT_RATE, f"waiting: {who} at rate_limit={limits.rate}", seconds)
    return None


def wake_next(db: sa.Connection, left: ItemRow) -> list[ItemRow]:
    """An item has let go of its place. Put the first that waits for one back on offer."""
    woken = []
    for limit in (Fence.RUN_FULL, Fence.TENANT_FULL):
        first = sa.select(table).where(_waiting(left, limit)).order_by(table.c.number).limit(1)
        if found := db.execute(first.with_for_update(key_share=True, skip_locked=True)).first():
            row = item_rows.to_row(found)
            woken.append(item_rows.update(db, row, wake_at=None, fence=None, revision=row.revision + 1))
    return woken


def _same_tenant(row: ItemRow) -> sa.ColumnElement[bool]:
    return (table.c.agent == row.agent) & (table.c.partition_key == row.partition_key)


def _waiting(row: ItemRow, limit: Fence) -> sa.ColumnElement[bool]:
    peers = table.c.run_id == row.run_id if limit == Fence.RUN_FULL else _same_tenant(row)
    return (table.c.fence == limit) & item_rows.unindexed(peers)


def _hosted(db: sa.Connection, row: ItemRow, peers: sa.ColumnElement[bool]) -> int:
    return item_rows.count(
        db, table.c.host_id.in_(hosts.alive(db)), item_rows.unindexed(peers), table.c.id != row.id
    )


def _ahead(db: sa.Connection, row: ItemRow, limit: Fence) -> int:
    return item_rows.count(db, _waiting(row, limit), table.c.number < row.number)


def _full(db: sa.Connection, row: ItemRow, limit: Fence, reason: str) -> AtCapacity:
    # The timer matters only if the host that should wake the item dies, so a long line can be patient.
    return AtCapacity(limit, reason, min(_RECHECK_SECONDS + _ahead(db, row, limit), _MAX_RECHECK_SECONDS))


def _start(db: sa.Connection, row: ItemRow, allowed: int, window: int) -> float | None:
    """Count a start, or give the seconds until the item's turn."""
    now, bucket = hosts.now(db), {"agent": row.agent, "tenant": row.partition_key or ""}
    db.execute(starts.delete().filter_by(**bucket).where(starts.c.at <= now - window))
    recent: list[float] = list(db.scalars(sa.select(starts.c.at).filter_by(**bucket).order_by(starts.c.at)))
    if len(recent) < allowed:
        db.execute(starts.insert(), {**bucket, "at": now})
        return None
    windows, place = divmod(_ahead(db, row, Fence.TENANT_RATE), allowed)
    return max(recent[place - allowed] + window * (windows + 1) - now, 0.01)
