"""Makes one call of a step: serves its record, or else has it executed."""

import asyncio
import functools
import warnings
from collections.abc import Callable
from typing import Any

from papayya import _runtime
from papayya._serialization import values
from papayya._util.introspection import is_async, name_of
from papayya._util.threads import running_loop
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._matching.mismatch_check import check_repeat
from papayya.durable._records import failures
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps.execution import REFUSED, Execution
from papayya.durable._steps.step_call import GUARD_MARK, STEP_MARK, Call, Step
from papayya.durable._steps.waiter import Raised, Waiter, run_async, run_sync
from papayya.durable._waits.step_approvals import StepArguments, approved, refuse_outside_item
from papayya.durable.types import TaskEntry
from papayya.errors import ApprovalRejected


def wrap(step: Step, find_item: Callable[[], active_context.ItemHandle | None]) -> Callable[..., Any]:
    """Wrap the step's function so that each call is a step of the item that `find_item` then returns."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if (item := find_item()) is None:
            if step.needs_approval:
                await run_async(functools.partial(refuse_outside_item, StepArguments(step, args, kwargs)))
            return await step.fn(*args, **kwargs)
        return await run_async(functools.partial(execute, item, step, args, kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        if (item := find_item()) is None:
            if step.needs_approval:
                run_sync(functools.partial(refuse_outside_item, StepArguments(step, args, kwargs)))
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

    wrapper = functools.update_wrapper(call_async if is_async(step.fn) else call, step.fn, updated=())
    vars(wrapper).update({STEP_MARK: wrapper, GUARD_MARK: bool(step.needs_approval) or not step.repeatable})
    return wrapper


async def execute(
    item: active_context.ItemHandle, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], waiter: Waiter
) -> Any:
    """Make one call of a step. Returns its result, or its exception as `Raised`."""
    return (await execute_for_entry(item, step, args, kwargs, waiter))[0]


async def execute_for_entry(
    item: active_context.ItemHandle, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], waiter: Waiter
) -> tuple[Any, TaskEntry | None]:
    """Like `execute`, but also returns the call's entry, if it has one."""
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
        return await _deliver(
            recorded_result(attempt, served, step.returns), served, attempt, call, waiter
        ), served

    if (step.needs_approval or not step.repeatable) and (rehearsal := _runtime.current().services.rehearsal):
        attempt.calls.leave(call)
        rehearsal.stop_before(step.label)
    if call.part is not None:  # The agent's run has new work, so it will not finish where it was recorded.
        order.drop(scope.key, call.part.group)
    execution, is_asking = Execution(item, step, call, arguments, waiter), False
    try:
        await attempt.save_amended(amended, waiter)
        if refusal is None and call.recorded is None and not step.repeatable:
            refusal = await check_repeat(call, attempt.matcher.side_effects, order, attempt.calls, waiter)
        if refusal is not None:
            attempt.stop(refusal)
        fns: list[Callable[[], Any]] = [
            functools.partial(fn, *args, **kwargs) for fn in (step.fn, *step.fallbacks)
        ]
        if step.needs_approval and refusal is None:
            is_asking = True
            bind = await approved(attempt, call, StepArguments(step, args, kwargs), waiter)
            fns, is_asking = [bind(fn) for fn in (step.fn, *step.fallbacks)], False
        result = REFUSED if refusal else await execution.run(fns)
    except ApprovalRejected as rejection:  # The step's own exceptions come back as `Raised`.
        result = await execution.reject(rejection)
    except asyncio.CancelledError:
        # The body may go on, and a later attempt must know that this call was made.
        if attempt.ending is None and execution.entry is None and not is_asking:
            attempt.save_start(call)
        raise
    finally:
        if execution.entry is None:
            execution.meter.write_off()
        attempt.backend.finish(call, execution.entry, execution.shown)
        attempt.calls.leave(call)
    if result is REFUSED:
        await attempt.calls.halt(scope, waiter)
    if isinstance(result, Raised) and execution.entry is None:
        await attempt.unwind(scope, waiter)
    return await _deliver(result, execution.entry, attempt, call, waiter), execution.entry


async def _deliver(
    result: Any, entry: TaskEntry | None, attempt: ItemAttempt, call: Call, waiter: Waiter
) -> Any:
    """Return a call's result, once the results that are recorded as finishing before it have returned."""
    if call.part is None:  # An agent's run has one place in the order for all of its steps.
        if call.blocks_loop and not waiter.is_async:  # The earlier results may need the blocked loop.
            attempt.finish_order.drop(call.scope.key, call.name)
        else:
            await attempt.finish_order.wait(call.scope.key, call.name, waiter)
    # An enclosing LLM step that only passes this response on must not be priced too.
    if call.kind == "llm" or (entry is not None and entry.llm_provider_shape):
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
