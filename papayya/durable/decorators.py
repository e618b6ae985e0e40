"""`@step` and `@llm`, and the other functions that act on whichever item is active."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, cast, overload

from papayya._util.log import logger
from papayya.durable import active_context
from papayya.durable._outcomes.inspectors import Verdict, as_outcome
from papayya.durable._records import entries
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Step
from papayya.durable.item import Item, LLMStepOptions, StepOptions, make_step

F = TypeVar("F", bound=Callable[..., Any])


def active_item() -> Item | None:
    """The item that the running code belongs to, or `None` outside any item.

    It is kept in a context variable, so tasks inherit it. A thread inherits it only if it is started with
    `asyncio.to_thread` or `contextvars.copy_context().run`.
    """
    frame = active_context.current()
    return cast(Item, frame.item) if frame else None


def active_run_id() -> str | None:
    """The id of the active item, which is its `run_id`, or `None` outside any item."""
    frame = active_context.current()
    return frame.attempt.id if frame else None


@overload
def step(fn: F, *, label: str | None = None, **options: Unpack[StepOptions]) -> F: ...
@overload
def step(
    fn: str | None = None, *, label: str | None = None, **options: Unpack[StepOptions]
) -> Callable[[F], F]: ...
def step(fn: Any = None, *, label: str | None = None, **options: Unpack[StepOptions]) -> Any:
    """Make each call of a function a step of the active item. Outside an item it is a plain call.

    A step's result is recorded. When the item resumes, a call with the same label and arguments returns
    that result without running. Use the decorator bare, or with a label and options.

    Args:
        fn: The sync or async function, or the label.
        label: The step's name in records and logs. It defaults to the function's name.
        **options: Any of these:

            - `retries`: How many times to retry a failure. By default it is 4, except for programming errors
              such as `TypeError`, and for a step that is not repeatable.
            - `timeout`: Seconds allowed for one try. Only an async function can be interrupted.
            - `repeatable`: If false, a crash in the middle of the step quarantines the item.
            - `key`: A value that identifies the call, in place of its arguments.
            - `needs_approval`: `True`, or a function of some of the arguments, makes a call wait for a
              person. A call that is rejected raises `ApprovalRejected`.
            - `approval_timeout`: Seconds after which a call that nobody has decided is rejected.
            - `allow_empty`: If true, an empty result is not degraded.
            - `inline`: If true, the step is recorded without a Temporal activity. For cheap steps.
            - `item_id`: Your own key for the step's record.
            - `snapshot`: What to store as the step's input. `False` stores nothing.
            - `kind`: `"llm"` does what the `llm` decorator does.

    Raises:
        ValueError: The label is blank, reserved or missing for a lambda, or an option is out of range.
        TypeError: `fn` is not callable, or an option is unknown.

    Example:
        ```python
        @papayya.step(retries=2)
        def fetch(url: str) -> str:
            return httpx.get(url).text
        ```
    """
    if fn is None or isinstance(fn, str):
        return partial(step, label=label if fn is None else fn, **options)
    return step_runner.wrap(make_step(label, fn, options), active_item)


@overload
def llm(fn: F, *, label: str | None = None, **options: Unpack[LLMStepOptions]) -> F: ...
@overload
def llm(
    fn: str | None = None, *, label: str | None = None, **options: Unpack[LLMStepOptions]
) -> Callable[[F], F]: ...
def llm(fn: Any = None, *, label: str | None = None, **options: Unpack[LLMStepOptions]) -> Any:
    """Like `step`, for a function that calls a model.

    The step records the usage and cost of its requests, which count towards budgets. It is degraded if the
    reply was cut off, refused or empty. If papayya cannot see the requests, as with boto3, the function must
    return the provider's whole response.

    It takes the options of `step`, but cannot be inline. It also takes `fallback`: a function, or a list of
    them, to call with the same arguments if the model is down or refuses.

    Example:
        ```python
        @papayya.llm
        def ask(prompt: str):
            messages = [{"role": "user", "content": prompt}]
            return client.chat.completions.create(model="gpt-6-luna", messages=messages)
        ```
    """
    return step(fn, label=label, kind="llm", **options)


def idempotency_key() -> str:
    """The running step's key, to pass to a service that deduplicates requests.

    The key stays the same across the step's retries and across crashes.

    Raises:
        RuntimeError: No step is running. Before a step, use `Item.idempotency_key`.
    """
    frame = active_context.current()
    if frame is None or (call := frame.scope.call) is None:
        raise RuntimeError(
            "idempotency_key() works inside a running step. Before a step, use item.idempotency_key(label)."
        )
    frame.attempt.save_start(call).result()
    return f"{frame.attempt.id}:{call.name}:{call.generation}"


def mark_outcome(status: str, reason: str | None = None) -> None:
    """Say whether the work succeeded, where papayya cannot tell from the result.

    Inside a step, this sets the step's outcome in place of the built-in inspection. Between steps, it
    records a `papayya.mark` step with that outcome. Outside an item, it only logs a warning.

    Args:
        status: `"ok"`, `"degraded"` or `"failed"`. None of them raises an exception or ends the item.
        reason: A short cause, by which triage groups items.

    Raises:
        ValueError: `status` is not one of the three.
    """
    verdict = Verdict(as_outcome(status, "An outcome"), None if reason is None else str(reason))
    frame = active_context.current()
    if frame is None:
        logger.warning("mark_outcome(%r, %r) was ignored: no item is active.", status, verdict.reason)
    elif frame.scope.call is not None:
        frame.scope.call.verdict = verdict
    else:
        _mark(status, verdict.reason)


def mark_degraded(reason: str) -> None:
    """Say that the work ran but its result is of no use. Short for `mark_outcome("degraded", reason)`."""
    mark_outcome("degraded", reason)


_mark = step_runner.wrap(Step(label=entries.MARK, fn=mark_outcome, inline=True, internal=True), active_item)
