"""Matches the calls of a drive to the steps that earlier drives recorded."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from papayya._util.clock import timestamp
from papayya.durable._attempt.nested_agents import NestedAgent, NestedAgentTotals
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._matching.call_keys import CallKeys
from papayya.durable._matching.finish_order import FinishOrder
from papayya.durable._matching.side_effects import SideEffects
from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable._steps.step_call import AfterFailure, Call, Scope, Step
from papayya.durable.types import TaskEntry


@dataclass(frozen=True)
class Mismatch:
    """Why a call must not run until a person says so."""

    unknown_outcome: bool
    reason: str
    disputed: list[TaskEntry]
    """Entries to store with the parked item, so that a resume lets the call run."""


def can_serve(entry: TaskEntry | None) -> bool:
    """Whether the entry is served to its call, rather than the step being run."""
    if entry is None or noted(entry, "started") or noted(entry, "objected"):
        return False
    return noted(entry, "error") is None or bool(noted(entry, "passed"))


def _diverged(call: Call, suspects: list[TaskEntry], remedy: str) -> Mismatch:
    before, now = (json.dumps(shown) for shown in (noted(suspects[0], "arguments"), call.arguments))
    reason = (
        f"diverged: step {suspects[0].label!r} was recorded with {before}, and is now called with {now}; "
        f"resume to run the new call, {remedy}"
    )
    return Mismatch(False, reason, [entries.amend(entry, disputed=True) for entry in suspects])


class StepMatcher:
    """An item's entries. The drive's lock guards it."""

    def __init__(self, recorded: Sequence[TaskEntry] = (), reusable: Sequence[TaskEntry] = ()) -> None:
        """New calls may take over `reusable`, the entries of the item that this one replays."""
        self._executions: dict[str, TaskEntry] = {}
        self._latest: dict[str, TaskEntry] = {}
        self._name_of: dict[str, str] = {}
        self._key_of: dict[str, str] = {}
        self._names: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
        self._reran = False
        self._reusable = {noted(entry, "key"): entry for entry in reusable}
        self._keys = CallKeys([*reusable, *recorded])
        self.llm_steps: set[str] = set()
        self.cost_nanos = 0
        self.unpriced: dict[str, TaskEntry] = {}
        """By execution, those that have not yet paused the item."""
        self.groups: dict[str, dict[str, TaskEntry]] = {}
        """The executions of each `Agent`'s run."""
        self.joins: dict[str, NestedAgentTotals] = collections.defaultdict(NestedAgentTotals)
        self.outgrown: dict[str, int | None] = {}
        """For each joined agent whose budget has paused the item, the item's own budget at that time."""
        for entry in recorded:
            self.add(entry)
        latest = [entry for entry in self._executions.values() if self._latest[entry.label] is entry]
        self.order = FinishOrder(filter(can_serve, latest))
        self.side_effects = SideEffects(latest)
        self._unretried = {name for name, entry in self._latest.items() if self._awaits_retry(entry)}

    @property
    def tasks(self) -> list[TaskEntry]:
        return entries.split(self._executions.values())[0]

    def add(self, entry: TaskEntry) -> None:
        execution = entries.execution_of(entry)
        earlier = self._executions.get(execution)
        entries.add(self._executions, entry)
        entry = self._latest[entry.label] = self._executions[execution]
        self.cost_nanos += entries.nanos_of(entry) - (entries.nanos_of(earlier) if earlier else 0)
        self.unpriced.pop(execution, None)
        if not (entry.cost_priced or noted(entry, "conceded")):
            self.unpriced[execution] = entry
        if entry.kind == "llm":
            self.llm_steps.add(entry.label)
        if group := noted(entry, "group"):
            entries.add(self.groups.setdefault(group, {}), entry)
        for join in noted(entry, "joins") or ():
            self.joins[join].add(entry, earlier)
        self.outgrown.update(noted(entry, "outgrown") or {})
        if key := noted(entry, "key"):
            self._keys.add(entry)
            self._bind(key, entry.label)
            self._names[noted(entry, "scope"), noted(entry, "label")][entry.label] = None

    def match(self, scope: Scope, step: Step, arguments: Arguments, joins: tuple[NestedAgent, ...]) -> Call:
        """Give the call its identity, its number and its record, if it has one."""
        label = step.label
        key, key_notes = self._keys.choose(scope, label, arguments)
        name, concurrent = self._name_of.get(key), scope.in_branch() or bool(scope.open)
        if name is None or name in scope.taken:
            name = self._inherited_name(scope, step, concurrent) or self._new_name(scope, label)
            self._bind(key, name)
        scope.taken.add(name)
        self._unretried.discard(name)
        self._unclaimed(scope, label).pop(name, None)
        call = Call(
            scope=scope,
            label=label,
            name=name,
            key=key,
            key_notes=key_notes,
            joins=joins,
            kind=step.kind,
            inline=step.inline,
            repeatable=step.repeatable,
            arguments=arguments.preview,
            recorded=self._latest.get(name),
            part=step.part,
            concurrent=concurrent,
        )
        self.side_effects.note_call(name, served=can_serve(call.recorded))
        if call.recorded is not None:
            call.attempt = call.recorded.attempt + bool(noted(call.recorded, "objected"))
            if noted(call.recorded, "started"):
                call.execution = entries.execution_of(call.recorded)
            elif not can_serve(call.recorded):
                self._reran = True
            self._reran = self._reran or call.attempt > 1
        elif not self._reran:
            # A call that takes the place of a failed one has had its arguments corrected.
            self._reran = any(name in self._unclaimed(scope, label) for name in self._unretried)
        return call

    def reuse(self, call: Call) -> TaskEntry | None:
        """A copy, to be saved as this item's own, of the entry that the same call left in its source."""
        if call.recorded is not None or (entry := self._reusable.get(call.key)) is None:
            return None
        if noted(entry, "variant") != (call.part and call.part.variant):
            return None
        return dataclasses.replace(
            entry,
            label=call.name,
            completed_at=timestamp(),
            attempt=1,
            cost_usd=None if entry.cost_priced and entry.cost_usd is None else 0.0,
            call=call.notes(awaited=noted(entry, "awaited"), part=noted(entry, "part")),
        )

    def streak(self, limit: int, skipped: Container[str] = ()) -> list[TaskEntry]:
        """The latest entries that are not `ok`, up to so many, newest first. A pause ends a streak."""
        found: list[TaskEntry] = []
        for execution, entry in reversed(self._executions.items()):
            if execution in skipped:
                continue
            if len(found) >= limit or noted(entry, "fenced") or not entry.call:
                break
            aside = noted(entry, "label") == entries.SLEEP or (noted(entry, "group") and entry.kind != "llm")
            if can_serve(entry) and self._latest[entry.label] is entry and not aside:
                if entries.counted_outcome(entry) == "ok":
                    break
                found.append(entry)
        return found

    def fence_off(self, known: Iterable[TaskEntry] = ()) -> list[TaskEntry]:
        """Have a resume run the whole streak again, except steps that have probably had their effect.

        `known` is the part of it that is already fenced off.
        """
        changed = []
        for entry in self.streak(len(self._executions), set(map(entries.execution_of, known))):
            acted = entry.outcome_reason == "empty_none" and entry.kind != "llm"
            spared = acted or noted(entry, "label") == entries.MARK or noted(entry, "unrepeatable")
            changed.append(entries.amend(entry, fenced=True, objected=not spared))
        return changed

    def doubt(self, call: Call, step: Step) -> Mismatch | None:
        """Why this call, which has no answer on record, may repeat a side effect."""
        if call.recorded is None and (step.note or step.part or (call.concurrent and step.repeatable)):
            return None
        others = [] if call.recorded else list(self._unclaimed(call.scope, call.label))
        suspects = [call.recorded] if call.recorded else [self._latest[name] for name in others]
        suspects = [entry for entry in suspects if entry is call.recorded or not noted(entry, "group")]
        if any(noted(entry, "disputed") for entry in suspects):
            self._reran = True
        suspects = [entry for entry in suspects if not noted(entry, "disputed")]
        unknown = [e for e in suspects if noted(e, "started") and noted(e, "unrepeatable")]
        if unknown and (call.recorded or not noted(unknown[0], "concurrent")):
            reason = (
                f"step {unknown[0].label!r} is not repeatable and was cut off, so its outcome is unknown; "
                "check whether it took effect, then release the item to run it again, or discard it"
            )
            return Mismatch(True, reason, [entries.amend(unknown[0], disputed=True)])
        if call.recorded or call.concurrent or step.kind == "llm" or self._reran:
            return None
        suspects = [e for e in suspects if not noted(e, "concurrent") and noted(e, "error") is None]
        if not suspects:
            return None
        return _diverged(call, suspects, "or give the step a key= if the two are the same work")

    def repeat_doubt(self, call: Call) -> Mismatch | None:
        """Why this new call of an unrepeatable step may repeat one that the drive has not met again."""
        suspects = self.side_effects.unmet(call.label)
        remedy = "or cancel the item if the two are the same work; the step is not repeatable"
        return _diverged(call, suspects, remedy) if suspects else None

    def latest_in(self, join: NestedAgent) -> TaskEntry | None:
        recorded = (entry for entry in reversed(self._executions.values()) if not noted(entry, "started"))
        return next((entry for entry in recorded if join.covers(entry)), None)

    def next_call(self, scope: Scope, label: str) -> tuple[str, int]:
        """The numbered label and attempt of the next call with this label."""
        in_branch = scope.in_branch()
        for number in itertools.count(self._lowest_free(scope, label)):
            name = scope.name(label, number)
            entry = self._latest.get(name)
            # Branches arrive in any order, so the next call may be new, and must not get a used key.
            used = entry is not None and can_serve(entry) and (in_branch or noted(entry, "disputed"))
            if name not in scope.taken and not used:
                break
        return name, entry.attempt + bool(noted(entry, "objected")) if entry else 1

    def go_past(self, call: Call, handled: set[str]) -> list[TaskEntry]:
        """A call has followed its scope's failures. `handled` are those whose exception is being handled."""
        failures = call.scope.failures
        changed = self.set_passed(failures, True)
        for name in list(failures):
            if name in handled:
                failures[name] = AfterFailure.HANDLER
            elif call.concurrent:
                failures[name] = AfterFailure.BRANCH
            else:
                del failures[name]
        return changed

    def reopen(self, scope: Scope, blamed: set[str] | None) -> list[TaskEntry]:
        """The scope's code has failed. Have the steps that may be why run again on a resume.

        `blamed` are the steps that its exception came from, or `None` if there is no exception to go by.
        """
        names = set(blamed or ())
        for name, passing in scope.failures.items():
            careful = passing is AfterFailure.HANDLER or noted(self._latest[name], "unrepeatable")
            if blamed is None or not careful:
                names.add(name)
        # A model's reply that its agent could not use was recorded as a result, and must be asked for again.
        unusable = [
            entries.amend(entry, objected=True)
            for name in sorted(names)
            if (entry := self._latest.get(name)) and not noted(entry, "error")
        ]
        for entry in unusable:
            self.add(entry)
        return [*self.set_passed(sorted(names), False), *unusable]

    def supersede(self) -> list[TaskEntry]:
        """The item has completed, so failed and fenced calls that it did not make again no longer count."""
        changed = [entries.amend(self._latest[name], superseded=True) for name in sorted(self._unretried)]
        for entry in changed:
            self.add(entry)
        return changed

    def _awaits_retry(self, entry: TaskEntry) -> bool:
        if noted(entry, "started") or noted(entry, "superseded"):
            return False
        if noted(entry, "fenced") and noted(entry, "label") == entries.MARK:
            return True
        enclosing: TaskEntry | None = entry
        while enclosing is not None and not can_serve(enclosing):
            enclosing = self._latest.get(self._name_of.get(noted(enclosing, "scope"), ""))
        return enclosing is None

    def set_passed(self, names: Iterable[str], passed: bool) -> list[TaskEntry]:
        """Record whether the body went on after these failures. Returns the entries that changed."""
        changed = []
        for name in names:
            entry = self._latest.get(name)
            if entry and noted(entry, "error") and bool(noted(entry, "passed")) != passed:
                changed.append(entries.amend(entry, passed=passed))
                self.add(changed[-1])
        return changed

    def _bind(self, key: str, name: str) -> None:
        if (earlier := self._key_of.get(name)) and self._name_of.get(earlier) == name:
            del self._name_of[earlier]
        self._name_of[key], self._key_of[name] = name, key

    def _unclaimed(self, scope: Scope, label: str) -> dict[str, None]:
        if label not in scope.unclaimed:
            scope.unclaimed[label] = dict(self._names.get((scope.key, label), {}))
        return scope.unclaimed[label]

    def _inherited_name(self, scope: Scope, step: Step, concurrent: bool) -> str | None:
        """The name of a record that a call without an exact match takes over."""
        if step.any_record and not concurrent:
            for name in self._unclaimed(scope, step.label):
                if not noted(self._latest[name], "concurrent"):
                    return name
        if self._unretried and not concurrent:  # A step that is run again may get new arguments.
            for name in self._unclaimed(scope, step.label):
                if name in self._unretried and noted(self._latest[name], "objected"):
                    return name
        # A custom store may drop `call`, which leaves only the numbered label to go by.
        name = scope.name(step.label, self._lowest_free(scope, step.label))
        bare = self._latest.get(name)
        return name if bare and not bare.call and bare.outcome_status != "failed" else None

    def _new_name(self, scope: Scope, label: str) -> str:
        names = (scope.name(label, number) for number in itertools.count(self._lowest_free(scope, label)))
        return next(name for name in names if name not in self._key_of)

    def _lowest_free(self, scope: Scope, label: str) -> int:
        number = scope.numbers.get(label, 1)
        while scope.name(label, number) in scope.taken:
            number += 1
        scope.numbers[label] = number
        return number
