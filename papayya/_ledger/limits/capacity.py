"""Decides whether there is capacity to host an item, under its run's and its tenant's limits."""

import re
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.item_rows import ItemRow, unindexed
from papayya._ledger.tables import items, lock_name, starts
from papayya._util.options import Count, check_value

_RECHECK_SECONDS = 10
_MAX_RECHECK_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class TenantLimits:
    """An agent's limits for each tenant. All the items that have no tenant count as one tenant."""

    concurrency: int | None = None
    rate: str | None = None
    """How many items may start, as in `"30/min"` or `"2/sec"`."""

    def __post_init__(self) -> None:
        check_value("concurrency_per_key", self.concurrency, Count)
        if self.rate is not None and not re.fullmatch(r" *[1-9][0-9]{0,8} */ *(min|sec) *", str(self.rate)):
            raise ValueError(f'rate_limit must look like "30/min" or "2/sec", not {self.rate!r}.')

    @property
    def window(self) -> tuple[int, int]:
        """The rate, as a number of starts and a number of seconds."""
        count, _, unit = str(self.rate).partition("/")
        return int(count), 60 if "min" in unit else 1


@dataclass(frozen=True)
class AtCapacity:
    """The limit that an item has to wait for."""

    limit: Fence
    reason: str
    retry_seconds: float
    """How long to wait before asking again, if nothing wakes the item first."""


def claim_capacity(
    db: sa.Connection, row: ItemRow, limits: TenantLimits, run_cap: int | None, *, starting: bool
) -> AtCapacity | None:
    """Return the limit that the item has to wait for, or `None` if it may be hosted.

    Rival claims wait until this transaction ends, so the caller must assign the item within it.
    Only an item that is `starting` for the first time counts against the rate.
    """
    # Hosts of every release must agree on the names of these locks.
    if run_cap is not None:
        lock_name(db, f"room of run {row.run_id}")
        if _count_hosted(db, row, Fence.RUN_FULL) >= run_cap:
            return _full(db, row, Fence.RUN_FULL, f"its run is at concurrency_cap={run_cap}")
    if limits.concurrency is None and limits.rate is None:
        return None
    lock_name(db, f"room of tenant {row.agent, row.partition_key}")
    who = "items without a tenant are" if row.partition_key is None else f"tenant {row.partition_key!r} is"
    if limits.concurrency is not None and _count_hosted(db, row, Fence.TENANT_FULL) >= limits.concurrency:
        return _full(db, row, Fence.TENANT_FULL, f"{who} at concurrency_per_key={limits.concurrency}")
    if limits.rate is not None and starting and (seconds := _record_start(db, row, *limits.window)):
        return AtCapacity(Fence.TENANT_RATE, f"waiting: {who} at rate_limit={limits.rate}", seconds)
    return None


def wake_next(db: sa.Connection, released: ItemRow) -> list[ItemRow]:
    """Offer to workers again the first item that waits for each limit that the released item used."""
    woken = []
    for limit in (Fence.RUN_FULL, Fence.TENANT_FULL):
        waiting = sa.select(items).where(items.c.fence == limit, _peers(released, limit))
        first = waiting.order_by(items.c.number).limit(1).with_for_update(key_share=True, skip_locked=True)
        for row in item_rows.fetch(db, first):
            woken.append(item_rows.update(db, row, wake_at=None, fence=None, revision=row.revision + 1))
    return woken


def _peers(row: ItemRow, limit: Fence) -> sa.ColumnElement[bool]:
    """Select the items that share this limit with the given item."""
    if limit == Fence.RUN_FULL:
        return unindexed(items.c.run_id == row.run_id)
    return unindexed((items.c.agent == row.agent) & (items.c.partition_key == row.partition_key))


def _count_hosted(db: sa.Connection, row: ItemRow, limit: Fence) -> int:
    return item_rows.count(db, items.c.host_id.in_(hosts.alive(db)), _peers(row, limit), items.c.id != row.id)


def _count_ahead(db: sa.Connection, row: ItemRow, limit: Fence) -> int:
    return item_rows.count(db, items.c.fence == limit, _peers(row, limit), items.c.number < row.number)


def _full(db: sa.Connection, row: ItemRow, limit: Fence, why: str) -> AtCapacity:
    # The timer matters only if the host that should wake the item dies, so the back of a queue waits longer.
    seconds = min(_RECHECK_SECONDS + _count_ahead(db, row, limit), _MAX_RECHECK_SECONDS)
    return AtCapacity(limit, f"waiting: {why}", seconds)


def _record_start(db: sa.Connection, row: ItemRow, allowed: int, window: int) -> float | None:
    """Count a start against the tenant's rate. If it is used up, return the seconds to wait instead."""
    now, bucket = hosts.now(db), {"agent": row.agent, "tenant": row.partition_key or ""}
    db.execute(starts.delete().filter_by(**bucket).where(starts.c.at <= now - window))
    recent: list[float] = list(db.scalars(sa.select(starts.c.at).filter_by(**bucket).order_by(starts.c.at)))
    if len(recent) < allowed:
        db.execute(starts.insert(), {**bucket, "at": now})
        return None
    # Each item that is ahead in the queue will use one of the starts that expire first.
    windows, place = divmod(_count_ahead(db, row, Fence.TENANT_RATE), allowed)
    return max(recent[place - allowed] + window * (windows + 1) - now, 0.01)
