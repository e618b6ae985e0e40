"""Lets this process's requests to one model go as fast as the shared allowance permits."""

import asyncio
import collections
import functools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from papayya._util.threads import post, spawn
from papayya.durable._pacing.allowance import BLOCK_SECONDS, OWN, Allowance, Claim, Observation
from papayya.durable._pacing.shared_state import SharedState
from papayya.models._limits.demand import Demand, DemandEstimator
from papayya.models._limits.limit_headers import Reading
from papayya.models._limits.throttling import Throttling

T = TypeVar("T")

LONG_BLOCK_SECONDS = 90
"""A direct call does not wait for a longer block, and a worker parks its item."""
_MAX_BLOCK_SECONDS = 3600
"""A provider is asked again this often, whatever it said, in case its limit has been raised."""
_REPORT_SECONDS = 1
_FRESH_SECONDS = 2
_GATHERING_SECONDS = 0.1
"""While requests keep coming, this pause lets the next block have several of them."""
_UNCLAIMED_SECONDS = 1
"""How much of the allowance a process may use between two reports, while there is plenty."""


@dataclass(eq=False, kw_only=True)
class Permit:
    """One request's place in the queue."""

    demand: Demand
    own_limits: dict[str, float]
    is_direct: bool
    on_change: Callable[[], None] = lambda: None
    """It is called, from any thread, when the permit is granted or its reason for waiting changes."""
    is_granted: bool = False
    is_withdrawn: bool = False
    granted_at: float = 0
    expected: dict[str, float] = field(default_factory=dict)


@dataclass
class _Report:
    """What has happened in this process since it last changed the shared allowance."""

    unclaimed: list[tuple[Demand, bool]] = field(default_factory=list)
    total_unclaimed: Demand = field(default_factory=dict)
    unused: list[Demand] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    blocks: list[tuple[float, float | None]] = field(default_factory=list)
    """When each pause ends, and when its daily limit resets. Both are by the loop's clock, because this
    process's estimate of the ledger's clock falls behind after a slow commit."""
    sent: list[Demand] = field(default_factory=list)
    refused: list[tuple[float, Demand]] = field(default_factory=list)

    def apply(self, allowance: Allowance, now: float, loop_now: float) -> None:
        allowance.advance(now)
        for demand, is_direct in self.unclaimed:
            allowance.take(demand, is_direct=is_direct)
        for demand in self.unused:
            allowance.give_back(demand)
        for observation in self.observations:
            allowance.observe(observation)
        for until, reset in self.blocks:
            allowance.block(now + until - loop_now, None if reset is None else now + reset - loop_now)
        allowance.adapt(self.sent, self.refused)


class Pacer:
    """Direct calls and the rows of runs have a queue each. Any thread may call the public methods."""

    def __init__(self, shared: SharedState[Allowance], loop: asyncio.AbstractEventLoop) -> None:
        self._shared, self._loop = shared, loop
        self.estimator = DemandEstimator()
        self.tightest: str | None = None
        """The quota that requests last had to wait for."""
        self._lock = threading.Lock()
        self._queues = {is_direct: collections.deque[Permit]() for is_direct in (True, False)}
        self._serving: set[bool] = set()
        self._report, self._is_report_due = _Report(), False
        self._blocked_until = -math.inf
        """By the loop's clock. It covers the blocks that are not yet in the shared allowance."""

    @property
    def allowance(self) -> Allowance:
        return self._shared.latest

    @property
    def blocked_seconds(self) -> float:
        return max(self._blocked_until - self._loop.time(), self.allowance.blocked_until - self._shared.now())

    def ask(self, permit: Permit, *, is_repeat: bool = False) -> None:
        """Grant the permit now, or queue it. A request that was refused goes to the front."""
        with self._lock:
            queue = self._queues[permit.is_direct]
            if not queue and self._take_unclaimed(permit):
                return
            (queue.appendleft if is_repeat else queue.append)(permit)
            if permit.is_direct not in self._serving:
                self._serving.add(permit.is_direct)
                post(self._loop, lambda: spawn(self._serve(is_direct=permit.is_direct)))

    def withdraw(self, permit: Permit) -> None:
        """Say that the request will not be sent after all."""
        with self._lock:
            if permit.is_granted and not permit.is_withdrawn and self.allowance.buckets:
                self._report.unused.append(_total([permit]))
                self._report_soon()
            permit.is_withdrawn = True

    def note_answer(self, permit: Permit, readings: dict[str, Reading], refusal: Throttling | None) -> None:
        """Learn from the head of a response."""
        now = self._loop.time()
        is_explained = any(
            each.remaining is not None and each.remaining - each.rounding < max(permit.demand[quota], 1)
            for quota, each in readings.items()
            if not each.has_short_window
        )
        with self._lock:
            report = self._report
            if readings:
                report.observations.append(Observation(permit.granted_at, readings, permit.expected))
            if refusal is not None and not refusal.never_fits:
                if refusal.seconds:
                    until = now + min(refusal.seconds, _MAX_BLOCK_SECONDS)
                    report.blocks.append((until, now + refusal.seconds if refusal.is_daily else None))
                    self._blocked_until = max(self._blocked_until, until)
                if not (is_explained or refusal.is_daily or permit.is_direct):
                    report.refused.append((permit.granted_at, permit.demand))
            if readings or refusal:
                self._report_soon(at_once=refusal is not None or not self.allowance.buckets)

    def _take_unclaimed(self, permit: Permit) -> bool:
        """Grant a permit without asking the ledger first, if the allowance is far from used up."""
        allowance, report, now = self.allowance, self._report, self._shared.now()
        is_fresh = now - allowance.at < _FRESH_SECONDS
        is_blocked = self._loop.time() < self._blocked_until
        if permit.own_limits or is_blocked or not (is_fresh or permit.is_direct):
            return False
        amounts, earlier = _total([permit]), report.total_unclaimed
        total = {name: amount + earlier.get(name, 0) for name, amount in amounts.items()}
        has_plenty = allowance.has_plenty(total, now, is_direct=permit.is_direct)
        if not has_plenty or allowance.seconds_for(earlier) > _UNCLAIMED_SECONDS:
            return False
        if allowance.buckets:
            report.unclaimed.append((amounts, permit.is_direct))
            report.total_unclaimed = total
        through = {name: each.taken + total.get(name, 0) for name, each in allowance.buckets.items()}
        self._grant(permit, through if is_fresh else {})
        return True

    def _grant(self, permit: Permit, taken_through: dict[str, float]) -> None:
        permit.granted_at = self._shared.now()
        permit.expected = self.allowance.expected_by(taken_through, permit.granted_at)
        permit.is_granted = True
        if not permit.is_direct:
            self._report.sent.append(permit.demand)
        if self._report.sent or self._report.unclaimed:
            self._report_soon()

    async def _serve(self, *, is_direct: bool) -> None:
        """Empty one queue. Each round claims a block for its front, and grants that once it is due."""
        while block := self._next_block(is_direct=is_direct):
            amounts = _total(block)
            claim = await self._change(functools.partial(_claim, amounts, block))
            if claim is not None and await self._wait_until_due(claim, block):
                self._grant_block(block, claim)
                if len(self._queues[is_direct]) > len(block) and self._is_short(amounts):
                    await asyncio.sleep(_GATHERING_SECONDS)
            elif claim is not None:
                with self._lock:
                    self._report.unused.append(amounts)
                    self._report_soon()
            else:
                self._tell_waiting(is_direct=is_direct)
                await asyncio.sleep(min(self.blocked_seconds, _REPORT_SECONDS))

    def _is_short(self, amounts: Demand) -> bool:
        return 0 < self.allowance.seconds_for(amounts) < BLOCK_SECONDS / 2

    def _next_block(self, *, is_direct: bool) -> list[Permit]:
        block, seconds = list[Permit](), 0.0
        with self._lock:
            queue = self._queues[is_direct]
            while queue and (queue[0].is_withdrawn or queue[0].is_granted):
                queue.popleft()
            for permit in (each for each in queue if not (each.is_withdrawn or each.is_granted)):
                seconds += self.allowance.seconds_for(_total([permit]))
                is_unknown = not permit.own_limits.keys() <= self.allowance.buckets.keys()
                if block and (seconds > BLOCK_SECONDS or is_unknown or not self.allowance.at):
                    break
                block.append(permit)
            if not block:
                self._serving.discard(is_direct)
        return block

    async def _wait_until_due(self, claim: Claim, block: list[Permit]) -> bool:
        """Returns false if the block is no longer wanted, or the provider has since asked for a pause."""
        while not (all(each.is_withdrawn for each in block) or _is_blocked(block[0], self.blocked_seconds)):
            seconds, quota = self.allowance.wait_for(claim, self._shared.now())
            if seconds <= 0.001:
                return True
            if quota != self.tightest:
                self.tightest = quota
                self._tell_waiting(is_direct=claim.is_direct)
            await asyncio.sleep(min(seconds, _REPORT_SECONDS))
            if seconds > _REPORT_SECONDS:
                await self._change(lambda allowance: None)
        return False

    def _grant_block(self, block: list[Permit], claim: Claim) -> None:
        through = dict(claim.taken_through)
        with self._lock:
            for permit in reversed(block):
                amounts = _total([permit])
                if permit.is_withdrawn:
                    self._report.unused.append(amounts)
                else:
                    self._grant(permit, through)
                through = {name: total - amounts.get(name, 0) for name, total in through.items()}
        for permit in block:
            permit.on_change()

    def _tell_waiting(self, *, is_direct: bool) -> None:
        with self._lock:
            waiting = list(self._queues[is_direct])
        for permit in waiting:
            permit.on_change()

    def _report_soon(self, *, at_once: bool = False) -> None:
        """The lock must be held."""

        async def send() -> None:
            await asyncio.sleep(0 if at_once else _REPORT_SECONDS)
            if self._is_report_due:
                await self._change(lambda allowance: None)

        if at_once or not self._is_report_due:
            self._is_report_due = True
            post(self._loop, lambda: spawn(send()))

    async def _change(self, then: Callable[[Allowance], T]) -> T:
        """Add this process's report to the shared allowance, and then call `then` with that."""
        with self._lock:
            report, self._report, self._is_report_due = self._report, _Report(), False

        def apply(allowance: Allowance, now: float) -> T:
            report.apply(allowance, now, self._loop.time())
            return then(allowance)

        return await self._shared.change(apply)


def _total(permits: Iterable[Permit]) -> Demand:
    """What these requests take together. A limit that a program has set binds only that program."""
    total: Demand = {}
    for permit in permits:
        for name, amount in permit.demand.items():
            if name in permit.own_limits or name not in OWN:
                total[name] = total.get(name, 0) + amount
    return total


def _claim(amounts: Demand, block: list[Permit], allowance: Allowance) -> Claim | None:
    """Returns `None` during a pause, or if the block was put together for a much higher rate."""
    first = block[0]
    for quota, per_minute in first.own_limits.items():
        allowance.set_limit(quota, per_minute, is_even=True)
    is_blocked = _is_blocked(first, allowance.blocked_until - allowance.at)
    is_too_large = len(block) > 1 and allowance.seconds_for(amounts) > 4 * BLOCK_SECONDS
    return None if is_blocked or is_too_large else allowance.take(amounts, is_direct=first.is_direct)


def _is_blocked(permit: Permit, blocked_seconds: float) -> bool:
    return 0 < blocked_seconds <= (LONG_BLOCK_SECONDS if permit.is_direct else math.inf)
