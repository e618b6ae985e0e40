"""The steps of one run, as the turn loop writes and finds them.

The loop looks for a step's record, by a key of its own, before it consults today's code. So a run that
is driven again goes where it went before, whatever has become of its prompts and tools.

An entry's `part` holds these notes, and those that its writer adds:

| Key | Meaning |
|---|---|
| `key` | What the loop finds it by |
| `place` | The spans that it lies in, outermost first: `[id, type, name]` |
| `start`, `end` | Epoch seconds |
| `began`, `elapsed` | The same moments on the run's clock, which stops while the run is parked |
| `usage` | What its model calls used |
| `context` | What changed in the run's context since the entry before |
"""

import collections
import contextlib
import functools
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from papayya._serialization import digests
from papayya.agents._run_context.run_context import ContextKeeper, RunContext
from papayya.durable import active_context
from papayya.durable._attempt import nested_agents
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._matching.matcher import can_serve
from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable._steps import metered_calls, step_runner
from papayya.durable._steps.step_call import RESERVED_PREFIX, AgentRunPart, Step
from papayya.durable._steps.waiter import Raised, Waiter, run_async
from papayya.durable.item import Item
from papayya.durable.item_limits import Limits
from papayya.durable.types import TaskEntry
from papayya.errors import RunaError, UserError
from papayya.models._wire import stream_assembly
from papayya.models.interface import Usage, counts_of, usage_of

Place = tuple[tuple[str, str, str], ...]

_MAX_ID_CHARACTERS = 2000

_call_ids: weakref.WeakKeyDictionary[ItemAttempt, set[str]] = weakref.WeakKeyDictionary()


def key_for(*traits: Any) -> str:
    """Also the id of the span that the key stands for."""
    return digests.digest(traits)[:16]


def new_key() -> str:
    return uuid.uuid4().hex[-16:]


def notes_of(entry: TaskEntry) -> dict[str, Any]:
    return noted(entry, "part") or {}


@dataclass(frozen=True)
class Unfinished:
    """A step that this drive began, and that left no record."""

    place: Place
    start: float
    end: float


class Journal:
    def __init__(self, item: Item, group: str, run_context: RunContext[Any], known: int) -> None:
        """The context already shows what the first `known` entries did to it."""
        self._item, self.attempt, self.group = item, item._attempt, group
        self._run_context, self._keeper = run_context, ContextKeeper(run_context, self.attempt)
        self._executions: dict[str, str] = {}
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._last_end: dict[str, float] = {}
        self.tokens: collections.Counter[str] = collections.Counter()
        """By the id of the span that they were used under."""
        self.unfinished: list[Unfinished] = []
        self.usage = Usage()
        self._reusable = {notes_of(e)["key"]: e for e in self.attempt.reusable if noted(e, "group") == group}
        recorded, changed = self.entries, set[str]()
        for number, entry in enumerate(recorded):
            self._index(entry)
            self._keeper.recall(changes := notes_of(entry).get("context", {}), notes_of(entry)["end"])
            changed |= changes.keys() if number >= known else set()
        self._keeper.restore(changed)
        with self.attempt.lock:
            self.attempt.history.side_effects.note_run(group)
        self.earlier = len(recorded)
        """How many of its entries are from earlier drives."""
        self.opened_at = time.time()
        self._zero = time.monotonic() - (notes_of(recorded[-1])["elapsed"] if recorded else 0)

    @contextlib.asynccontextmanager
    async def within_item(self, agent: str, limits: Limits) -> AsyncIterator[None]:
        """Around the whole run: it is held to these limits, and on a resume ends in its recorded order."""
        order, scope = self.attempt.history.order, active_context.scope_in(self.attempt).key
        try:
            with nested_agents.joined(self.attempt, self.group, agent, limits):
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
        """Every execution that has ended, in that order."""
        with self.attempt.lock:
            return entries.split(self.attempt.history.groups.get(self.group, {}).values())[0]

    def seconds_in(self, span: str | None) -> float:
        """How long the run has been going, or how long one span's steps took. Time parked is left out."""
        return time.monotonic() - self._zero if span is None else self._seconds[span]

    def restart_clock(self) -> None:
        self._zero = time.monotonic()

    def find(self, key: str) -> TaskEntry | None:
        """The record that answers this key, if the step is not to be run."""
        with self.attempt.lock:
            entry = (
                self.attempt.history.groups[self.group][self._executions[key]]
                if key in self._executions
                else None
            )
        return entry if can_serve(entry) else None

    def last_execution(self, key: str) -> str | None:
        """It changes each time that the step ends."""
        return self._executions.get(key)

    async def recall(self, key: str, variant: str | None = None) -> TaskEntry | None:
        """The same, but a replay also takes over the record of the item that it replays."""
        source = self._reusable.get(key)
        if (entry := self.find(key)) or source is None or noted(source, "variant") != variant:
            return entry

        async def refuse() -> None:
            raise UserError(f"Step {source.label!r} could not be reused. Replay the item with --fresh.")

        label = noted(source, "label")
        entry = await self.step(key, (), label, refuse, kind=source.kind, variant=variant, retries=0)
        self._keeper.recall(changes := notes_of(entry).get("context", {}), time.time())
        self._keeper.restore(set(changes))
        self._ids_in_use.update(notes_of(entry).get("calls", ()))
        return entry

    def result(self, entry: TaskEntry, returns: Any = None) -> Any:
        """What the step returned. If it failed, this raises its exception."""
        result = step_runner.recorded_result(self.attempt, entry, returns)
        if isinstance(result, Raised):
            raise result.error
        return result

    async def step(
        self,
        key: str,
        place: Place,
        label: str,
        fn: Callable[[], Awaitable[Any]],
        *,
        shown: dict[str, Any] | None = None,
        notes: dict[str, Any] | None = None,
        variant: str | None = None,
        ceiling_nanos: int | None = None,
        absorbs: Callable[[Exception], bool] | None = None,
        **options: Any,
    ) -> TaskEntry:
        """Run a step, and give its record. `fn` may add to `notes`. `shown` stands for its arguments."""
        start, began = time.time(), self.seconds_in(None)

        def all_notes(ended: bool) -> dict[str, Any]:
            if not ended:
                return {"key": key}
            times = {"start": start, "end": time.time(), "began": began, "elapsed": self.seconds_in(None)}
            own = {name: round(seconds, 6) for name, seconds in times.items()}
            changes = self._keeper.changes()
            return {
                "key": key,
                "place": place,
                **own,
                **(notes or {}),
                **({"context": changes} if changes else {}),
            }

        async def attempt(**shown: Any) -> Any:
            token = metered_calls.meter.set(self._meter(key, place))
            try:
                return await fn()
            finally:
                metered_calls.meter.reset(token)

        part = AgentRunPart(
            group=self.group, notes=all_notes, variant=variant, ceiling_nanos=ceiling_nanos, absorbs=absorbs
        )
        step = Step(label=label, fn=attempt, key=key, snapshot=shown or False, part=part, **options)
        try:
            await run_async(functools.partial(step_runner.execute, self._item, step, (), shown or {}))
        except Exception as error:
            if not (absorbs and absorbs(error) and self._newest(key)):
                raise
        finally:
            if (entry := self._newest(key)) is not None:
                self._index(entry)
            elif not step.note:
                self.unfinished.append(Unfinished(place, start, time.time()))
        entry = entry or self.find(key)
        assert entry is not None
        return entry

    async def note(
        self, key: str, place: Place, what: str, fn: Callable[[], Awaitable[Any]], **options: Any
    ) -> TaskEntry:
        """A step of the loop's own. It is no activity, and a replay never reuses it."""
        own: dict[str, Any] = {"inline": True, "note": True, "retries": 0, "variant": self.attempt.id}
        return await self.step(key, place, f"{RESERVED_PREFIX}{what}", fn, **own, **options)

    def _meter(self, within: str, place: Place) -> metered_calls.Meter:
        """For one attempt of a step: the embeddings and such that it asks for are the run's steps too."""
        counts: collections.Counter[str] = collections.Counter()

        async def make(
            label: str, model: str, asked: str, attempt: metered_calls.ModelCall
        ) -> dict[str, Any]:
            counts[asked] += 1
            notes: dict[str, Any] = {"operation": "embeddings"} if label == "embed" else {}

            async def call() -> dict[str, Any]:
                completion = await attempt()
                notes["usage"] = counts_of(stream_assembly.usage_in(completion))
                return completion

            key, span = key_for(within, asked, counts[asked]), (*place, (new_key(), "llm", model))
            options: dict[str, Any] = {
                "kind": "llm",
                "note": True,
                "retries": metered_calls.RETRIES,
                "variant": self.attempt.id,
            }
            return dict(
                self.result(self.find(key) or await self.step(key, span, label, call, notes=notes, **options))
            )

        return metered_calls.Meter(self.attempt, make)

    async def keep_context(self, place: Place) -> None:
        """Record what has changed in the context since the last step, as a hook may have done."""

        async def nothing() -> None:
            return None

        if changes := self._keeper.changes():
            await self.note(new_key(), place, "context", nothing, notes={"context": changes})

    def claim_call_id(self, given: object) -> str:
        """The provider's id if no other call of the item has it, and otherwise a new one."""
        fits = isinstance(given, str) and 0 < len(given) <= _MAX_ID_CHARACTERS and given.isprintable()
        id = str(given) if fits and given not in self._ids_in_use else f"call_{new_key()}"
        self._ids_in_use.add(id)
        return id

    @functools.cached_property
    def _ids_in_use(self) -> set[str]:
        with self.attempt.lock:
            if self.attempt not in _call_ids:
                recorded = (
                    entry for group in self.attempt.history.groups.values() for entry in group.values()
                )
                _call_ids[self.attempt] = {
                    id for entry in recorded for id in notes_of(entry).get("calls", ())
                }
            return _call_ids[self.attempt]

    def _newest(self, key: str) -> TaskEntry | None:
        """The execution of this key that has just ended, if one has."""
        with self.attempt.lock:
            recorded = reversed(self.attempt.history.groups.get(self.group, {}).values())
            entry = next((each for each in recorded if notes_of(each)["key"] == key), None)
        is_new = (
            entry and not noted(entry, "started") and entries.execution_of(entry) != self._executions.get(key)
        )
        return entry if is_new else None

    def _index(self, entry: TaskEntry) -> None:
        notes = notes_of(entry)
        self._executions[notes["key"]] = entries.execution_of(entry)
        usage = usage_in(entry)
        self.usage.add(usage)
        vars(self._run_context.usage).update(vars(self.usage))
        for span, _, _ in notes["place"]:
            self._seconds[span] += max(notes["elapsed"] - max(notes["began"], self._last_end.get(span, 0)), 0)
            self._last_end[span] = notes["elapsed"]
            self.tokens[span] += usage.total_tokens


def usage_in(entry: TaskEntry) -> Usage:
    """What this very execution used: nothing, if a replay took it over."""
    return Usage() if entry.reused_from else usage_noted(entry)


def usage_noted(entry: TaskEntry) -> Usage:
    counts = notes_of(entry).get("usage")
    return usage_of(counts) if counts else Usage()
