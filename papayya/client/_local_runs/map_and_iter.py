"""`map` and `iter`: a run of items over the elements of an iterable."""

import builtins
import dataclasses
import sys
import warnings
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Annotated, Any, Literal, TypedDict, TypeVar, Unpack, overload

from papayya._serialization import arrays
from papayya._util.introspection import name_of
from papayya._util.options import Concurrency, MustBe, check_options
from papayya.client._local_runs.child_run import ChildRun
from papayya.client._local_runs.element_ids import Element, KeyOf
from papayya.client._local_runs.local_run import LocalRun, new_run
from papayya.client.submission import Deadline
from papayya.durable import active_context
from papayya.durable._attempt import body_runner
from papayya.durable._records.call_notes import call_notes
from papayya.durable._steps.waiter import Raised, Waiter, run_async, run_sync
from papayya.durable.agent_spec import AgentSpec, CallStyle, spec_of
from papayya.durable.item import Item
from papayya.durable.types import CheckpointStore

T = TypeVar("T")
_Fn = Callable[..., T]
_AsyncFn = Callable[..., Coroutine[Any, Any, T]]
_Items = Iterable[Any]


class _CommonOptions(TypedDict, total=False):
    agent: str | None
    item_id: KeyOf
    partition_key: KeyOf
    run_id: str | None
    budget_usd: float | None
    concurrency: Concurrency
    batch: bool
    batch_deadline: Deadline
    store: CheckpointStore | None


class MapOptions(_CommonOptions, total=False):
    """The options of `map`, whose docstring describes them."""

    on_error: Annotated[Literal["raise", "continue"], MustBe("'raise' or 'continue'")]


class _Raising(_CommonOptions, total=False):
    """The options of a `map` whose list can hold no exception."""

    on_error: Literal["raise"]


class _Map:
    """Run a function over each element as a durable item, and return the results in order.

    The function may be sync or async, an `@agent` function, or an `Agent` class. From async code, use
    `await papayya.map.aio(...)`.

    Inside an item, and without `run_id` or `store`, the elements' items are that item's children. Workers run
    them if they have the agent, their cost counts towards the parent's, and a resume finds them again.

    Args:
        fn: It is called with each element.
        items: The elements. They are read as they are needed.
        agent: The name to record the items under. It defaults to the agent's name, or else the function's.
        item_id: A function that gives an element's key.
        partition_key: A function that gives an element's tenant.
        run_id: Pass the same id again to continue the run. Completed elements then return their stored
            output, and are not run again.
        budget_usd: The run's cap in dollars. Once it is reached, continue the run with a higher one.
        concurrency: How many items run at once, 1 by default. Above that, a sync function runs in threads.
        batch: Send the model requests through the providers' batch APIs, which cost half and may take a day.
            Pass a `run_id` too, so that the call can be stopped and made again meanwhile.
        batch_deadline: How long to wait for batches, as a `timedelta` or in seconds. The rest then goes live.
        on_error: `"raise"`, the default, starts no more items and raises the first exception. `"continue"`
            puts an element's exception in the list, in place of its result.
        store: A checkpoint store to run on, without Temporal.

    Raises:
        WorkloadPaused: The run reached its cap, or a fence paused it. `on_error` does not affect this.

    Example:
        summaries = papayya.map(summarise, texts, run_id="march", concurrency=8)
    """

    # An `Agent` class gives its runs' outputs, not instances, so a class is typed apart from a function.
    @overload
    def __call__(self, fn: type, items: _Items, **options: Unpack[MapOptions]) -> list[Any]: ...
    @overload
    def __call__(self, fn: _AsyncFn[T], items: _Items, **options: Unpack[_Raising]) -> list[T]: ...
    @overload
    def __call__(
        self, fn: _AsyncFn[T], items: _Items, **options: Unpack[MapOptions]
    ) -> list[T | Exception]: ...
    @overload
    def __call__(self, fn: _Fn[T], items: _Items, **options: Unpack[_Raising]) -> list[T]: ...
    @overload
    def __call__(self, fn: _Fn[T], items: _Items, **options: Unpack[MapOptions]) -> list[T | Exception]: ...
    def __call__(self, fn: _Fn[Any], items: Iterable[Any], **options: Unpack[MapOptions]) -> list[Any]:
        results: list[Any] = run_sync(partial(_map, fn, items, options))
        return results

    @overload
    async def aio(self, fn: type, items: _Items, **options: Unpack[MapOptions]) -> list[Any]: ...
    @overload
    async def aio(self, fn: _AsyncFn[T], items: _Items, **options: Unpack[_Raising]) -> list[T]: ...
    @overload
    async def aio(
        self, fn: _AsyncFn[T], items: _Items, **options: Unpack[MapOptions]
    ) -> list[T | Exception]: ...
    @overload
    async def aio(self, fn: _Fn[T], items: _Items, **options: Unpack[_Raising]) -> list[T]: ...
    @overload
    async def aio(self, fn: _Fn[T], items: _Items, **options: Unpack[MapOptions]) -> list[T | Exception]: ...
    async def aio(self, fn: _Fn[Any], items: Iterable[Any], **options: Unpack[MapOptions]) -> list[Any]:
        """Do as `papayya.map` does, on the running event loop."""
        results: list[Any] = await run_async(partial(_map, fn, items, options))
        return results


map = _Map()
"""Run a function over each element as a durable item, and return the results in order.

Pass the same `run_id` again to continue a run. With `on_error="continue"`, the list has the exception of
each element that failed. From async code, use `await papayya.map.aio(...)`.
"""


def iter(
    items: Iterable[T],
    *,
    agent: str,
    item_id: KeyOf = None,
    partition_key: KeyOf = None,
    run_id: str | None = None,
    budget_usd: float | None = None,
    store: CheckpointStore | None = None,
) -> Iterator[T]:
    """Make the body of a `for` loop durable, with an item for each element.

    Each element is yielded with its item active, so steps in the loop are recorded. The item completes
    when the loop asks for the next element. Leaving the loop, by `break` or an exception, fails the item.

    Args:
        items: The elements. They are read as they are needed.
        agent: The name to record the items under.
        item_id: A function that gives an element's key.
        partition_key: A function that gives an element's tenant.
        run_id: Pass the same id again to continue the run. Completed elements are then skipped.
        budget_usd: The run's cap in dollars.
        store: A checkpoint store to run on, without Temporal.

    Example:
        for ticket in papayya.iter(tickets, agent="reply", run_id="march"):
            send(draft(ticket))
    """
    spec = AgentSpec(name=agent, fn=lambda element: None)
    run = LocalRun(spec, new_run(spec, run_id=run_id, budget_usd=budget_usd), store=store)
    _check_elements(items, item_id, partition_key)
    return _iterate(run, _elements(run, items, item_id, partition_key, run_id is not None))


def _iterate(run: LocalRun, elements: Iterator[Element]) -> Iterator[Any]:
    run_sync(run.begin)
    try:
        for element in elements:
            item, _ = run_sync(partial(run.open, element))
            if item is None:
                continue
            try:
                with active_context.in_body(item):
                    yield element.value
            except BaseException:
                _fail_early_exit(item)
                raise
            run_sync(partial(body_runner.body_returned, item._attempt, None))
        run_sync(run.end)
    finally:
        if not sys.is_finalizing():
            run_sync(run.leave)


def _fail_early_exit(item: Item) -> None:
    if sys.is_finalizing():  # The threads that would store the failure are gone.
        return
    # A generator cannot see what ended its loop. If a step has just failed, that is the likely cause.
    last = next(reversed(item._attempt.records.ended()), None)
    failed = last is not None and call_notes(last).error and not call_notes(last).passed
    message = last.outcome_reason if last and failed else "the loop was left early, by break or an exception"
    run_sync(partial(body_runner.fail, item._attempt, message, None))


async def _map(fn: Callable[..., Any], items: Iterable[Any], options: MapOptions, waiter: Waiter) -> Any:
    """Check the arguments of `map`, and run its elements: as the active item's children, or as a run."""
    check_options("map", options, MapOptions)
    if not callable(fn):
        given = type(fn).__name__
        raise TypeError(f"map takes the function first and the elements second, but got a {given}.")
    spec, run_id = spec_for(fn, options.get("agent")), options.get("run_id")
    batch: dict[str, Any] = {
        "batch": options.get("batch", False),
        "batch_deadline": options.get("batch_deadline"),
    }
    row = new_run(spec, run_id=run_id, budget_usd=options.get("budget_usd"), **batch)
    style: CallStyle | None = "element" if spec is spec_of(fn) else None
    item_id, partition_key = options.get("item_id"), options.get("partition_key")
    _check_elements(items, item_id, partition_key)
    how: dict[str, Any] = {"concurrency": options.get("concurrency", 1)}
    how["keep_going"] = options.get("on_error") == "continue"

    def identify(given: Iterable[Any], may_continue: bool) -> Iterator[Element]:
        elements = _elements(run, given, item_id, partition_key, may_continue)
        first = next(builtins.iter(spec.signature.parameters.values()), None)
        is_of_text = first is not None and first.annotation in (str, "str")
        return _warning_of_rows(elements, spec.name, first.name) if first and is_of_text else elements

    run: LocalRun
    if (parent := active_context.current()) and run_id is None and options.get("store") is None:
        await parent.attempt.open(waiter)
        if parent.attempt.backend.link is not None:
            if row.batch and parent.attempt.batches is None:
                raise ValueError(
                    "Child items use batches if their parent's run does. Pass batch=True to that run, or "
                    "give this map a run_id, which makes it a run of its own."
                )
            run = children = ChildRun(parent, spec, dataclasses.replace(row, batch=False), style)
            return await children.results(items, identify, waiter, **how)
    run = LocalRun(
        spec, dataclasses.replace(row, planned=_length(items)), store=options.get("store"), call_style=style
    )
    elements = identify(items, run_id is not None)
    with run.progress.shown(_length(items), run.outlook):
        try:
            return await run.run_async(elements, **how) if waiter.is_async else run.run(elements, **how)
        except Exception as error:
            return Raised(error)


def spec_for(fn: Callable[..., Any], name: str | None) -> AgentSpec:
    """The spec of an agent or of a plain function, under another name if one is given."""
    spec = spec_of(fn) or AgentSpec(name=name_of(fn) or "<lambda>", fn=fn, is_declared=False)
    return spec if name in (None, spec.name) else dataclasses.replace(spec, name=name or "")


def _warning_of_rows(elements: Iterator[Element], agent: str, parameter: str) -> Iterator[Element]:
    """Warn if a function of text is given dicts.

    `papayya run` matches columns to parameters. A user who expects `map` to do so would pay for nonsense.
    """
    for number, element in enumerate(elements):
        if number == 0 and isinstance(element.value, dict):
            warnings.warn(
                f"{agent} takes {parameter}: str, but map passes each element whole, and these are dicts. "
                f"Map over (row[{parameter!r}] for row in rows).",
                stacklevel=1,
            )
        yield element


def _check_elements(items: Iterable[Any], item_id: KeyOf, partition_key: KeyOf) -> None:
    if arrays.is_table(items):
        raise TypeError(
            f"Iterating over a {type(items).__name__} gives its columns, not its rows. Use "
            'papayya.map_frame, or pass the rows, as in df.to_dict("records") or, with Polars, df.to_dicts().'
        )
    for name, key_of in (("item_id", item_id), ("partition_key", partition_key)):
        if key_of is not None and not callable(key_of):
            raise TypeError(f"{name} takes a function of the element, such as lambda row: row[{key_of!r}].")


def _elements(
    run: LocalRun, items: Iterable[Any], item_id: KeyOf, partition_key: KeyOf, may_continue: bool
) -> Iterator[Element]:
    given = items if isinstance(items, Sequence) else builtins.iter(items)
    return run.identities.of_values(
        given, item_id, partition_key, may_continue=may_continue, has_item=run.has_item
    )


def _length(items: Iterable[Any]) -> int | None:
    return len(items) if isinstance(items, Sized) else None
