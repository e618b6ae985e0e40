"""Tries, retries, inspects and commits one call of a step that no record serves."""

import asyncio
import functools
import inspect
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from papayya._redaction import credentials
from papayya._serialization import framework_objects, previews
from papayya._statuses import Outcome
from papayya._util.clock import timestamp
from papayya._util.introspection import is_async
from papayya._util.log import logger
from papayya._util.threads import post, set_within
from papayya.durable import active_context
from papayya.durable._attempt.active_clock import ActiveClock
from papayya.durable._attempt.backend import Retry
from papayya.durable._attempt.body_runner import pause_for
from papayya.durable._batching import unseen_calls
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._metering import reply_verdicts
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._outcomes.custom_checks import CheckRunner
from papayya.durable._outcomes.inspectors import OK, Check, Verdict, inspect_result
from papayya.durable._pacing.outage_handling import OutageHandling
from papayya.durable._records import failures
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.entries import REASON_CHARACTERS
from papayya.durable._records.step_usage import add_usage
from papayya.durable._steps.retry_policy import retry_delay
from papayya.durable._steps.step_call import Call, Scope, Step, is_own_timer
from papayya.durable._steps.waiter import Raised, Waiter
from papayya.durable.types import TaskEntry
from papayya.errors import (
    ApprovalRejected,
    EncodingError,
    NonRetriable,
    PapayyaError,
    RunaError,
    ServiceUnavailable,
    WaitExpired,
)
from papayya.models import provider_errors
from papayya.models._protocols.readings import Reply

retry_log = logging.getLogger("papayya.retries")

REFUSED = object()
"""Takes the place of a result when the attempt stopped before the call could finish."""


class _StepTimer:
    """Calls `expire` once a step has no time left. Waiting, as for its cap, does not count."""

    def __init__(self, seconds_left: Callable[[], float], expire: Callable[[], None]) -> None:
        self._seconds_left, self._expire = seconds_left, expire
        with set_within(is_own_timer, True):
            self._timer = asyncio.get_running_loop().call_later(max(seconds_left(), 0), self._check)

    def _check(self) -> None:
        if (left := self._seconds_left()) > 0:
            self._timer = asyncio.get_running_loop().call_later(max(left, 0.01), self._check)
        else:
            self._expire()

    def cancel(self) -> None:
        self._timer.cancel()


class Execution:
    """The tries of one call."""

    def __init__(
        self, item: active_context.ItemHandle, step: Step, call: Call, arguments: Arguments, waiter: Waiter
    ) -> None:
        self._item, self._attempt = item, item._attempt
        self._step, self._call, self._waiter = step, call, waiter
        self._item_id = step.item_id or self._attempt.checkpoint.item_id
        self._input = arguments.snapshot(step.snapshot) if self._item_id is not None else None
        self._anonymous, self._states = arguments.anonymous, arguments.states
        self._contexts, self._as_tool = arguments.contexts, call.scope.awaits_tools
        self._retry: Retry | None = None
        self._retried_by_library = 0
        call.retried = call_notes(call.recorded).retried if call.recorded else 0
        self._seconds = 0.0
        self._context_state: Any = None
        self._setbacks = list(self._attempt.records.setbacks.values())
        self.meter = CallMeter(self._attempt, call, step)
        self._outages = OutageHandling(self.meter, waiter)
        self._faults: list[tuple[BaseException, reply_verdicts.Fault | None]] = []
        """Each exception of the latest try, with the provider's fault that caused it."""
        self._checker = CheckRunner(self.meter, waiter)
        self.entry: TaskEntry | None = None
        """What was committed. Only a result or a final failure leaves an entry."""
        self.shown: Any = None
        """The value to display as the result."""

    async def run(self, fns: Sequence[Callable[[], Any]]) -> Any:
        """Try until the call succeeds or fails for good. Returns a result, `Raised` or `REFUSED`.

        `fns` are the step's function and then its fallbacks, each with the arguments bound.
        """
        attempt, call, waiter = self._attempt, self._call, self._waiter
        self._warn_if_ambiguous()
        self._context_state = framework_objects.state_of(self._contexts)
        if call.scope.call is not None:
            await waiter.result(attempt.save_start(call.scope.call))
        self.meter.begin_try()
        while await attempt.calls.admit(call, self._retry, attempt.backend, waiter):
            if not call.repeatable:
                await waiter.result(attempt.save_start(call))
            scope = Scope(call)
            result = await self._try_each(fns, scope)
            if call.blocked:
                break
            if not isinstance(result, Raised):
                self._outages.note_success()
                return await self._succeed(result)
            assert isinstance(result.error, Exception)
            if ending := pause_for(result.error):
                self.meter.save()
                attempt.stop(ending)
                return result
            failed_inside = failures.blamed_steps(result.error, attempt.id)
            await attempt.save_amended(attempt.matcher.reopen(scope, failed_inside), waiter)
            delay = await self._next_delay(result.error, has_failed_inside=bool(failed_inside))
            if delay is None:
                return await self._fail(result.error)
            await waiter.result(self.meter.save())
            message = provider_errors.explanation_of(result.error)[:REASON_CHARACTERS]
            self._retry = Retry(delay, type(result.error).__name__, message)
            with active_context.logging_about(attempt, call.name):
                retry_log.info("Step %r will be retried after %s", call.label, self._retry.error_type)
            self.meter.begin_try()
        return REFUSED

    async def reject(self, error: ApprovalRejected) -> Raised:
        """Record that the call was not approved. That is no fault of the step's, so its outcome is `ok`."""
        return await self._fail(error, is_expected=True)

    async def _next_delay(self, error: Exception, *, has_failed_inside: bool) -> float | None:
        """Seconds until the next try, or `None` if there is none. A provider's outage uses up no retry."""
        meter, retried_before = self.meter, self._retried_by_library
        delay = self._retry_delay(error, has_failed_inside=has_failed_inside)
        fault = next((fault for raised, fault in self._faults if raised is error), None)
        self._faults.clear()
        if fault and meter.has_used_retries:
            return None
        is_excused = False
        if (
            fault
            and self._attempt.is_row
            and not has_failed_inside
            and (meter.may_retry or meter.may_start_over)
        ):
            await self._waiter.result(meter.save())
            is_excused = await self._outages.excuses(*fault, is_last_try=delay is None)
        if is_excused:
            delay, self._retried_by_library = 0.0, retried_before
        if delay is None or meter.may_retry:
            self._call.retried += delay is not None and not is_excused
            return delay
        if fault and meter.may_start_over:
            await self._outages.start_over(delay, is_retry=not is_excused)
        return None

    def _retry_delay(self, error: Exception, *, has_failed_inside: bool) -> float | None:
        meter, retries = self.meter, self._step.retries
        # An inner step has had its own retries, so by default the outer step does not multiply them.
        is_spent = has_failed_inside or reply_verdicts.came_from_reply(meter, error)
        if framework_objects.is_for_model(error) or (retries is None and is_spent):
            return None
        self._retried_by_library += reply_verdicts.library_retries(meter)
        is_ours = isinstance(error, NonRetriable | PapayyaError | RunaError)
        cause = error if is_ours else reply_verdicts.provider_fault(meter, error)
        return retry_delay(cause, retried=self._call.retried + self._retried_by_library, retries=retries)

    async def _try_each(self, fns: Sequence[Callable[[], Any]], scope: Scope) -> Any:
        """Make one try: call the function, and each fallback in turn while the model is down or refuses."""
        meter, failed = self.meter, []
        self._outages.note_try()
        for number, fn in enumerate(fns, 1):
            meter.has_fallback = number < len(fns)
            result = await self._try_once(fn, scope, is_fallback=number > 1)
            if len(fns) == 1 or self._call.blocked:
                return result
            if isinstance(result, Raised):
                if not reply_verdicts.is_providers(meter, result.error):
                    return result
                failed.append(result)
            elif number == len(fns) or not reply_verdicts.was_declined(meter):
                return result
        # Another try is worth making if any model may come back, and a pause if any lacks only credit.
        for kind in ("transient", "credit"):
            if found := [each for each in failed if _kind_of(each.error) == kind]:
                return found[0]
        return failed[-1]

    async def _try_once(self, fn: Callable[[], Any], scope: Scope, *, is_fallback: bool) -> Any:
        """Call the function once, and work out what that cost. Returns its result, or `Raised`."""
        call, step, meter = self._call, self._step, self.meter
        call.verdict, meter.returned = None, None
        clock = call.clock = ActiveClock(threading.RLock())
        waited = meter.seconds_waited

        def elapsed() -> float:
            return clock.attempt_seconds - (meter.seconds_waited - waited)

        try:
            if is_fallback:
                await meter.ask_again(self._waiter)
            with active_context.in_scope(self._item, scope, meter):
                result = fn()
            if inspect.isawaitable(result):
                result = await self._await(result, scope, elapsed)
            meter.note_result(result, is_free=any(result is inner for inner in call.inner_replies))
            if step.timeout is not None and not call.awaited and elapsed() > step.timeout:
                message = (
                    "Step %r of item %s took longer than its timeout. It is sync, so its result is kept."
                )
                logger.warning(message, call.name, self._attempt.id)
        except Exception as error:
            raised = reply_verdicts.as_credit_error(meter, error) or error
            meter.note_error(raised)
            self._faults.append((raised, reply_verdicts.passing_fault(meter, raised)))
            return Raised(raised)
        finally:
            call.inner_replies = []
            self._seconds += elapsed()
        return result

    async def _await(self, awaitable: Any, scope: Scope, elapsed: Callable[[], float]) -> Any:
        """Await what the function returned, under the step's timeout. A stop can interrupt the wait."""
        call, timeout = self._call, self._step.timeout
        call.awaited = "declared" if is_async(self._step.fn) else "hidden"
        self._attempt.calls.awaited_steps.add(self._step.code_id)
        call.blocks_loop = False
        await self._waiter.become_async()
        call.thread = threading.get_ident()
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)

        def expire() -> None:
            if call.interrupt is not None and not limit.expired():
                limit.reschedule(loop.time())

        timer = None if timeout is None else _StepTimer(lambda: timeout - elapsed(), expire)
        try:
            async with limit:
                call.interrupt = functools.partial(post, loop, expire)
                with active_context.in_scope(self._item, scope, self.meter):
                    return await awaitable
        except TimeoutError as error:
            if limit.expired() and not call.blocked:
                raise TimeoutError(f"Step {call.name!r} timed out after {timeout:g} seconds.") from error
            raise
        finally:
            call.interrupt = None
            if timer is not None:
                timer.cancel()

    async def _succeed(self, result: Any) -> Any:
        """Inspect, check and commit a result. A result that cannot be stored fails the step."""
        step, meter = self._step, self.meter
        reply = meter.returned or Reply()
        if step.kind != "llm" and reply.total_tokens is None:  # Any dict may have a key called "choices".
            reply = Reply()
        problem = None if step.internal else reply_verdicts.bad_reply(meter, reply)
        verdict = self._call.verdict or (OK if step.internal else None)
        if verdict is None:
            allow_none = step.returns is type(None)
            verdict = inspect_result(result, problem, allow_empty=step.allow_empty, allow_none=allow_none)
        made_good = reply_verdicts.made_good(meter, self._setbacks)
        exchanges = list(meter.ask)  # A check that calls a model replaces them.
        if not step.internal and step.kind != "guardrail" and (applicable := self._checks()):
            verdict = await self._checker.apply(applicable, result, verdict)
        is_ok = verdict.status == Outcome.OK
        try:
            await self._commit(result, verdict, CallNotes(bad_reply=None if is_ok else problem))
        except EncodingError as error:
            return await self._fail(error)
        await unseen_calls.pause_if_unbatched(meter, exchanges, self._waiter)
        if is_ok and made_good:
            await self._attempt.save_amended(self._attempt.make_good(made_good), self._waiter)
        if framework_objects.state_of(self._contexts) != self._context_state:
            warnings.warn(
                f"The framework's context changed while step {step.label!r} ran. A recorded step does not "
                "run again, so that change would be missing after a restart. Return what later code needs, "
                "or make the change outside the step.",
                stacklevel=1,
            )
        self.shown = reply.text or (step.captured and reply.message.text) or result
        return result

    def _checks(self) -> list[Check]:
        """The item's checks, then those of the enclosing nested agents. A shared check runs only once."""
        applicable = list(self._attempt.limits.checks)
        for agent in self._call.nested_agents:
            applicable += [check for check in agent.limits.checks if check not in applicable]
        return applicable

    async def _fail(self, error: Exception, *, is_expected: bool = False) -> Raised:
        """Commit a final failure."""
        call, reason = self._call, failures.describe(error)[:REASON_CHARACTERS]
        absorbed = bool(call.part and call.part.absorbs and call.part.absorbs(error))
        # An unrepeatable step may run again only after the whole item has failed, never after a crash.
        notes = CallNotes(error=failures.encode_exception(error), passed=absorbed or not call.repeatable)
        if reply_verdicts.came_from_reply(self.meter, error):
            notes |= CallNotes(bad_reply=reply_verdicts.bad_reply(self.meter))
        is_expected |= isinstance(error, WaitExpired) and self._step.internal
        is_expected |= framework_objects.asks_model_again(error)
        verdict = OK if is_expected else Verdict(Outcome.FAILED, reason)
        await self._commit(None, verdict, notes)
        if not absorbed:
            failures.blame(error, self._attempt.id, call.name)
            self._attempt.keep_failures(call.scope, [call.name])
        return Raised(error)

    async def _commit(self, result: Any, verdict: Verdict, notes: CallNotes) -> None:
        call, checkpoint = self._call, self._attempt.checkpoint
        charges, metered = await self.meter.totals(self._waiter)
        own = CallNotes(
            incidental=self._states.incidental(), captured=self._step.captured, as_tool=self._as_tool
        )
        entry = TaskEntry(
            call.name,
            result,
            round(self._seconds * 1000),
            timestamp(),
            item_id=self._item_id,
            input_snapshot=self._input,
            output_snapshot=None if self._item_id is None or own.captured else previews.snapshot(result),
            kind=call.kind,
            partition_key=checkpoint.partition_key,
            metadata=checkpoint.metadata,
            outcome_status=verdict.status.value,
            outcome_reason=verdict.reason,
            agent_version=checkpoint.agent_version,
            attempt=call.generation,
            retry_count=call.retried,
            check_errors=self._checker.errors,
            call=call.notes(notes | own | metered),
        )
        if self._retry is not None:
            reason = credentials.without_secrets(f"{self._retry.error_type}: {self._retry.message}")
            entry.retry_reason = reason[:REASON_CHARACTERS]
        entry = add_usage(entry, charges, self.meter.returned if call.kind == "llm" else None)
        if entry.cost_usd == 0 and entry.cost_priced and not entry.llm_total_tokens:
            entry.reused_from = self.meter.replies.taken_from
        saved = self._attempt.save(entry, self.meter.replies.kept)
        self.entry = entry
        await self._waiter.result(saved)

    def _warn_if_ambiguous(self) -> None:
        call = self._call
        if not self._anonymous or self._step.internal or not call.concurrent:
            return
        others = (other for other in self._attempt.calls.snapshot() if other is not call)
        if any(other.scope is call.scope and other.label == call.label for other in others):
            warnings.warn(
                f"Concurrent calls of step {call.label!r} have no arguments to tell them apart, so after a "
                "restart one could be given another's result. Pass what varies as an argument, or set key=.",
                stacklevel=1,
            )


def _kind_of(error: BaseException) -> str:
    is_down = isinstance(error, ServiceUnavailable)
    return "transient" if is_down else provider_errors.classify_provider_error(error)
