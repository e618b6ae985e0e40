"""The handle on one item."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from papayya._util.introspection import name_of
from papayya._util.options import refuse_unknown
from papayya.durable import active_context
from papayya.durable._attempt import body_runner
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending, LocalBackend
from papayya.durable._outcomes.custom_checks import as_checks
from papayya.durable._records.entries import noted
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Step
from papayya.durable._steps.waiter import Waiter, run_async, run_sync
from papayya.durable.agent_spec import default_version
from papayya.durable.item_creation import new_checkpoint
from papayya.durable.item_limits import Limits
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.types import DurableRunConfig, DurableRunResult

F = TypeVar("F", bound=Callable[..., Any])


class LLMStepOptions(TypedDict, total=False):
    item_id: str | None
    """Overrides the item's `item_id` for this step, and becomes the item's if it had none."""
    snapshot: Any
    """`False` stores no input snapshot; any other value is stored in place of the arguments."""
    retries: int | None
    """Extra attempts: 4 by default, and 0 for a step that is not repeatable."""
    timeout: float | None
    """Seconds for one attempt. A sync function cannot be interrupted, so its late result is kept."""
    allow_empty: bool
    """An empty result is not degraded."""
    repeatable: bool
    """`False` quarantines the item, instead of running the step again, after a crash in mid-step."""
    inline: bool
    """Record the step without an activity. For cheap steps; not for model calls."""
    key: Any
    """Identifies the call after a restart, in place of its arguments."""


class StepOptions(LLMStepOptions, total=False):
    kind: str | None
    """`"llm"` records usage and cost."""


def make_step(label: str | None, fn: Any, options: StepOptions) -> Step:
    refuse_unknown("A step", options, StepOptions)
    if label is None and callable(fn) and (label := name_of(fn)) is None:
        raise ValueError('A lambda has no name, so its step needs a label: item.step("label", lambda: ...).')
    if not isinstance(label, str):
        given = type(fn if label is None else label).__name__
        raise TypeError(f"A step takes a label or a function first, not {given}.")
    return Step(label=label, fn=fn, **options)


class Item:
    """One unit of work, whose steps are recorded so that none runs twice.

    `Item(config)` runs without Temporal, on `config.store` or else in memory. `Papayya.item` gives one
    that is a Temporal workflow. In `with`, it is the active item, completes on exit and fails on an
    exception.
    """

    def __init__(self, config: DurableRunConfig) -> None:
        backend = LocalBackend(MemoryStore() if config.store is None else config.store)
        limits = Limits(pause_after_degraded=config.pause_after_degraded, checks=as_checks(config.checks))
        self._attach(ItemAttempt(new_checkpoint(config, default_version()), backend, limits=limits))

    @classmethod
    def _on(cls, attempt: ItemAttempt) -> Self:
        item = cls.__new__(cls)
        item._attach(attempt)
        weakref.finalize(item, attempt.detach).atexit = False
        return item

    def _attach(self, attempt: ItemAttempt) -> None:
        self._attempt = attempt
        self._frames = contextlib.ExitStack()

    @property
    def agent(self) -> str:
        return self._attempt.checkpoint.agent

    @property
    def run_id(self) -> str:
        """The item's own id. Pass it again to resume the item."""
        return self._attempt.id

    id = run_id

    @property
    def completed_tasks(self) -> list[str]:
        """The labels of the steps that have returned a result, in order."""
        with self._attempt.lock:
            tasks = self._attempt.history.tasks
        return list({entry.label: None for entry in tasks if not noted(entry, "error")})

    def init(self) -> None:
        """Load or create the item. The first step, `complete` or `fail` does this too."""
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
        """Wrap a function so that each call of it is a step: `item.step("label", fn)(*args)`.

        A recorded call returns its result without running. A call that finally fails is recorded, and
        raises its own exception. Without `fn` this is a decorator.
        """
        if callable(label_or_fn) and fn is None:
            label_or_fn, fn = None, label_or_fn
        if fn is None and (label_or_fn is None or isinstance(label_or_fn, str)):
            return partial(self.step, label_or_fn, **options)
        return step_runner.wrap(make_step(label_or_fn, fn, options), lambda: self)

    task = step

    def llm_step(self, label: str, fn: F, **options: Unpack[LLMStepOptions]) -> F:
        """Like `step`, for a function that returns a provider's response. Records usage and cost."""
        return self.step(label, fn, kind="llm", **options)

    def idempotency_key(self, label: str) -> str:
        """The key of the next call with this label. Retries and crashes keep it."""
        self.init()
        with self._attempt.lock:
            scope = active_context.scope_in(self._attempt)
            scope.keyed_labels.add(scope.name(label, 1))
            name, attempt = self._attempt.history.next_call(scope, label)
        return f"{self.run_id}:{name}:{attempt}"

    def complete(self, output: Any = None) -> DurableRunResult:
        """Store the output. Raises `RuntimeError` if this handle has already finished the item."""
        run_sync(partial(body_runner.complete, self._attempt, output))
        return self._result()

    def fail(self, error: object = None) -> DurableRunResult:
        """Store the error, a message or an exception. Stores nothing if the item has already ended."""
        cause = error if isinstance(error, BaseException) else sys.exception()
        run_sync(partial(body_runner.fail, self._attempt, error, cause))
        return self._result()

    def _result(self) -> DurableRunResult:
        ending: Ending | None = self._attempt.ending
        status = ending.status if ending and ending.status in ("completed", "failed") else "running"
        with self._attempt.lock:
            tasks = self._attempt.history.tasks
        return DurableRunResult(self.run_id, self.agent, status, tasks, sum(t.duration_ms for t in tasks))

    def __enter__(self) -> Self:
        self.init()
        return self._activate()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_sync(partial(self._exit, error))

    async def __aenter__(self) -> Self:
        await run_async(self._attempt.open)
        return self._activate()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run_async(partial(self._exit, error))

    def _activate(self) -> Self:
        self._attempt.has_body = True
        self._frames.enter_context(active_context.entered(self, self._attempt, self._attempt.root))
        return self

    async def _exit(self, error: BaseException | None, waiter: Waiter) -> None:
        self._frames.close()
        if error is None:
            await body_runner.body_returned(self._attempt, None, waiter)
        else:
            await body_runner.body_raised(self._attempt, error, waiter)

    def __repr__(self) -> str:
        return f"Item(agent={self.agent!r}, run_id={self.run_id!r})"


PapayyaRun = Item
