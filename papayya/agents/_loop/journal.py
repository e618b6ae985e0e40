"""The steps of one agent run, as the turn loop writes and finds them.

The turn loop makes each step's key from the step's place in the conversation, not from its arguments. It
looks for a record under that key before it reads the agent's prompts or tools. So a later attempt reuses
the recorded steps, even if the agent's code has changed since.
"""

import collections
import contextlib
import functools
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from papayya._serialization import digests
from papayya._util.threads import set_within
from papayya.agents._loop.step_notes import Place, StepNotes, notes_of, usage_in
from papayya.agents._run_context.run_context import ContextTracker, RunContext
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._records import failures
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.entries import can_serve, execution_of
from papayya.durable._steps import metered_calls, step_runner
from papayya.durable._steps.step_call import RESERVED_PREFIX, AgentRunPart, Step
from papayya.durable._steps.waiter import Raised, Waiter, run_async
from papayya.durable.item import Item
from papayya.durable.item_limits import Limits
from papayya.durable.types import TaskEntry
from papayya.errors import RunaError, UserError
from papayya.models._wire import stream_assembly
from papayya.models.interface import TRY_SECONDS, Usage, counts_of
from papayya.models.providers import name_of, provider_of

_MAX_ID_CHARACTERS = 2000

_call_ids: weakref.WeakKeyDictionary[ItemAttempt, set[str]] = weakref.WeakKeyDictionary()
"""The ids of each item's tool calls, across all the runs in the item."""


def key_for(*traits: Any) -> str:
    """Derive a step's key. It also serves as the id of the step's span."""
    return digests.digest(traits)[:16]


def new_key() -> str:
    return uuid.uuid4().hex[-16:]


def returning(value: Any) -> Callable[[], Awaitable[Any]]:
    """Make the function of a step that only records a value."""

    async def give() -> Any:
        return value

    return give


class Journal:
    """Runs and finds the steps of one run, and totals their usage and time."""

    def __init__(self, item: Item, group: str, run_context: RunContext[Any], known: int) -> None:
        """Read the run's records, and put back what they changed in the context.

        Args:
            item: The item that holds the run. It must be open.
            group: Identifies the run within the item.
            run_context: It gets the recorded changes and usage.
            known: How many of the run's first records have already had their changes made to the context,
                as when the context comes from a `RunState`.
        """
        self._item, self.attempt, self.group = item, item._attempt, group
        self._run_context, self._context_tracker = run_context, ContextTracker(run_context, self.attempt)
        self._executions: dict[str, str] = {}
        """For each key, the id of its latest execution."""
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._last_end: dict[str, float] = {}
        self.tokens: collections.Counter[str] = collections.Counter()
        """The tokens used under each span, by its id."""
        self.unfinished: list[StepNotes] = []
        """The place and times of each step that this attempt began, and that left no record."""
        self.usage = Usage()
        reusable = (entry for entry in self.attempt.reusable if call_notes(entry).group == group)
        self._reusable = {notes_of(entry).key: entry for entry in reusable}
        recorded, changed = self.entries, set[str]()
        for number, entry in enumerate(recorded):
            self._index(entry)
            self._context_tracker.recall(changes := notes_of(entry).context or {}, notes_of(entry).end)
            changed |= changes.keys() if number >= known else set()
        self._context_tracker.restore(changed)
        self.attempt.note_agent_run(group)
        self.opened_at = time.time()
        self._now = self.attempt.waits.time_limits.now
        self._clock_zero = self._now() - (notes_of(recorded[-1]).elapsed if recorded else 0)

    @contextlib.asynccontextmanager
    async def as_nested_agent(self, agent: str, limits: Limits) -> AsyncIterator[None]:
        """Apply the agent's own limits to a run that is part of another item.

        When the item resumes, the block also waits before it ends, so that concurrent runs finish in the
        same order as they first did.
        """
        order, scope = self.attempt.finish_order, active_context.scope_in(self.attempt).key
        try:
            with self.attempt.nested_agent(self.group, agent, limits):
                yield
        except RunaError:
            await order.wait(scope, self.group, Waiter(is_async=True))
            raise
        else:
            await order.wait(scope, self.group, Waiter(is_async=True))
        finally:
            order.drop(scope, self.group)

    @property
    def entries(self) -> list[TaskEntry]:
        """The run's executions that have ended, in the order that they ended."""
        return self.attempt.records.ended(self.group)

    def seconds_in(self, span_id: str | None) -> float:
        """Return how long a span's steps took or, for `None`, the whole run. Time parked is left out."""
        return self._now() - self._clock_zero if span_id is None else self._seconds[span_id]

    def restart_clock(self) -> None:
        self._clock_zero = self._now()

    def find(self, key: str) -> TaskEntry | None:
        """Return the record for this key, or `None` if the step has yet to run or must run again."""
        entry = self.attempt.records.execution(self._executions[key]) if key in self._executions else None
        return entry if can_serve(entry) else None

    def last_execution(self, key: str) -> str | None:
        """Return the id of the step's latest execution, which changes each time that the step ends."""
        return self._executions.get(key)

    async def find_or_reuse(self, key: str, variant: str | None = None) -> TaskEntry | None:
        """Like `find`, but if this item is a replay, also look among the records of the original item.

        `variant` is a digest of the step's request, such as its prompt. The original's record is copied
        only if it has the same digest.
        """
        source = self._reusable.get(key)
        if (entry := self.find(key)) or source is None or call_notes(source).variant != variant:
            return entry

        async def refuse() -> None:
            raise UserError(f"Step {source.label!r} could not be reused. Replay the item with --fresh.")

        label = call_notes(source).label
        entry = await self.step(key, (), label, refuse, kind=source.kind, variant=variant, retries=0)
        self._context_tracker.recall(changes := notes_of(entry).context or {}, time.time())
        self._context_tracker.restore(set(changes))
        self._ids_in_use.update(notes_of(entry).calls)
        return entry

    def result(self, entry: TaskEntry, returns: Any = None) -> Any:
        """Return what the step returned, as the type `returns`. If the step failed, raise its exception."""
        result = step_runner.recorded_result(self.attempt, entry, returns)
        if isinstance(result, Raised):
            raise result.error
        return result

    def blamed(self, error: Exception, entry: TaskEntry) -> Exception:
        """Return the error, marked so that this step runs again if the error fails the item."""
        failures.blame(error, self.attempt.id, entry.label)
        return error

    async def step(
        self,
        key: str,
        place: Place,
        label: str,
        fn: Callable[[], Awaitable[Any]],
        *,
        shown: dict[str, Any] | None = None,
        notes: Callable[[], StepNotes] = StepNotes,
        variant: str | None = None,
        fallbacks: Sequence[Callable[[], Awaitable[Any]]] = (),
        absorbs: Callable[[Exception], bool] | None = None,
        **options: Any,
    ) -> TaskEntry:
        """Run `fn` as a step, and return its record.

        `shown` is recorded as the step's arguments, and `notes` is called when the step has ended.
        `AgentRunPart` describes `variant` and `absorbs`, and `Step` the rest.
        """
        start, began = round(time.time(), 6), round(self.seconds_in(None), 6)

        def all_notes(has_ended: bool) -> dict[str, Any]:
            if not has_ended:
                return vars(StepNotes(key=key))
            end, elapsed = round(time.time(), 6), round(self.seconds_in(None), 6)
            own = StepNotes(key=key, place=place, start=start, end=end, began=began, elapsed=elapsed)
            changes = self._context_tracker.changes()
            return vars(own | notes() | (StepNotes(context=changes) if changes else StepNotes()))

        def metered(fn: Callable[[], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
            async def run_try(**shown: Any) -> Any:
                with set_within(metered_calls.meter, self._meter(key, place)):
                    return await fn()

            return run_try

        part = AgentRunPart(group=self.group, notes=all_notes, variant=variant, absorbs=absorbs)
        options.update(fn=metered(fn), fallbacks=list(map(metered, fallbacks)))
        step = Step(label=label, key=key, snapshot=shown or False, part=part, **options)
        try:
            await run_async(functools.partial(step_runner.execute, self._item, step, (), shown or {}))
        except Exception as error:
            if not (absorbs and absorbs(error) and self._just_ended(key)):
                raise
        finally:
            if (entry := self._just_ended(key)) is not None:
                self._index(entry)
            elif not step.internal:
                self.unfinished.append(StepNotes(place=place, start=start, end=time.time()))
        entry = entry or self.find(key)
        assert entry is not None
        return entry

    async def internal_step(
        self, key: str, place: Place, what: str, fn: Callable[[], Awaitable[Any]], **options: Any
    ) -> TaskEntry:
        """Run a step of the loop's own, labelled `papayya.<what>`. It is inline, and no replay reuses it."""
        options.update(inline=True, internal=True, retries=0, variant=self.attempt.id)
        return await self.step(key, place, f"{RESERVED_PREFIX}{what}", fn, **options)

    def _meter(self, within: str, place: Place) -> metered_calls.Meter:
        """Make the model calls that one try of a step asks for, such as embeddings, steps of this run."""
        counts: collections.Counter[str] = collections.Counter()

        async def make(
            label: str, model: object, asked: str, call: metered_calls.ModelCall
        ) -> dict[str, Any]:
            counts[asked] += 1
            notes = StepNotes(provider=provider_of(model))
            if label == "embed":  # Every embedding goes through OpenAI's API, whichever server answers it.
                notes = StepNotes(operation="embeddings", provider="openai")

            async def run_try() -> dict[str, Any]:
                nonlocal notes
                completion = await call()
                notes |= StepNotes(usage=counts_of(stream_assembly.usage_in(completion)))
                return completion

            key = key_for(within, asked, counts[asked])
            entry = self.find(key) or await self.step(
                key,
                (*place, (new_key(), "llm", name_of(model))),
                label,
                run_try,
                notes=lambda: notes,
                variant=self.attempt.id,
                kind="llm",
                internal=True,
                returns_reply=True,
                retries=metered_calls.RETRIES,
                has_own_retries=False,
                timeout=TRY_SECONDS,
            )
            return dict(self.result(entry))

        return metered_calls.Meter(self.attempt, make)

    async def record_context(self, place: Place) -> None:
        """Record what has changed in the context since the last step, as a hook may have changed it."""
        if changes := self._context_tracker.changes():
            notes = StepNotes(context=changes)
            await self.internal_step(new_key(), place, "context", returning(None), notes=lambda: notes)

    def claim_call_id(self, given: object) -> str:
        """Return the provider's id for a tool call if it is usable and new to the item, or else a new id."""
        fits = isinstance(given, str) and 0 < len(given) <= _MAX_ID_CHARACTERS and given.isprintable()
        id = str(given) if fits and given not in self._ids_in_use else f"call_{new_key()}"
        self._ids_in_use.add(id)
        return id

    @functools.cached_property
    def _ids_in_use(self) -> set[str]:
        if (ids := _call_ids.get(self.attempt)) is not None:
            return ids
        recorded = {id for entry in self.attempt.records.ended() for id in notes_of(entry).calls}
        return _call_ids.setdefault(self.attempt, recorded)

    def _just_ended(self, key: str) -> TaskEntry | None:
        """Return this key's newest execution, if that has ended and is not yet indexed."""
        entry = self.attempt.records.newest(self.group, lambda each: notes_of(each).key == key)
        is_new = entry and not call_notes(entry).started and execution_of(entry) != self._executions.get(key)
        return entry if is_new else None

    def _index(self, entry: TaskEntry) -> None:
        notes, usage = notes_of(entry), usage_in(entry)
        self._executions[notes.key] = execution_of(entry)
        self.usage.add(usage)
        vars(self._run_context.usage).update(vars(self.usage))
        for span_id, _, _ in notes.place:
            # Steps that overlap count once.
            self._seconds[span_id] += max(notes.elapsed - max(notes.began, self._last_end.get(span_id, 0)), 0)
            self._last_end[span_id] = notes.elapsed
            self.tokens[span_id] += usage.total_tokens
