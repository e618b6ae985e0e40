"""Runs one call of a step: serves its record, or else tries, retries, inspects and commits it."""

import asyncio
import functools
import inspect
import logging
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from papayya._ledger.limits.run_budget import LOST, UNMADE
from papayya._redaction import credentials
from papayya._serialization import previews, values
from papayya._statuses import Outcome
from papayya._util.clock import timestamp
from papayya._util.introspection import is_async, name_of
from papayya._util.log import logger
from papayya._util.threads import post, running_loop
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Retry
from papayya.durable._attempt.body_runner import pause_for
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._matching.mismatch_check import check_repeat
from papayya.durable._outcomes.custom_checks import CheckRunner
from papayya.durable._outcomes.inspectors import OK, Check, Verdict, inspect_result
from papayya.durable._records import failures
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.entries import REASON_CHARACTERS
from papayya.durable._records.step_usage import FREE, add_usage, bill_for
from papayya.durable._steps.retry_policy import retry_delay
from papayya.durable._steps.step_call import Call, Scope, Step
from papayya.durable._steps.waiter import Raised, Waiter, run_async, run_sync
from papayya.durable.types import TaskEntry
from papayya.errors import CreditExhausted, EncodingError, WorkloadPaused, message_of
from papayya.models.provider_errors import classify_provider_error, was_free
from papayya.models.reply_reader import Reply, read_reply

retry_log = logging.getLogger("papayya.retries")

_REFUSED = object()
"""Takes the place of a result when the attempt stopped before the call could finish."""


def wrap(step: Step, find_item: Callable[[], active_context.ItemHandle | None]) -> Callable[..., Any]:
    """Wrap the step's function so that each call is a step of the item that `find_item` then returns."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if (item := find_item()) is None:
            return await step.fn(*args, **kwargs)
        return await run_async(functools.partial(execute, item, step, args, kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        if (item := find_item()) is None:
            if active_context.may_have_lost_context():
                warnings.warn(
                    f"Step {step.label!r} ran in a thread with no active item, so it was neither "
                    "recorded nor priced. Use contextvars.copy_context().run, or item.step.",
                    stacklevel=2,
                )
            return step.fn(*args, **kwargs)
        # A lambda may return a coroutine too, which shows only once it has been called.
        hidden = step.wraps_async or step.code_id in item._attempt.calls.awaited_steps
        run = run_async if hidden and running_loop() else run_sync
        return run(functools.partial(execute, item, step, args, kwargs))

    return functools.update_wrapper(call_async if is_async(step.fn) else call, step.fn, updated=())


async def execute(
    item: active_context.ItemHandle, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], waiter: Waiter
) -> Any:
    """Make one call of a step. Returns its result, or its exception as `Raised`."""
    attempt = item._attempt
    await attempt.open(waiter)
    scope = active_context.scope_in(attempt)
    arguments = Arguments(step, args, kwargs, attempt.id, scope)
    attempt.check_duration()
    await attempt.raise_if_stopped(scope, waiter)
    call, amended, served, refusal = attempt.begin_call(scope, step, arguments, waiter)
    order = attempt.finish_order

    if served is not None:
        await attempt.save_amended(amended, waiter)
        awaited = call_notes(served).awaited
        if awaited == "hidden" or (awaited and name_of(step.fn) is None and running_loop()):
            await waiter.become_async()
        return await _deliver(recorded_result(attempt, served, step.returns), attempt, call, waiter)

    if call.part is not None:  # The agent's run has new work, so it will not finish where it was recorded.
        order.drop(scope.key, call.part.group)
    execution = _Execution(item, step, call, arguments, waiter)
    try:
        await attempt.save_amended(amended, waiter)
        if refusal is None and call.recorded is None and not step.repeatable:
            refusal = await check_repeat(call, attempt.matcher.side_effects, order, attempt.calls, waiter)
        if refusal is not None:
            attempt.stop(refusal)
        result = _REFUSED if refusal else await execution.run(functools.partial(step.fn, *args, **kwargs))
    except asyncio.CancelledError:
        # The body may go on, and a later attempt must know that this call was made.
        if attempt.ending is None and execution.entry is None:
            attempt.save_start(call)
        raise
    finally:
        attempt.backend.finish(call, execution.entry, execution.shown)
        attempt.calls.leave(call)
    if result is _REFUSED:
        await attempt.calls.halt(scope, waiter)
    if isinstance(result, Raised) and execution.entry is None:
        await attempt.unwind(scope, waiter)
    return await _deliver(result, attempt, call, waiter)


async def _deliver(result: Any, attempt: ItemAttempt, call: Call, waiter: Waiter) -> Any:
    """Return a call's result, once the results that are recorded as finishing before it have returned."""
    if call.part is None:  # An agent's run has one place in the order for all of its steps.
        if call.blocks_loop and not waiter.is_async:  # The earlier results may need the blocked loop.
            attempt.finish_order.drop(call.scope.key, call.name)
        else:
            await attempt.finish_order.wait(call.scope.key, call.name, waiter)
    if call.kind == "llm":  # An enclosing LLM step that only passes this response on must not be priced too.
        for outer in call.lineage[1:]:
            if outer.kind == "llm":
                outer.inner_replies.append(result)
    return result


def recorded_result(attempt: ItemAttempt, entry: TaskEntry, returns: Any) -> Any:
    """The entry's result, or its exception as `Raised`. `returns` is the step's declared return type."""
    notes = call_notes(entry)
    if notes.error:
        error = failures.decode_exception(notes.error)
        failures.blame(error, attempt.id, entry.label)
        return Raised(error)
    return values.restore_classes(values.copy(entry.result) if notes.scope else entry.result, returns)


class _Execution:
    """The tries of one call that no record serves."""

    def __init__(
        self, item: active_context.ItemHandle, step: Step, call: Call, arguments: Arguments, waiter: Waiter
    ) -> None:
        self._item, self._attempt = item, item._attempt
        self._step, self._call, self._waiter = step, call, waiter
        self._item_id = step.item_id or self._attempt.checkpoint.item_id
        self._input = arguments.snapshot(step.snapshot) if self._item_id is not None else None
        self._anonymous, self._states = arguments.anonymous, arguments.states
        self._retry: Retry | None = None
        self._retried = 0
        self._seconds = 0.0
        self._replies: list[Reply] = []
        self._checker = CheckRunner(self._attempt.backend, self._attempt.id, call, waiter)
        self.entry: TaskEntry | None = None
        """What was committed. Only a result or a final failure leaves an entry."""
        self.shown: Any = None
        """The value to display as the result."""

    async def run(self, fn: Callable[[], Any]) -> Any:
        """Try the function until it succeeds or fails for good. Returns a result, `Raised` or `_REFUSED`."""
        attempt, call, waiter = self._attempt, self._call, self._waiter
        self._warn_if_ambiguous()
        if call.scope.call is not None:
            await waiter.result(attempt.save_start(call.scope.call))
        while await attempt.calls.admit(call, self._retry, attempt.backend, waiter):
            if not call.repeatable:
                await waiter.result(attempt.save_start(call))
            scope = Scope(call)
            result = await self._try_once(fn, scope)
            if call.blocked:
                break
            if not isinstance(result, Raised):
                return await self._succeed(result)
            assert isinstance(result.error, Exception)
            if ending := pause_for(result.error):
                attempt.stop(ending)
                return result
            failed_inside = failures.blamed_steps(result.error, attempt.id)
            await attempt.save_amended(attempt.matcher.reopen(scope, failed_inside), waiter)
            # An inner step has had its own retries, so by default the outer step does not multiply them.
            retries = 0 if failed_inside and self._step.retries is None else self._step.retries
            delay = retry_delay(result.error, retried=self._retried, retries=retries)
            if delay is None:
                return await self._fail(result.error)
            message = message_of(result.error)[:REASON_CHARACTERS]
            self._retry = Retry(delay, type(result.error).__name__, message)
            self._retried += 1
            with active_context.logging_about(attempt, call.name):
                retry_log.info("Step %r will be retried after %s", call.label, self._retry.error_type)
        return _REFUSED

    async def _try_once(self, fn: Callable[[], Any], scope: Scope) -> Any:
        """Call the function once, and work out what that cost. Returns its result, or `Raised`."""
        call, step = self._call, self._step
        call.verdict, call.bill = None, LOST if step.kind == "llm" else UNMADE
        started = time.monotonic()
        try:
            with active_context.in_scope(self._item, scope):
                result = fn()
            if inspect.isawaitable(result):
                result = await self._await(result, scope)
            if any(result is inner for inner in call.inner_replies):
                call.bill = FREE
            elif step.kind == "llm":
                self._replies.append(read_reply(result))
                call.bill = bill_for(self._replies[-1])
            if step.timeout is not None and not call.awaited and time.monotonic() - started > step.timeout:
                message = (
                    "Step %r of item %s took longer than its timeout. It is sync, so its result is kept."
                )
                logger.warning(message, call.name, self._attempt.id)
        except Exception as error:
            if call.broken_reply is not None:
                self._replies.append(call.broken_reply)
            elif call.bill is LOST and (was_free(error) or isinstance(error, WorkloadPaused)):
                call.bill = UNMADE
            is_provider = step.kind == "llm" and not isinstance(error, CreditExhausted)
            if is_provider and classify_provider_error(error) == "credit":
                call.bill = UNMADE
                credit = CreditExhausted(message_of(error))
                credit.__cause__ = error
                return Raised(credit)
            return Raised(error)
        finally:
            call.inner_replies, call.broken_reply = [], None
            self._seconds += time.monotonic() - started
        return result

    async def _await(self, awaitable: Any, scope: Scope) -> Any:
        """Await what the function returned, under the step's timeout. A stop can interrupt the wait."""
        call = self._call
        call.awaited = "declared" if is_async(self._step.fn) else "hidden"
        self._attempt.calls.awaited_steps.add(self._step.code_id)
        call.blocks_loop = False
        await self._waiter.become_async()
        call.thread = threading.get_ident()
        loop = asyncio.get_running_loop()
        limit = asyncio.timeout(self._step.timeout)

        def expire() -> None:
            if call.interrupt is not None and not limit.expired():
                limit.reschedule(loop.time())

        try:
            async with limit:
                call.interrupt = functools.partial(post, loop, expire)
                with active_context.in_scope(self._item, scope):
                    return await awaitable
        except TimeoutError as error:
            if limit.expired() and not call.blocked:
                message = f"Step {call.name!r} timed out after {self._step.timeout:g} seconds."
                raise TimeoutError(message) from error
            raise
        finally:
            call.interrupt = None

    async def _succeed(self, result: Any) -> Any:
        """Inspect, check and commit a result. A result that cannot be stored fails the step."""
        step = self._step
        reply = self._replies[-1] if self._replies else read_reply(result)
        if step.kind != "llm" and reply.total_tokens is None:  # Any dict may have a key called "choices".
            reply = Reply()
        verdict = self._call.verdict or (OK if step.internal else None)
        if verdict is None:
            allow_none = result is None and step.returns is type(None)
            verdict = inspect_result(result, reply, allow_empty=step.allow_empty, allow_none=allow_none)
        if not step.internal and step.kind != "guardrail" and (applicable := self._checks()):
            with active_context.outside():
                verdict = await self._checker.apply(applicable, result, verdict)
        try:
            await self._commit(result, verdict, CallNotes())
        except EncodingError as error:
            return await self._fail(error)
        self.shown = reply.text or result
        return result

    def _checks(self) -> list[Check]:
        """The item's checks, then those of the enclosing nested agents. A shared check runs only once."""
        applicable = list(self._attempt.limits.checks)
        for agent in self._call.nested_agents:
            applicable += [check for check in agent.limits.checks if check not in applicable]
        return applicable

    async def _fail(self, error: Exception) -> Raised:
        """Commit a final failure."""
        call, reason = self._call, failures.describe(error)[:REASON_CHARACTERS]
        absorbed = bool(call.part and call.part.absorbs and call.part.absorbs(error))
        # An unrepeatable step may run again only after the whole item has failed, never after a crash.
        notes = CallNotes(error=failures.encode_exception(error), passed=absorbed or not call.repeatable)
        await self._commit(None, Verdict(Outcome.FAILED, reason), notes)
        if not absorbed:
            failures.blame(error, self._attempt.id, call.name)
            self._attempt.keep_failures(call.scope, [call.name])
        return Raised(error)

    async def _commit(self, result: Any, verdict: Verdict, notes: CallNotes) -> None:
        call, checkpoint = self._call, self._attempt.checkpoint
        entry = TaskEntry(
            call.name,
            result,
            round(self._seconds * 1000),
            timestamp(),
            item_id=self._item_id,
            input_snapshot=self._input,
            output_snapshot=None if self._item_id is None else previews.snapshot(result),
            kind=call.kind,
            partition_key=checkpoint.partition_key,
            metadata=checkpoint.metadata,
            outcome_status=verdict.status.value,
            outcome_reason=verdict.reason,
            agent_version=checkpoint.agent_version,
            attempt=call.generation,
            retry_count=self._retried,
            check_errors=self._checker.errors,
            call=call.notes(notes | CallNotes(incidental=self._states.incidental())),
        )
        if self._retry is not None:
            reason = credentials.without_secrets(f"{self._retry.error_type}: {self._retry.message}")
            entry.retry_reason = reason[:REASON_CHARACTERS]
        entry = add_usage(entry, self._replies, self._checker.replies)
        saved = self._attempt.save(entry)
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
