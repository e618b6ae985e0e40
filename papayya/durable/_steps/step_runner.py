"""Runs one call of a step: serves its record, or executes, inspects and commits it."""

import asyncio
import functools
import inspect
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from papayya._ledger.limits.run_budget import LOST, UNMADE
from papayya._redaction import credentials
from papayya._serialization import previews, values
from papayya._util.clock import timestamp
from papayya._util.introspection import is_async, name_of
from papayya._util.threads import post, running_loop
from papayya.durable import active_context
from papayya.durable._attempt import nested_agents
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Retry
from papayya.durable._attempt.body_runner import pause_for
from papayya.durable._matching import mismatch_check
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._matching.matcher import can_serve
from papayya.durable._outcomes import custom_checks
from papayya.durable._outcomes.inspectors import OK, Verdict, inspect_result
from papayya.durable._records import failures
from papayya.durable._records.entries import REASON_CHARACTERS, noted
from papayya.durable._records.step_usage import FREE, add_usage, bill_for
from papayya.durable._steps.retry_policy import retry_delay
from papayya.durable._steps.step_call import AfterFailure, Call, Scope, Step
from papayya.durable._steps.waiter import Raised, Waiter, run_async, run_sync
from papayya.durable.types import TaskEntry
from papayya.errors import CreditExhausted, EncodingError, WorkloadPaused, message_of
from papayya.models.provider_errors import classify_provider_error, was_free
from papayya.models.reply_reader import Reply, read_reply

if TYPE_CHECKING:
    from papayya.durable.item import Item

logger = logging.getLogger("papayya")
retry_log = logging.getLogger("papayya.retries")


def wrap(step: Step, find_item: Callable[[], "Item | None"]) -> Callable[..., Any]:
    """The step's function, made to run as a step of whichever item `find_item` gives at the call."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if (item := find_item()) is None:
            return await step.fn(*args, **kwargs)
        return await run_async(functools.partial(execute, item, step, args, kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        if (item := find_item()) is None:
            if active_context.lost_by_thread():
                warnings.warn(
                    f"Step {step.label!r} ran in a thread with no active item, so it was neither "
                    "recorded nor priced. Use contextvars.copy_context().run, or item.step.",
                    stacklevel=2,
                )
            return step.fn(*args, **kwargs)
        # Some SDKs hide async methods behind a sync decorator, and a lambda may return a coroutine.
        hidden = is_async(inspect.unwrap(step.fn)) or _code_of(step) in item._attempt.awaited_code
        run = run_async if hidden and running_loop() else run_sync
        return run(functools.partial(execute, item, step, args, kwargs))

    return functools.update_wrapper(call_async if is_async(step.fn) else call, step.fn, updated=())


def _code_of(step: Step) -> object:
    return step.label, getattr(step.fn, "__code__", None)


async def execute(
    item: "Item", step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], waiter: Waiter
) -> Any:
    """The step's result, or `Raised`."""
    attempt = item._attempt
    await attempt.open(waiter)
    scope = active_context.scope_in(attempt)
    arguments = Arguments(step, args, kwargs, attempt.id, scope)
    attempt.check_duration()
    if attempt.refuses(scope):
        await attempt.halt(scope, waiter)
    with attempt.lock:
        call = attempt.history.match(scope, step, arguments, nested_agents.active(attempt))
        call.made_at, call.blocking = attempt.history.order.seconds, not waiter.is_async
        call.blocks_loop = call.blocking and running_loop() is not None
        handled = failures.blamed_steps(sys.exception(), attempt.id) if scope.failures else set()
        passed = attempt.history.go_past(call, handled)
        if reused := attempt.history.reuse(call):
            call.recorded = reused
            passed.append(reused)
        if attempt.checkpoint.item_id is None:
            attempt.checkpoint.item_id = step.item_id
        objection = None if can_serve(call.recorded) else mismatch_check.to_call(attempt, call, step)
        if not can_serve(call.recorded):
            attempt.enter(call)
    if call.recorded is not None and can_serve(call.recorded):
        await _save_all(attempt, passed, waiter)
        result: Any = await _serve(attempt, call, call.recorded, step, waiter)
        await _wait_in_order(attempt, call, waiter)
        return _noting(call, result)
    if call.part is not None:  # The run has new work to do, so it does not finish where it was recorded.
        attempt.history.order.drop(scope.key, call.part.group)

    execution = _Execution(item, step, call, arguments, waiter)
    try:
        await _save_all(attempt, passed, waiter)
        if objection is None and call.recorded is None and not step.repeatable:
            objection = await mismatch_check.to_repeat(attempt, call, waiter)
        if objection is not None:
            objection()
            result = _REFUSED
        else:
            result = await execution.run(functools.partial(step.fn, *args, **kwargs))
    except asyncio.CancelledError:
        # The body may go on, and a later drive must know that this call was made.
        if attempt.ending is None and execution.entry is None:
            pin(attempt, call)
        raise
    finally:
        attempt.backend.finish(call, execution.entry, execution.shown)
        attempt.leave(call)
    if result is _REFUSED:
        await attempt.halt(scope, waiter)
    if isinstance(result, Raised) and execution.entry is None:
        await attempt.unwind(scope, waiter)
    await _wait_in_order(attempt, call, waiter)
    return _noting(call, result)


async def _wait_in_order(attempt: ItemAttempt, call: Call, waiter: Waiter) -> None:
    """An agent's run has one place in the order for all its steps."""
    if call.part is not None:
        return
    if call.blocks_loop and not waiter.is_async:  # The results before it may need this very loop.
        attempt.history.order.drop(call.scope.key, call.name)
    else:
        await attempt.history.order.wait(call.scope.key, call.name, waiter)


def _noting(call: Call, result: Any) -> Any:
    """An LLM step that only passes on this one's response must not be priced for it again."""
    if call.kind == "llm":
        for outer in call.lineage[1:]:
            if outer.kind == "llm":
                outer.inner_replies.append(result)
    return result


_REFUSED = object()


async def _serve(attempt: ItemAttempt, call: Call, entry: TaskEntry, step: Step, waiter: Waiter) -> Any:
    awaited = noted(entry, "awaited")
    if awaited == "hidden" or (awaited and name_of(step.fn) is None and running_loop()):
        await waiter.become_async()
    return recorded_result(attempt, entry, step.returns)


def recorded_result(attempt: ItemAttempt, entry: TaskEntry, returns: Any) -> Any:
    """The entry's result, or `Raised`."""
    if record := noted(entry, "error"):
        error = failures.decode_exception(record)
        failures.blame(error, attempt.id, entry.label)
        return Raised(error)
    return values.restore_classes(
        values.copy(entry.result) if noted(entry, "scope") else entry.result, returns
    )


async def _save_all(attempt: ItemAttempt, amended: list[TaskEntry], waiter: Waiter) -> None:
    for entry in amended:
        with attempt.lock:  # Otherwise it could land after the drive's ending, and undo what that amended.
            saved = attempt.save(entry)
        await waiter.result(saved)


def pin(attempt: ItemAttempt, call: Call) -> Future[None]:
    """Commit that the call has started, so that it keeps its number, and so its key, after a crash."""
    with attempt.lock:
        if call.pinned is None:
            notes = call.notes(started=True)
            intent = TaskEntry(
                call.name, None, 0, timestamp(), kind=call.kind, attempt=call.attempt, call=notes
            )
            call.pinned = attempt.save(intent)
        return call.pinned


class _Execution:
    """The attempts of one call that has no answer on record."""

    def __init__(self, item: "Item", step: Step, call: Call, arguments: Arguments, waiter: Waiter) -> None:
        self._item, self._attempt = item, item._attempt
        self._step, self._call, self._waiter = step, call, waiter
        self._item_id = step.item_id or self._attempt.checkpoint.item_id
        self._input = arguments.snapshot(step.snapshot) if self._item_id is not None else None
        self._anonymous, self._states = arguments.anonymous, arguments.states
        self._retry: Retry | None = None
        self._retried = 0
        self._seconds = 0.0
        self._replies: list[Reply] = []
        self._checking = custom_checks.Checking(self._attempt.backend, self._attempt.id, call, waiter)
        self.entry: TaskEntry | None = None
        self.shown: Any = None

    async def run(self, fn: Callable[[], Any]) -> Any:
        """The result, `Raised` or `_REFUSED`. Only a result or a final failure leaves an entry."""
        attempt, call = self._attempt, self._call
        self._warn_if_ambiguous()
        if call.scope.call is not None:
            await self._waiter.result(pin(attempt, call.scope.call))
        while await attempt.admit(call, self._retry, self._waiter):
            if not call.repeatable:
                await self._waiter.result(pin(attempt, call))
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
            inner = failures.blamed_steps(result.error, attempt.id)
            with attempt.lock:
                reopened = attempt.history.reopen(scope, inner)
            await _save_all(attempt, reopened, self._waiter)
            # An inner step has had its own retries; repeating them all is not the default.
            retries = 0 if inner and self._step.retries is None else self._step.retries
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
        call, step = self._call, self._step
        call.verdict, call.bill = None, LOST if step.kind == "llm" else UNMADE
        started = time.monotonic()
        try:
            with active_context.entered(self._item, self._attempt, scope):
                result = fn()
            if inspect.isawaitable(result):
                result = await self._await(result, scope)
            if any(result is inner for inner in call.inner_replies):
                call.bill = FREE
            elif step.kind == "llm":
                self._replies.append(read_reply(result))
                call.bill = bill_for(self._replies[-1])
            if step.timeout is not None and not call.awaited and time.monotonic() - started > step.timeout:
                logger.warning(
                    "Step %r of item %s took longer than its timeout. It is sync, so its result is kept.",
                    call.name,
                    self._attempt.id,
                )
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
        call = self._call
        call.awaited = "declared" if is_async(self._step.fn) else "hidden"
        self._attempt.awaited_code.add(_code_of(self._step))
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
                with active_context.entered(self._item, self._attempt, scope):
                    return await awaitable
        except TimeoutError as error:
            if limit.expired() and not call.blocked:
                message = f"Step {call.name!r} timed out after {self._step.timeout:g} seconds."
                raise TimeoutError(message) from error
            raise
        finally:
            call.interrupt = None

    async def _succeed(self, result: Any) -> Any:
        step = self._step
        reply = self._replies[-1] if self._replies else read_reply(result)
        if step.kind != "llm" and reply.total_tokens is None:  # Any dict may have a key called "choices".
            reply = Reply()
        verdict = self._call.verdict or (OK if step.note else None)
        if verdict is None:
            allow_none = result is None and step.returns is type(None)
            verdict = inspect_result(result, reply, allow_empty=step.allow_empty, allow_none=allow_none)
        if not step.note and step.kind != "guardrail" and (applicable := self._checks()):
            with active_context.outside():
                verdict = await self._checking.apply(applicable, result, verdict)
        try:
            await self._commit(result, verdict)
        except EncodingError as error:
            return await self._fail(error)
        self.shown = reply.text or result
        return result

    def _checks(self) -> list[custom_checks.Check]:
        """The item's checks, then those of the agents that the call is inside. A shared one runs once."""
        applicable = list(self._attempt.limits.checks)
        for join in self._call.joins:
            applicable += [check for check in join.limits.checks if check not in applicable]
        return applicable

    async def _fail(self, error: Exception) -> Raised:
        reason, part = failures.describe(error)[:REASON_CHARACTERS], self._step.part
        absorbed = bool(part and part.absorbs and part.absorbs(error))
        # Only a failure of the whole item, never a crash, may run an unrepeatable step again.
        notes = {"error": failures.encode_exception(error), "passed": absorbed or not self._call.repeatable}
        await self._commit(None, Verdict("failed", reason), **notes)
        if not absorbed:
            failures.blame(error, self._attempt.id, self._call.name)
            with self._attempt.lock:
                self._call.scope.failures[self._call.name] = AfterFailure.NOTHING
        return Raised(error)

    async def _commit(self, result: Any, verdict: Verdict, **notes: Any) -> None:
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
            outcome_status=verdict.status,
            outcome_reason=verdict.reason,
            agent_version=checkpoint.agent_version,
            attempt=call.attempt,
            retry_count=self._retried,
            check_errors=self._checking.errors,
            call=call.notes(**notes, incidental=self._states.incidental()),
        )
        if self._retry is not None:
            reason = credentials.without_secrets(f"{self._retry.error_type}: {self._retry.message}")
            entry.retry_reason = reason[:REASON_CHARACTERS]
        entry = add_usage(entry, self._replies, self._checking.replies)
        saved = self._attempt.save(entry)
        self.entry = entry
        await self._waiter.result(saved)

    def _warn_if_ambiguous(self) -> None:
        call = self._call
        if not self._anonymous or self._step.note or not call.concurrent:
            return
        with self._attempt.lock:
            twin = any(other is not call and other.label == call.label for other in call.scope.open)
        if twin:
            warnings.warn(
                f"Concurrent calls of step {call.label!r} have no arguments to tell them apart, so after a "
                "restart one could be given another's result. Pass what varies as an argument, or set key=.",
                stacklevel=1,
            )
