"""Paces one model request, and decides whether to send it again after a 429."""

import random
import time

from papayya import _runtime
from papayya._fences import Fence
from papayya._util.clock import timestamp
from papayya._util.display_text import duration
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._pacing.allowance import ADAPTED
from papayya.durable._pacing.endpoints import Endpoint
from papayya.durable._pacing.pacer import LONG_BLOCK_SECONDS, Permit
from papayya.durable._pacing.provider_waits import ProviderWait, pause_run
from papayya.durable._steps.waiter import Waiter
from papayya.models._limits.limit_headers import Quota, Reading, read_limits
from papayya.models._limits.throttling import Throttling
from papayya.models._protocols.readings import Reply, Request
from papayya.models.rate_limits import own_limits

_MAX_BACKOFF_SECONDS = 30
_MAX_OVERTAKINGS = 20
"""A request that is refused this often, while others succeed in between, is taken never to fit."""
_ADVICE = "Shorten its input, lower its reply limit, or get a higher limit."


class RequestPacing:
    """One request, across the times that it is sent."""

    def __init__(
        self,
        endpoint: Endpoint,
        request: Request,
        meter: CallMeter,
        waiter: Waiter,
        *,
        counts_reply_limit: bool,
    ) -> None:
        self._endpoint, self._pacer, self._request = endpoint, endpoint.pacer, request
        self._meter, self._waiter, self._counts_reply_limit = meter, waiter, counts_reply_limit
        self._own_limits = own_limits(request.model)
        self.is_patient = meter.attempt.is_row and not meter.has_fallback
        """Whether it waits as long as it takes. Otherwise its caller gets a refusal, and decides."""
        self._permit: Permit | None = None
        self._readings: dict[str, Reading] = {}
        self._refusals = self._overtakings = 0
        self._refused_since, self._refused_at = time.time(), 0.0
        self._is_oversized = False

    def own_refusal(self) -> str | None:
        """Why the request can never fit the limit from `set_rate_limit`, if it cannot."""
        if (limit := self._own_limits.get(Quota.OWN_TOKENS)) is None:
            return None
        tokens = self._pacer.estimator.least_tokens(
            self._request, counts_reply_limit=self._counts_reply_limit
        )
        if tokens <= limit:
            return None
        size = f"It counts as about {tokens:,} tokens"
        return f"{size}, and set_rate_limit allows {limit:,.0f} a minute. {_ADVICE}"

    async def wait_for_turn(self) -> None:
        """Return once the request may be sent. Raises the attempt's ending if that stops meanwhile."""
        pacer, meter = self._pacer, self._meter
        demand = pacer.estimator.estimate(self._request, counts_reply_limit=self._counts_reply_limit)
        if not self._is_oversized:  # Only the provider knows whether it fits. A refusal costs no allowance.
            limits = {name: bucket.per_minute for name, bucket in pacer.allowance.buckets.items()}
            demand = {
                name: amount if name in self._own_limits or amount <= limits.get(name, amount) else 0
                for name, amount in demand.items()
            }
        wait = ProviderWait(meter.attempt, meter.call, self._waiter)
        self._permit = permit = Permit(
            demand=demand,
            own_limits=self._own_limits,
            is_direct=not meter.attempt.is_row,
            on_change=wait.wake,
        )
        pacer.ask(permit, is_repeat=self._refusals > 0)
        if permit.is_granted:
            return

        def is_over() -> bool:
            return permit.is_granted or (not self.is_patient and pacer.blocked_seconds > LONG_BLOCK_SECONDS)

        def reason() -> tuple[str, float | None]:
            if pacer.tightest or pacer.blocked_seconds > 0:
                meter.give_up_estimate()
            return self._reason()

        try:
            await wait.until(is_over, reason)
        except BaseException:
            pacer.withdraw(permit)
            raise
        if not permit.is_granted:
            pacer.withdraw(permit)

    def cancel(self) -> None:
        """Say that the request was not sent after all."""
        if self._permit is not None:
            self._pacer.withdraw(self._permit)

    def note_head(self, headers: dict[str, str], status: int) -> None:
        self._readings = read_limits(headers)
        if self._permit is not None and status != 429:
            self._pacer.note_answer(self._permit, self._readings, None)

    def note_reply(self, reply: Reply | None, sent_at: float) -> None:
        """Note that the provider has answered. `sent_at` is by the clock of the endpoint's watch."""
        if reply is not None:
            self._pacer.estimator.learn(self._request, reply)
        if self._meter.attempt.is_row or self._endpoint.watch.health.failing:
            self._endpoint.watch.note_success(sent_at, is_recovery=False)

    def note_refusal(self, refusal: Throttling) -> str | None:
        """Note a 429. Returns why the request can never fit, unless it can or the provider has said so."""
        never = None if refusal.never_fits or refusal.is_daily else self._why_it_never_fits()
        self._refusals, self._refused_at = self._refusals + 1, self._endpoint.watch.now()
        if self._permit is not None:
            self._pacer.note_answer(
                self._permit, self._readings, Throttling(never_fits=True) if never else refusal
            )
        return never

    async def back_off(self, refusal: Throttling) -> None:
        """Prepare to send a refused request again. A wait that the provider asked for is in the allowance."""
        meter, patience = self._meter, _runtime.current().timings.outage_seconds
        if refusal.is_daily:
            self._refused_since = time.time() + (refusal.seconds or 0)
        elif time.time() - self._refused_since > patience:
            reason = f"outage: {self._endpoint.name} has answered a request with 429 for {duration(patience)}"
            await pause_run(meter.attempt, meter.call, Fence.OUTAGE, reason, self._waiter)
        if (refusal.seconds or 0) < 1 and (not refusal.seconds or self._refusals > 3):
            doublings = self._refusals - 1 if refusal.seconds is None else self._refusals - 6
            seconds = min(2.0 ** min(doublings, 10), _MAX_BACKOFF_SECONDS) * random.uniform(0.8, 1.2)
            meter.give_up_estimate()
            await ProviderWait(meter.attempt, meter.call, self._waiter).sleep(seconds, self._reason()[0])

    def _why_it_never_fits(self) -> str | None:
        demand = self._pacer.estimator.estimate(self._request, counts_reply_limit=self._counts_reply_limit)
        for quota, reading in self._readings.items():
            limit = reading.per_minute
            is_full = (reading.remaining or 0) + reading.rounding >= 0.95 * limit
            if quota != Quota.OUTPUT_TOKENS and demand[quota] > limit:
                # An estimate can be off. So unless it is far over, the request is tried on a full allowance.
                if is_full or self._is_oversized or demand[quota] > 2 * limit:
                    size = f"It counts as about {demand[quota]:,.0f} {quota}"
                    return f"{size}, and the provider allows {limit:,} a minute. {_ADVICE}"
                self._is_oversized = True
        if self._refusals and self._endpoint.watch.health.proven_at > self._refused_at:
            self._overtakings, self._refused_since = self._overtakings + 1, time.time()
        if self._overtakings >= _MAX_OVERTAKINGS:
            return f"It was refused {self._refusals} times while other requests succeeded. {_ADVICE}"
        return None

    def _reason(self) -> tuple[str, float | None]:
        """What to show, and the time until which the item may park."""
        pacer, name = self._pacer, self._endpoint.name
        blocked, reset = pacer.blocked_seconds, pacer.allowance.daily_reset
        parks_until = time.time() + blocked if blocked > LONG_BLOCK_SECONDS else None
        if blocked > 0 and reset is not None:
            return (
                f"waiting for the daily limit of {name} to reset, at {timestamp(reset + 59)[:16]}Z",
                parks_until,
            )
        if parks_until is not None:
            return (
                f"held back by the rate limit of {name} until {timestamp(parks_until + 59)[:16]}Z",
                parks_until,
            )
        quota = pacer.tightest
        if quota is None or quota == ADAPTED or (bucket := pacer.allowance.buckets.get(quota)) is None:
            return f"held back by the rate limit of {name}", None
        whose = "your" if quota in self._own_limits else "the"
        limit = f"{bucket.per_minute:,.0f} {quota.removeprefix('own ')} a minute"
        return f"held back by {whose} rate limit of {name}, which is {limit}", None
