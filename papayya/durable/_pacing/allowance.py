"""How much may still be sent to one model under one credential. Nothing here does I/O or reads a clock.

Each quota is a token bucket. Taking from a bucket always succeeds, and leaves it in debt if need be. The
taker then waits until the bucket has refilled to its claim, so claims are served in order across processes.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from papayya.durable._pacing.adaptation import Adaptation
from papayya.models._limits.demand import Demand
from papayya.models._limits.limit_headers import Quota, Reading

ADAPTED = "adapted"
"""The bucket whose rate is learned from refusals. See `Allowance._weight_of` for its unit."""
OWN = (Quota.OWN_REQUESTS, Quota.OWN_TOKENS)
BLOCK_SECONDS = 0.25
"""How much of the allowance a process takes at a time, unless one request needs more."""

_RESERVE = 0.05
"""The share of each limit that runs leave alone. It serves direct calls, and absorbs errors of estimation."""
_EVEN_RATE = 0.98
"""Requests that are spaced evenly stay this far below their limit, so that jitter cannot exceed it."""
_WINDOW_SECONDS = 1
_TRIAL_ENDING_PAUSE_SECONDS = 1.5
"""A provider that asks for a longer pause than this ends a trial of a higher rate. See `Adaptation`."""
_FORGET_SECONDS = 3600


@dataclass
class Bucket:
    """Its totals only grow, so that a claim stays valid when the rate or the level is corrected."""

    per_minute: float
    is_even: bool = False
    """Requests are spaced evenly. Otherwise a whole minute's worth may go at once."""
    supplied: float = 0
    taken: float = 0
    corrected: float = 0
    """The part of `supplied` that comes from the provider's headers, and not from refilling."""
    read_at: float = 0
    """When the request was sent whose response last corrected the bucket."""

    @property
    def rate(self) -> float:
        return self.per_minute / 60 * (_EVEN_RATE if self.is_even else 1)

    @property
    def capacity(self) -> float:
        return self.rate * BLOCK_SECONDS if self.is_even else self.per_minute

    @property
    def level(self) -> float:
        return self.supplied - self.taken

    def supplied_after(self, seconds: float) -> float:
        return min(self.supplied + self.rate * seconds, self.taken + self.capacity)

    def take(self, amount: float, reserve: float) -> float:
        """Take an amount, and return the value that `supplied` must reach before it is used."""
        needed = 0 if self.is_even else min(amount + reserve * self.per_minute, self.per_minute)
        due_at, self.taken = self.taken + needed, self.taken + amount
        return due_at

    def correct(self, change: float) -> None:
        change = min(change, self.capacity - self.level)
        self.supplied, self.corrected = self.supplied + change, self.corrected + change


class Claim(NamedTuple):
    """A block of the allowance, which may be used once each of its buckets has been supplied enough."""

    is_direct: bool
    due_at: dict[str, float]
    taken_through: dict[str, float]


class Observation(NamedTuple):
    """The limits that a response stated, and what papayya had expected when it sent the request."""

    sent_at: float
    readings: dict[str, Reading]
    expected: dict[str, float]
    """See `Allowance.expected_by`. It lacks the quotas that were not known, or not freshly."""


@dataclass
class Allowance:
    at: float = 0
    buckets: dict[str, Bucket] = field(default_factory=dict)
    direct_buckets: dict[str, Bucket] = field(default_factory=dict)
    """Direct calls wait only for these, which runs do not draw on. They take from `buckets` as well."""
    blocked_until: float = 0
    """The provider has asked that nothing be sent before this time."""
    daily_reset: float | None = None
    """If a daily limit is the cause of that, when it resets."""
    adaptation: Adaptation = field(default_factory=Adaptation)

    def advance(self, now: float) -> None:
        """Refill the buckets. Limits that nobody has met for an hour may have changed, and are forgotten."""
        seconds, self.at = max(now - self.at, 0), max(now, self.at)
        if seconds > _FORGET_SECONDS:
            self.buckets, self.direct_buckets, self.adaptation = {}, {}, Adaptation()
        for bucket in (*self.buckets.values(), *self.direct_buckets.values()):
            bucket.supplied = bucket.supplied_after(seconds)

    def set_limit(self, quota: str, per_minute: float, *, is_even: bool) -> Bucket:
        for buckets in (self.buckets,) if quota == ADAPTED else (self.direct_buckets, self.buckets):
            bucket = buckets.setdefault(quota, Bucket(per_minute, supplied=math.inf))
            bucket.per_minute, bucket.is_even = per_minute, is_even
            bucket.supplied = bucket.supplied_after(0)
        return bucket

    # Taking

    def seconds_for(self, demand: Demand) -> float:
        """How long the slowest bucket takes to refill by this much."""
        amounts = self.amounts_of(demand)
        return max((amount / self.buckets[name].rate for name, amount in amounts.items()), default=0)

    def amounts_of(self, demand: Demand, *, is_direct: bool = False) -> Demand:
        """What a demand takes from each bucket. Direct calls are not held to the adapted rate."""
        amounts = {name: demand[name] for name in self.buckets if name in demand}
        if ADAPTED in self.buckets and demand and not is_direct:
            amounts[ADAPTED] = self._weight_of(demand)
        return amounts

    def take(self, demand: Demand, *, is_direct: bool) -> Claim:
        amounts = self.amounts_of(demand, is_direct=is_direct)
        due_at = {name: self.buckets[name].take(amount, _RESERVE) for name, amount in amounts.items()}
        if is_direct:
            due_at = {name: self.direct_buckets[name].take(amount, 0) for name, amount in amounts.items()}
        return Claim(is_direct, due_at, {name: self.buckets[name].taken for name in amounts})

    def give_back(self, demand: Demand) -> None:
        for name, amount in self.amounts_of(demand).items():
            bucket = self.buckets[name]
            bucket.supplied = min(bucket.supplied + amount, bucket.taken + bucket.capacity)

    def wait_for(self, claim: Claim, now: float) -> tuple[float, str | None]:
        """The seconds until the claim is due, and the quota that takes longest."""
        buckets = self.direct_buckets if claim.is_direct else self.buckets
        waits = [
            ((due_at - bucket.supplied) / bucket.rate - (now - self.at), name)
            for name, due_at in claim.due_at.items()
            if (bucket := buckets.get(name)) and due_at <= bucket.taken + bucket.capacity
        ]
        return max(waits, default=(0.0, None))

    def has_plenty(self, demand: Demand, now: float, *, is_direct: bool) -> bool:
        """Whether over half of every bucket would be left, so that the demand need not be claimed first."""
        for name, amount in self.amounts_of(demand, is_direct=is_direct).items():
            bucket = self.buckets[name]
            left = bucket.supplied_after(now - self.at) - bucket.taken - amount
            if bucket.is_even or left < bucket.capacity / 2:
                return False
        return now >= self.blocked_until

    def expected_by(self, taken_through: dict[str, float], now: float) -> dict[str, float]:
        """What the provider should have left after a request, leaving out every correction so far.

        Comparing that with the response gives the total correction, so late responses never add up.
        """
        return {
            name: each.supplied_after(now - self.at) - each.corrected - taken_through[name]
            for name, each in self.buckets.items()
            if name in taken_through
        }

    # Learning

    def observe(self, seen: Observation) -> None:
        """Adopt the limits that a response stated, and correct each bucket's level to match."""
        for quota, reading in seen.readings.items():
            if (known := self.buckets.get(quota)) and known.read_at > seen.sent_at:
                continue
            if known is None:
                self.buckets.pop(ADAPTED, None)  # Its unit has changed.
                self.adaptation = Adaptation()
            elif reading.per_minute < known.per_minute and ADAPTED in self.buckets:
                # The provider's short window is empty, and the claims so far were sized for the old limit.
                self.adaptation.forget_refusals(self.at)
                self.buckets[ADAPTED].supplied -= self.buckets[ADAPTED].rate * _WINDOW_SECONDS
            bucket = self.set_limit(quota, reading.per_minute, is_even=reading.has_short_window)
            bucket.read_at = seen.sent_at
            if reading.remaining is None or bucket.is_even:
                continue
            if quota in seen.expected:
                error = reading.remaining - seen.expected[quota] - bucket.corrected
            else:
                error = min(reading.remaining + bucket.rate * (self.at - seen.sent_at) - bucket.level, 0)
            bucket.correct(math.copysign(max(abs(error) - reading.rounding, 0), error))

    def block(self, until: float, daily_reset: float | None) -> None:
        if until > self.blocked_until:
            self.blocked_until, self.daily_reset = until, daily_reset
        if until - self.at > _TRIAL_ENDING_PAUSE_SECONDS and (bucket := self.buckets.get(ADAPTED)):
            rate = self.adaptation.rate_after_a_pause(bucket.per_minute, until)
            self.set_limit(ADAPTED, rate, is_even=True)

    def adapt(self, sent: list[Demand], refused: list[tuple[float, Demand]]) -> None:
        """Count the requests that runs have sent, and those that were refused under no stated limit.

        Each refusal comes with the time of its request. One from before the last cut says nothing new.
        """
        fresh = [self._weight_of(demand) for sent_at, demand in refused if sent_at >= self.adaptation.cut_at]
        self.adaptation.count(list(map(self._weight_of, sent)), fresh, self.at)
        if self.at < self.blocked_until:
            return
        bucket = self.buckets.get(ADAPTED)
        rate = self.adaptation.next_rate(
            bucket.per_minute if bucket else None, self.at, has_limits=bool(self._stated())
        )
        if rate is None:
            self.buckets.pop(ADAPTED, None)
        else:
            self.set_limit(ADAPTED, rate, is_even=True)

    def _weight_of(self, demand: Demand) -> float:
        """The demand's share of the tightest stated limit or, if none is stated, its number of requests."""
        shares = (min(demand[name] / each.per_minute, 1) for name, each in self._stated().items())
        return max(shares, default=demand[Quota.REQUESTS])

    def _stated(self) -> dict[str, Bucket]:
        return {name: each for name, each in self.buckets.items() if name not in (ADAPTED, *OWN)}
