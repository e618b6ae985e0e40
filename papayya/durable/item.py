"""`Item`, the handle on one unit of work, and the options of its steps."""

import contextlib
import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from papayya._statuses import ItemStatus
from papayya._util.introspection import is_async, name_of
from papayya._util.options import refuse_unknown
from papayya.durable import active_context
from papayya.durable._attempt import body_runner
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.local_backend import LocalBackend
from papayya.durable._capture import http_hook
from papayya.durable._outcomes.custom_checks import as_checks
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import GUARD_MARK, STEP_MARK, Step
from papayya.durable._steps.waiter import Waiter, run_async, run_sync
from papayya.durable._waits.step_approvals import checked_rule
from papayya.durable.agent_spec import default_version
from papayya.durable.item_creation import new_checkpoint
from papayya.durable.item_limits import Limits
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.types import DurableRunConfig, DurableRunResult

F = TypeVar("F", bound=Callable[..., Any])


class LLMStepOptions(TypedDict, total=False):
    """The keyword options of `llm` and `Item.llm_step`."""

    item_id: str | None
    """Your own key for this step's record. It also becomes the item's `item_id` if the item has none."""
    snapshot: Any
    """What to store as the step's input, in place of its arguments. `False` stores nothing."""
    retries: int | None
    """How many times to retry a failure: 4 by default, and 0 for a step that is not repeatable."""
    timeout: float | None
    """Seconds allowed for one try. A sync function cannot be interrupted, so its late result is kept."""
    allow_empty: bool
    """If true, an empty result does not make the step degraded."""
    repeatable: bool
    """If false, a crash in the middle of the step quarantines the item, and the step is not run again."""
    inline: bool
    """If true, the step is recorded without a Temporal activity. For cheap steps, and not for model calls."""
    key: Any
    """A value that identifies the call after a restart, in place of its arguments."""
    needs_approval: Any
    """`True`, or a function of the arguments that it names, makes a call wait for a person before it runs."""
    approval_timeout: float | None
    """Seconds after which a call that nobody has decided is rejected. By default it waits for ever."""
    fallback: Callable[..., Any] | Sequence[Callable[..., Any]] | None
    """For a model call, the functions to call in turn, with the same arguments, if it is down or refused."""


class StepOptions(LLMStepOptions, total=False):
    """The keyword options of `step` and `Item.step`."""

    kind: str | None
    """`"llm"` records the usage and cost of the provider's response that the function returns."""


def make_step(label: str | None, fn: Any, options: StepOptions) -> Step:
    """Check a user's label and options. Without a label, the step is named after its function."""
    refuse_unknown("A step", options, StepOptions)
    if label is None and callable(fn) and (label := name_of(fn)) is None:
        raise ValueError('A lambda has no name, so its step needs a label: item.step("label", lambda: ...).')
    if not isinstance(label, str):
        given = type(fn if label is None else label).__name__
        raise TypeError(f"A step takes a label or a function first, not {given}.")
    rest: dict[str, Any] = dict(options)
    fallback = rest.pop("fallback", None)
    step = Step(label=label, fn=fn, **rest)
    step.fallbacks = () if fallback is None else _fallbacks(step, fallback)
    step.needs_approval = checked_rule(step)
    return step


def _fallbacks(step: Step, given: Any) -> list[Callable[..., Any]]:
    """Check the `fallback` option. A step is unwrapped to run in this one, unless it must guard its calls."""
    if step.kind != "llm":
        raise TypeError(f"Step {step.label!r} has a fallback, which only an LLM step can have. Use @llm.")
    fns: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for fn in fns:
        if not callable(fn):
            raise TypeError(
                f"The fallback of step {step.label!r} must be a function that takes the step's arguments, "
                f"such as functools.partial(ask, model=...), or a list of them, not {fn!r}."
            )
        if is_async(inspect.unwrap(fn)) != step.wraps_async and name_of(fn) and name_of(step.fn):
            raise TypeError(f"Step {step.label!r} and its fallback must both be async, or both be sync.")
    return [vars(fn)["__wrapped__"] if _is_unguarded_step(fn) else fn for fn in fns]


def _is_unguarded_step(fn: Callable[..., Any]) -> bool:
    return getattr(fn, STEP_MARK, None) is fn and not vars(fn).get(GUARD_MARK)


class Item:
    """One unit of work, whose steps are recorded so that no finished step runs twice.

    `Papayya.item` returns an item that runs on Temporal. `Item(config)` runs without Temporal, on
    `config.store` or else in memory.

    In a `with` or `async with` block the item is the active one. It completes when the block ends, and
    fails if an exception leaves the block. Without a block, call `complete` or `fail` yourself.

    Example:
        ```python
        with papayya.Papayya().item("enrich", run_id="company-7") as item:
            page = item.step("fetch", fetch)("https://example.com")
        ```
    """

    def __init__(self, config: DurableRunConfig) -> None:
        opener = LocalBackend.opener(MemoryStore() if config.store is None else config.store)
        limits = Limits(pause_after_degraded=config.pause_after_degraded, checks=as_checks(config.checks))
        self._attempt = ItemAttempt(new_checkpoint(config, default_version()), opener, limits=limits)
        self._frames = contextlib.ExitStack()
        http_hook.install()

    @classmethod
    def _on(cls, attempt: ItemAttempt) -> Self:
        """A handle on an existing attempt. The item is released if the handle is garbage collected."""
        item = cls.__new__(cls)
        item._attempt, item._frames = attempt, contextlib.ExitStack()
        http_hook.install()
        finalizer = weakref.finalize(item, attempt.detach)
        finalizer.atexit = False
        # It keeps the attempt alive, and a stopped attempt can refer to the handle through a traceback.
        attempt.released.add_done_callback(lambda _: finalizer.detach())
        return item

    @property
    def agent(self) -> str:
        """The name of the agent that the item belongs to."""
        return self._attempt.checkpoint.agent

    @property
    def run_id(self) -> str:
        """The id of this item, and not of a run of items. Pass it as `run_id` to resume the item."""
        return self._attempt.id

    id = run_id

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the values that the item was created with, such as the `event_type` of a trigger."""
        return copy.deepcopy(self._attempt.checkpoint.metadata or {})

    @property
    def completed_tasks(self) -> list[str]:
        """The numbered labels of the steps that have returned a result, in the order that they finished."""
        ended = self._attempt.records.ended()
        return list({entry.label: None for entry in ended if not call_notes(entry).error})

    def init(self) -> None:
        """Load the item, or create it if it is new. The first step, `complete` or `fail` does this too.

        Raises:
            WorkloadPaused: The item is quarantined, or its run or its agent is paused.
            PapayyaAPIError: Another process or handle is running the item.
        """
        run_sync(self._attempt.open)

    @overload
    def step(self, label_or_fn: F, fn: None = None, **options: Unpack[StepOptions]) -> F: ...
    @overload
    def step(self, label_or_fn: str | None, fn: F, **options: Unpack[StepOptions]) -> F: ...
    @overload
    def step(
        self, label_or_fn: str | None = None, fn: None = None, **options: Unpack[StepOptions]
    ) -> Callable[[F], F]: ...
    def step(self, label_or_fn: Any = None, fn: Any = None, **options: Unpack[StepOptions]) -> Any:
        """Wrap a function so that each call of it is a step of this item.

        A call that is already recorded returns its result without running. A call that still fails after
        its retries is recorded, and raises its own exception.

        Args:
            label_or_fn: The step's label, or the function itself, whose name is then the label.
            fn: The sync or async function. Without one, `step` returns a decorator.
            **options: The same options as `papayya.step` takes.

        Returns:
            A function with the same signature as the one that it wraps.

        Raises:
            ValueError: The label is blank, reserved or missing for a lambda, or an option is out of range.
            TypeError: `fn` is not callable, or an option is unknown.

        Example:
            ```python
            page = item.step("fetch", fetch, retries=2)("https://example.com")
            ```
        """
        if callable(label_or_fn) and fn is None:
            label_or_fn, fn = None, label_or_fn
        if fn is None and (label_or_fn is None or isinstance(label_or_fn, str)):
            return partial(self.step, label_or_fn, **options)
        return step_runner.wrap(make_step(label_or_fn, fn, options), lambda: self)

    task = step

    def llm_step(self, label: str, fn: F, **options: Unpack[LLMStepOptions]) -> F:
        """Like `step`, for a function that calls a model. See `papayya.llm`."""
        return self.step(label, fn, kind="llm", **options)

    def idempotency_key(self, label: str) -> str:
        """The idempotency key of the next call with this label, for a service that deduplicates requests.

        The key stays the same across retries and crashes. Inside a step, use `papayya.idempotency_key()`.
        """
        self.init()
        scope = active_context.scope_in(self._attempt)
        return f"{self.run_id}:{self._attempt.matcher.next_idempotency_key(scope, label)}"

    def complete(self, output: Any = None) -> DurableRunResult:
        """Finish the item, and store its output.

        Raises:
            RuntimeError: This handle has already finished the item.
            PapayyaError: The output cannot be stored. The handle is still usable.
        """
        run_sync(partial(body_runner.complete, self._attempt, output))
        return self._result()

    def fail(self, error: object = None) -> DurableRunResult:
        """Fail the item with a message or an exception. It stores nothing if the item has already ended."""
        cause = error if isinstance(error, BaseException) else sys.exception()
        run_sync(partial(body_runner.fail, self._attempt, error, cause))
        return self._result()

    def _result(self) -> DurableRunResult:
        ending, tasks = self._attempt.ending, self._attempt.records.ended()
        status = str(ending.status if ending and ending.is_final else ItemStatus.RUNNING)
        return DurableRunResult(self.run_id, self.agent, status, tasks, sum(t.duration_ms for t in tasks))

    def __enter__(self) -> Self:
        self.init()
        self._frames.enter_context(active_context.in_body(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_sync(partial(self._exit, error))

    async def __aenter__(self) -> Self:
        await run_async(self._attempt.open)
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run_async(partial(self._exit, error))

    async def _exit(self, error: BaseException | None, waiter: Waiter) -> None:
        self._frames.close()
        if error is None:
            await body_runner.body_returned(self._attempt, None, waiter)
        else:
            await body_runner.body_raised(self._attempt, error, waiter)
            if (stop := body_runner.undisguised(self._attempt, error)) is not error:
                raise stop

    def __repr__(self) -> str:
        return f"Item(agent={self.agent!r}, run_id={self.run_id!r})"


PapayyaRun = Item
"""Another name for `Item`."""
