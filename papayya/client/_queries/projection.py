"""Projects what a whole file will cost, and how long it will take, from a sample of its rows."""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection

from papayya._fences import NANOS
from papayya._ledger.rows import item_rows, reply_rows
from papayya._statuses import RAN_TO_END, ItemStatus
from papayya.durable._records.step_usage import Charge
from papayya.models._batches.addresses import BatchAddress
from papayya.models.prices import BATCH, cost_of

_T_OF_FEW, _T_SERIES = {2: 12.71, 3: 4.3}, (1.96, 2.37, 2.82, 2.56)
"""The 97.5th percentile of Student's t: for two or three rows, and as a series in 1 / (rows - 1)."""


class Estimate(NamedTuple):
    """A total, with the range that holds it about 19 times in 20. One row alone gives no range."""

    likely: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Projection:
    sampled: int
    """How many of the sample's rows the figures come from."""
    live_usd: Estimate | None
    """It is `None` if some call has no price."""
    batch_usd: Estimate | None
    """It is `None` too if some call cannot go in a batch."""
    seconds: Estimate | None
    """The time of a live run, if no rate limit holds it back. A sample in batches does not show it."""
    requests_per_row: float
    tokens_per_row: float


def total_from(sample: Sequence[float], population: int) -> Estimate:
    """Scale a sample up, with a 95% interval.

    Costs have a long tail, which a small sample often misses. So the top of the range allows for one more
    row, as far above the sample's largest as that is above its smallest.
    """
    size, mean = len(sample), statistics.fmean(sample)
    if size >= population or size < 2:
        exact = sum(sample) if size >= population else None
        return Estimate(mean * population, exact, exact)
    widened = [*sample, 2 * max(sample) - min(sample)]
    low, high = mean - _margin(sample, population), statistics.fmean(widened) + _margin(widened, population)
    return Estimate(mean * population, max(low * population, sum(sample)), high * population)


def _margin(sample: Sequence[float], population: int) -> float:
    """Student's t times the standard error of the mean."""
    size = len(sample)
    series = sum(term / (size - 1) ** power for power, term in enumerate(_T_SERIES))
    error = statistics.stdev(sample) * math.sqrt((1 - size / population) / size)
    return _T_OF_FEW.get(size, series) * error


def project(db: Connection, run_id: str, population: int, concurrency: int) -> Projection | None:
    """Returns `None` if no row of the sample shows what a row costs, as one that fails for free does not."""
    ended = item_rows.search(db, run_id=run_id, superseded=False, statuses=RAN_TO_END)
    if not (rows := [row for row in ended if row.status == ItemStatus.COMPLETED or row.cost_nanos]):
        return None
    charges = collections.defaultdict(list)
    for item, stored in reply_rows.charges_in(db, run_id):
        charges[item].append(Charge.from_stored(json.loads(stored)))
    every = [charge for own in charges.values() for charge in own]
    was_batched = any(each.reply and each.reply.tier == BATCH for each in every)
    live, batch = ([_repriced(row, charges[row.id], in_batch=flag) for row in rows] for flag in (False, True))
    is_priced = not any(row.unpriced_steps for row in rows)

    def estimate(costs: list[float | None]) -> Estimate | None:
        known = [cost for cost in costs if cost is not None]
        return total_from(known, population) if is_priced and len(known) == len(costs) else None

    return Projection(
        sampled=len(rows),
        live_usd=estimate(live),
        batch_usd=estimate(batch) if every else None,
        seconds=None if was_batched else _seconds(rows, population, concurrency),
        requests_per_row=len(every) / len(rows),
        tokens_per_row=sum(row.tokens for row in rows) / len(rows),
    )


def _repriced(row: item_rows.ItemRow, charges: Sequence[Charge], *, in_batch: bool) -> float | None:
    """What a row would cost. Whatever it paid beyond these replies, as for retries, is scaled with them."""
    replies = [charge.reply for charge in charges if charge.reply]
    if in_batch and not all(BatchAddress.of(each.endpoint or "", None, {}) for each in replies):
        return None
    tiers = (BATCH if in_batch else None if each.tier == BATCH else each.tier for each in replies)
    costs = [cost_of(dataclasses.replace(each, tier=tier)) for each, tier in zip(replies, tiers, strict=True)]
    if None in costs:
        return None
    paid = sum(charge.cost or 0 for charge in charges)
    return row.cost_nanos / NANOS * (sum(filter(None, costs)) / paid if paid else 1)


def _seconds(rows: Sequence[item_rows.ItemRow], population: int, concurrency: int) -> Estimate:
    at_once = min(concurrency, population)
    taken = [
        max(_moment(row.updated_at) - _moment(row.created_at), 0) if row.epoch <= 1 else row.active_ms / 1000
        for row in rows
    ]
    likely, low, high = total_from(taken, population)
    # The first rows also pay for starting up, so the whole may go as fast as the quickest of them.
    low = low and min(low, min(taken) * population)
    return Estimate(likely / at_once, low and low / at_once, high and high / at_once)


def _moment(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()
