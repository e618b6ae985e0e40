"""`map` and `iter`: a run of items over the elements of an iterable."""

import builtins
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from papayya._serialization import arrays
from papayya._util.introspection import name_of
from papayya._util.options import refuse_unknown
from papayya.client._local_runs.element_ids import Element, KeyOf
from papayya.client._local_runs.local_run import LocalRun
from papayya.durable import active_context
from papayya.durable._attempt import body_runner
from papayya.durable._records.entries import noted
from papayya.durable._steps.waiter import run_sync
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.durable.item import Item
from papayya.durable.types import CheckpointStore

T = TypeVar("T")


class MapOptions(TypedDict, total=False):
    agent: str | None
    """Defaults to the function's agent name, else its `__name__`."""
    item_id: KeyOf
    """Gives an element's own key."""
    partition_key: KeyOf
    """Gives an element's tenant."""
    run_id: str | None
    """Pass the same one again to continue the run: completed elements return their stored output."""
    budget_usd: float | None
    """The run's cap. To go on after it is reached, call again with the same `run_id` and a higher one."""
    concurrency: int
    """How many items run at once; 1 by default. Above that, a sync function runs in threads."""
    on_error: Literal["raise", "continue"]
    """`"raise"`, the default, starts no more items and raises. `"continue"` lists the exception."""
    store: CheckpointStore | None
    """Runs without Temporal, on this store."""


class _Map:
    """Run a function over each element as an item, and return the results in order."""

    def __call__(
        self, fn: Callable[..., Any], items: Iterable[Any], **options: Unpack[MapOptions]
    ) -> list[Any]:
        batch, elements, how = _prepare(fn, items, options)
        with batch.progress.shown(_length(items)):
            return batch.run(elements, **how)

    async def aio(
        self, fn: Callable[..., Any], items: Iterable[Any], **options: Unpack[MapOptions]
    ) -> list[Any]:
        """The same, on the running event loop."""
        batch, elements, how = _prepare(fn, items, options)
        with batch.progress.shown(_length(items)):
            return await batch.run_async(elements, **how)


map = _Map()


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
    """Yield each element with its item active, and complete that item when the loop comes round.

    Leaving the loop, by `break` or an exception, fails the current item. When `run_id` continues a
    run, the elements that it completed are skipped.
    """
    batch = LocalRun(
        AgentSpec(name=agent, fn=lambda element: None), run_id=run_id, store=store, budget_usd=budget_usd
    )
    return _iterate(batch, _elements(batch, items, item_id, partition_key, run_id))


def _iterate(batch: LocalRun, elements: Iterator[Element]) -> Iterator[Any]:
    run_sync(batch.begin)
    try:
        yield from _in_turn(batch, elements)
        run_sync(batch.end)
    finally:
        if not sys.is_finalizing():
            run_sync(batch.leave)


def _in_turn(batch: LocalRun, elements: Iterator[Element]) -> Iterator[Any]:
    for element in elements:
        item, _ = run_sync(partial(batch.open, element))
        if item is None:
            continue
        attempt = item._attempt
        attempt.has_body = True
        try:
            with active_context.entered(item, attempt, attempt.root):
                yield element.value
        except BaseException:
            _fail_early_exit(item)
            raise
        run_sync(partial(body_runner.body_returned, attempt, None))


def _fail_early_exit(item: Item) -> None:
    # A generator is not told what ended its loop. If a step has just failed, that is the likely cause.
    last = next(reversed(item._attempt.history.tasks), None)
    failed = last is not None and noted(last, "error") and not noted(last, "passed")
    message = last.outcome_reason if last and failed else "the loop was left early, by break or an exception"
    if sys.is_finalizing():  # The threads that would store it are gone.
        return
    run_sync(partial(body_runner.fail, item._attempt, message, None))


def _prepare(
    fn: Callable[..., Any], items: Iterable[Any], options: MapOptions
) -> tuple[LocalRun, Iterator[Element], dict[str, Any]]:
    refuse_unknown("map", options, MapOptions)
    if not callable(fn):
        raise TypeError(
            f"map takes the function first and the elements second, but got a {type(fn).__name__}."
        )
    concurrency, on_error = options.get("concurrency", 1), options.get("on_error", "raise")
    if type(concurrency) is not int or concurrency < 1:
        raise ValueError(f"concurrency must be a whole number, 1 or more, not {concurrency!r}.")
    if on_error not in ("raise", "continue"):
        raise ValueError(f"on_error must be 'raise' or 'continue', not {on_error!r}.")
    declared = spec_of(fn)
    spec = declared or AgentSpec(name=name_of(fn) or "<lambda>", fn=fn, is_declared=False)
    if (name := options.get("agent")) not in (None, spec.name):
        spec = dataclasses.replace(spec, name=name or "")
    batch = LocalRun(
        spec,
        run_id=options.get("run_id"),
        store=options.get("store"),
        budget_usd=options.get("budget_usd"),
        call_style="element" if spec is declared else None,
    )
    elements = _elements(
        batch, items, options.get("item_id"), options.get("partition_key"), options.get("run_id")
    )
    first = next(builtins.iter(spec.signature.parameters.values()), None)
    if first is not None and first.annotation in (str, "str"):
        elements = _warning_of_rows(elements, spec.name, first.name)
    return batch, elements, {"concurrency": concurrency, "keep_going": on_error == "continue"}


def _warning_of_rows(elements: Iterator[Element], agent: str, parameter: str) -> Iterator[Element]:
    """`papayya run` matches columns to parameters, so one might expect it here, and pay for nonsense."""
    for number, element in enumerate(elements):
        if number == 0 and isinstance(element.value, dict):
            warnings.warn(
                f"{agent} takes {parameter}: str, but map passes each element whole, and these are dicts. "
                f"Map over (row[{parameter!r}] for row in rows).",
                stacklevel=1,
            )
        yield element


def _elements(
    batch: LocalRun, items: Iterable[Any], item_id: KeyOf, partition_key: KeyOf, run_id: str | None
) -> Iterator[Element]:
    if arrays.is_table(items):
        raise TypeError(
            f"Iterating over a {type(items).__name__} gives its columns, not its rows. Pass the rows, as in "
            'df.to_dict("records") or (row for _, row in df.iterrows()), or with Polars df.to_dicts().'
        )
    for name, key_of in (("item_id", item_id), ("partition_key", partition_key)):
        if key_of is not None and not callable(key_of):
            raise TypeError(f"{name} takes a function of the element, such as lambda row: row[{key_of!r}].")
    given = items if isinstance(items, Sequence) else builtins.iter(items)
    return batch.identities.of_values(given, item_id, partition_key, may_continue=run_id is not None)


def _length(items: Iterable[Any]) -> int | None:
    return len(items) if isinstance(items, Sized) else None
