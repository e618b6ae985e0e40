"""Works out how fast a run is going, and projects when it will end and what it will cost."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from papayya._fences import NANOS
from papayya._ledger.ownership import hosts
from papayya._ledger.tables import items
from papayya._statuses import RAN_TO_END
from papayya._util.clock import timestamp
from papayya._util.display_text import dollars, duration

_RECENT_ITEMS = 200
_RECENT_SECONDS = 300
_LONGEST_GAP_SECONDS = 60
_PACED_ITEMS, _PACED_SECONDS = 5, 10


@dataclass(frozen=True)
class Forecast:
    """Each figure is `None` while too little is known."""

    items_per_minute: float | None = None
    seconds_left: float | None = None
    cost_usd: float | None = None
    """What the whole run will cost, if its other items cost as much as those that have finished."""

    def __str__(self) -> str:
        parts = []
        if (rate := self.items_per_minute) is not None:
            parts.append(f"{rate:,.0f} items/min" if rate >= 10 else f"{rate:.2g} items/min")
        if self.seconds_left is not None:
            parts.append(f"about {duration(max(round(self.seconds_left), 1))} left")
        if self.cost_usd:
            parts.append(f"about {dollars(self.cost_usd)} in all")
        return ", ".join(parts)


def items_per_minute(db: sa.Connection, run_id: str, *, is_held_back: bool) -> float | None:
    """The rate at which the run's latest items finished. It falls while none does."""
    now = hosts.now(db)
    recent = items.c.status.in_(RAN_TO_END), items.c.updated_at > timestamp(now - _RECENT_SECONDS)
    query = sa.select(items.c.updated_at).where(items.c.run_id == run_id, *recent)
    times = [
        datetime.fromisoformat(each).timestamp()
        for each in db.scalars(query.order_by(items.c.updated_at.desc()).limit(_RECENT_ITEMS))
    ]
    return rate_of(times, now, is_held_back=is_held_back)


def rate_of(times: list[float], now: float, *, is_held_back: bool) -> float | None:
    """The rate per minute of these times, of which the latest is first."""
    if is_held_back:  # A run starts with a burst of up to a minute's allowance, which it cannot keep up.
        times = times[: max(_PACED_ITEMS, sum(now - each < _PACED_SECONDS for each in times))]
    if len(times) < 2 or now - times[0] > max(_LONGEST_GAP_SECONDS, times[0] - times[-1]):
        return None
    return 60 * (len(times) - 1) / max(now - times[-1], 1)


def project(rate: float | None, *, ran: int, ran_nanos: int | None, left: int, spent_nanos: int) -> Forecast:
    """`ran_nanos` is what the `ran` items that have finished cost, or `None` if part of that is unknown."""
    seconds = None if rate is None or not left else 60 * left / rate
    if not (ran and left) or ran_nanos is None:
        return Forecast(rate, seconds)
    return Forecast(rate, seconds, max(ran_nanos * (ran + left) / ran, spent_nanos) / NANOS)
