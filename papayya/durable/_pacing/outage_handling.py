"""Keeps a row's step from failing, or using up its retries, when its provider is what is at fault."""

import dataclasses
import random
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

import sqlalchemy as sa

from papayya import _runtime
from papayya._fences import Fence, FenceViolation
from papayya._ledger.rows import item_rows
from papayya._ledger.tables import items
from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._statuses import ItemStatus
from papayya._util.clock import timestamp
from papayya._util.display_text import duration
from papayya._util.threads import shared_loop
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._pacing.endpoints import Endpoint, endpoint_for
from papayya.durable._pacing.health import Finding, Trouble
from papayya.durable._pacing.outage_watch import REPORT_SECONDS, HeldCall
from papayya.durable._pacing.provider_waits import ProviderWait, pause_run
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps.step_call import Scope
from papayya.durable._steps.waiter import Waiter
from papayya.models import provider_errors

T = TypeVar("T")

SET_ASIDE = "set aside after a provider's error, while other rows show whether the provider is down"

_MAX_EXCUSES = 10
_EXCUSED_SECONDS = 4
_MAX_BACKOFF_SECONDS = 30
_MIN_ASIDE_SECONDS = 5
_PROVIDERS_CODES = ("provider_server", "provider_overloaded", "timeout")


class OutageHandling:
    """The provider's faults in the tries of one call. It does nothing outside a run."""

    def __init__(self, meter: CallMeter, waiter: Waiter) -> None:
        self._meter, self._attempt, self._call, self._waiter = meter, meter.attempt, meter.call, waiter
        self._trouble: Trouble | None = None
        self._endpoint: Endpoint | None = None
        self._was_probe = False
        self._excuses = self._refusals = 0
        self._refused_since = self._tried_at = time.time()

    def note_try(self) -> None:
        self._tried_at = time.time()

    def note_success(self) -> None:
        """Seen requests report their own successes. This adds those of unseen calls, and recoveries."""
        is_unseen = self._attempt.is_row and any(each.request is None for each in self._meter.ask)
        if endpoint := self._endpoint or (self._unseen_endpoint() if is_unseen else None):
            sent_at = endpoint.watch.now() - (time.time() - self._tried_at)
            endpoint.watch.note_success(sent_at, is_recovery=self._trouble is not None)

    async def excuses(self, fault: BaseException, endpoint: Endpoint | None, *, is_last_try: bool) -> bool:
        """Wait if need be, and return whether the step may try again without using a retry.

        It raises the attempt's ending if the item is set aside, or its run is paused.
        """
        if not self._attempt.is_row or not self._call.repeatable:
            return False
        self._endpoint = self._endpoint or endpoint or self._unseen_endpoint()
        if (refusal := provider_errors.throttling_of(fault)) is not None:
            return not refusal.never_fits and await self._wait_out_refusal(refusal.seconds)
        if self._meter.step.has_own_retries:
            return False
        finding = await self._note(fault)
        assert self._trouble is not None and self._endpoint is not None
        watch = self._endpoint.watch
        if is_last_try and finding in (Finding.OWN, Finding.UNCLEAR) and not self._trouble.failed_before:
            # An outage may have just begun, and other processes may not have reported yet.
            await self._wait().sleep(self._seconds_for_evidence(), "")
            finding = await self._on_loop(watch.look_again(self._trouble))
        if finding is Finding.DOWN:
            finding = await self._wait_out_outage()
        if finding is Finding.GIVEN_UP:
            await self._pause(f"has failed for {{}} ({watch.health.problem})")
        if finding is Finding.DOWN or not is_last_try:
            return finding is Finding.DOWN
        if finding is Finding.PASSING and self._excuses < _MAX_EXCUSES:
            self._excuses += 1
            await self._wait().sleep(self._backoff(provider_errors.retry_after(fault), _EXCUSED_SECONDS), "")
            return True
        if finding is Finding.UNCLEAR and not self._was_set_aside:
            await self._set_aside_if_others_wait(_MIN_ASIDE_SECONDS)
        await self._on_loop(watch.forget(self._trouble))
        return False

    async def start_over(self, delay: float, *, is_retry: bool) -> None:
        """Have the body run again, for a reply that its caller has begun to read. Returns if it cannot."""
        if self._attempt.is_row and (self._attempt.on_worker or self._attempt.may_return):
            await self._wait().sleep(delay, "")
            self._call.retried += is_retry
            await self._set_aside(0)

    def _seconds_for_evidence(self) -> float:
        assert self._trouble is not None and self._endpoint is not None
        has_company = self._endpoint.watch.health.failing.keys() - {self._trouble.call}
        return 2 * REPORT_SECONDS if has_company or not self._trouble.vouches else REPORT_SECONDS / 2

    async def _note(self, fault: BaseException) -> Finding:
        endpoint = self._endpoint
        assert endpoint is not None
        trouble = self._trouble or Trouble(
            call=self._call.execution, failed_before=await self._failed_before()
        )
        trouble = dataclasses.replace(trouble, is_unavailable=provider_errors.is_unavailable(fault))
        problem = f"status {status}" if (status := provider_errors.status_of(fault)) else type(fault).__name__
        self._trouble, finding = await self._on_loop(endpoint.watch.note_failure(trouble, problem))
        return finding

    async def _wait_out_outage(self) -> Finding:
        """Wait until the endpoint is back, or it is this call's turn to probe it."""
        endpoint, trouble = self._endpoint, self._trouble
        assert endpoint is not None and trouble is not None
        watch, wait = endpoint.watch, self._wait()
        since, problem = watch.health.down_since or watch.now(), watch.health.problem
        if self._was_probe and not trouble.is_unavailable:  # The waiting rows may all be bad ones.
            await self._set_aside_if_others_wait(max((watch.now() - since) / 4, _MIN_ASIDE_SECONDS))
        reason = (
            f"waiting for {endpoint.name}, which has been down since {timestamp(since)[:19]}Z ({problem})"
        )
        watch.hold(held := HeldCall(watch.now(), wait.wake))
        try:
            await wait.until(lambda: held.is_released, lambda: (reason, None))
        finally:
            held.is_released = True
        self._was_probe, self._trouble = held.is_probe, dataclasses.replace(trouble, has_waited=True)
        return Finding.GIVEN_UP if held.was_given_up else Finding.DOWN

    async def _wait_out_refusal(self, asked: float | None) -> bool:
        """Wait after a 429 that the step itself got: every fallback was refused, or the call was unseen."""
        self._refused_since = self._refused_since if self._refusals else time.time()
        self._refusals += 1
        assert self._endpoint is not None
        if time.time() - self._refused_since > _runtime.current().timings.outage_seconds:
            await self._pause("has answered a request with 429 for {}")
        seconds = self._backoff(asked, 2.0 ** min(self._refusals - 1, 10))
        await self._wait().sleep(seconds, f"held back by the rate limit of {self._endpoint.name}")
        return True

    def _backoff(self, asked: float | None, usual: float) -> float:
        seconds = min(usual, _MAX_BACKOFF_SECONDS) * random.uniform(0.8, 1.2)
        return seconds if asked is None else min(max(asked, 0.01 * seconds), 3600)

    async def _pause(self, what: str) -> None:
        assert self._endpoint is not None
        reason = what.replace("{}", duration(_runtime.current().timings.outage_seconds), 1)
        reason = f"outage: {self._endpoint.name} {reason}"
        await pause_run(self._attempt, self._call, Fence.OUTAGE, reason, self._waiter)

    @property
    def _was_set_aside(self) -> bool:
        return self._call.recorded is not None and call_notes(self._call.recorded).retried > 0

    async def _set_aside_if_others_wait(self, seconds: float) -> None:
        """Give the item's slot to another row, whose request will show whether the provider works."""
        attempt, ledger = self._attempt, self._attempt.backend.ledger
        if attempt.on_worker and ledger is not None:
            queued = (items.c.run_id == attempt.run_id) & (items.c.status == ItemStatus.QUEUED)
            others_wait = await self._waiter.result(ledger.read_with_retry(item_rows.exist, queued))
        else:
            others_wait = attempt.may_return is not None and attempt.may_return()
        if others_wait:
            await self._set_aside(seconds)

    async def _set_aside(self, seconds: float) -> None:
        attempt, lineage = self._attempt, self._call.lineage
        if not all(call.repeatable for call in lineage):
            return
        self._call.retried = max(self._call.retried, 1)
        amended = [attempt.start_entry(call) for call in lineage if call.retried]
        ending = Ending(status=AttemptStatus.RELEASED, reason=SET_ASIDE, amended=amended)
        if attempt.on_worker:
            parked: dict[str, Any] = {"violation": FenceViolation(Fence.WAIT, SET_ASIDE), "waits": []}
            ending = dataclasses.replace(
                ending, status=AttemptStatus.WAITING, wake_at=time.time() + seconds, **parked
            )
        attempt.stop(ending)
        await attempt.calls.halt(Scope(self._call), self._waiter)

    async def _failed_before(self) -> bool:
        if self._call.recorded is not None and call_notes(self._call.recorded).error:
            return True
        link, ledger = self._attempt.backend.link, self._attempt.backend.ledger
        if link is None or ledger is None or link.row.replayed_from is None:
            return False
        return await self._waiter.result(ledger.read_with_retry(_failed_at_provider, link.row.replayed_from))

    def _unseen_endpoint(self) -> Endpoint:
        """Calls that papayya cannot see are taken to share an endpoint if they are of the same step."""
        label, agent = self._call.label, self._attempt.checkpoint.agent
        name = f"the provider of step {credentials.shorten(label, 80)!r}"
        return endpoint_for(self._attempt.backend.ledger, digests.digest([agent, label]), name)

    def _wait(self) -> ProviderWait:
        return ProviderWait(self._attempt, self._call, self._waiter)

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await self._waiter.result(shared_loop("papayya").submit(work))


def _failed_at_provider(db: sa.Connection, id: str) -> bool:
    return (row := item_rows.get(db, id)) is not None and row.error_code in _PROVIDERS_CODES
