"""Matches the calls of an attempt to the steps that earlier attempts recorded.

A call has a *key*, which is a digest of its label and arguments, and a *name*, which is its numbered label,
such as `fetch#2`. The key finds the record. The name is what people see, and it stays with the key.
"""

import collections
import dataclasses
import sys
import threading
import uuid
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from papayya._statuses import Outcome
from papayya._util.clock import timestamp
from papayya.durable._attempt.backend import Ending
from papayya.durable._matching import mismatch_check
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._matching.call_keys import CallKeys
from papayya.durable._matching.finish_order import FinishOrder
from papayya.durable._matching.side_effects import SideEffects
from papayya.durable._records import entries, failures
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.step_log import StepLog
from papayya.durable._steps.step_call import AfterFailure, Call, Scope, Step
from papayya.durable._steps.waiter import Waiter
from papayya.durable.item_limits import NestedAgent
from papayya.durable.types import TaskEntry

_REUSED_NOTES = ("awaited", "part", "requests", "captured", "raw_reply", "error", "passed")


class Match(NamedTuple):
    """What to do with a call: serve it a record, refuse it, or else run it."""

    call: Call
    amended: list[TaskEntry]
    """Entries to save first."""
    served: TaskEntry | None = None
    refusal: Ending | None = None
    """The ending to stop the attempt with, if the call may not run."""


class StepMatcher:
    """Gives each call its key, name and record, and decides which recorded steps must run again.

    `reopen` and `next_idempotency_key` take the attempt's lock. For the other methods the caller holds it.
    """

    def __init__(
        self,
        lock: threading.RLock,
        log: StepLog,
        recorded: Sequence[TaskEntry] = (),
        reusable: Sequence[TaskEntry] = (),
    ) -> None:
        """Add `recorded` to the log. New calls may take over `reusable`, the entries of a replay's source."""
        self._lock, self._log, self._latest = lock, log, log.latest
        self._name_of: dict[str, str] = {}
        self._key_of: dict[str, str] = {}
        self._names: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
        """The recorded names, in order, by scope and label."""
        self._has_rerun = False
        """A recorded step has run again, so later calls are expected to get other arguments."""
        self._reusable = {call_notes(entry).key: entry for entry in reusable}
        self._keys = CallKeys([*reusable, *recorded])
        for entry in recorded:
            self.add(entry)
        latest = [entry for entry in log.newest_first() if self._latest[entry.label] is entry][::-1]
        self.order = FinishOrder(filter(entries.can_serve, latest))
        self.side_effects = SideEffects(lock, latest)
        self._due_to_rerun = {entry.label for entry in latest if self._is_due_to_rerun(entry)}
        """The names of the failed and rejected calls that this attempt has not yet made again."""

    def add(self, entry: TaskEntry) -> None:
        """Add an entry to the log, and let later calls find it."""
        entry = self._log.add(entry)
        notes = call_notes(entry)
        if notes.key:
            self._keys.add(notes)
            self._bind(notes.key, entry.label)
            self._names[notes.scope, notes.label][entry.label] = None

    def match(
        self,
        scope: Scope,
        step: Step,
        arguments: Arguments,
        agents: tuple[NestedAgent, ...],
        waiter: Waiter,
    ) -> Match:
        """Identify a call, and find the record that serves it or the reason that it may not run."""
        key, key_notes = self._keys.choose(scope, step.label, arguments)
        concurrent = scope.in_branch() or bool(scope.open)
        name = self._claim_name(scope, step, key, concurrent)
        recorded = self._latest.get(name)
        was_cut_off = recorded is not None and call_notes(recorded).started
        call = Call(
            scope=scope,
            label=step.label,
            name=name,
            key=key,
            key_notes=key_notes,
            nested_agents=agents,
            kind=step.kind,
            inline=step.inline,
            repeatable=step.repeatable,
            arguments=arguments.preview,
            recorded=recorded,
            part=step.part,
            execution=entries.execution_of(recorded) if recorded and was_cut_off else uuid.uuid4().hex,
            generation=_next_generation(recorded),
            made_at=self.order.seconds,
            blocking=not waiter.is_async,
            blocks_loop=waiter.blocks_loop,
            thread=waiter.thread,
            concurrent=concurrent,
        )
        is_served = entries.can_serve(recorded)
        self.side_effects.note_call(name, served=is_served)
        if recorded is not None:
            self._has_rerun |= call.generation > 1 or not (is_served or was_cut_off)
        elif not self._has_rerun:
            # A call that takes the place of a failed one has had its arguments corrected.
            self._has_rerun = any(each in self._unclaimed(scope, step.label) for each in self._due_to_rerun)
        amended = self._go_past_failures(call, arguments.item_id)
        if is_served:
            return Match(call, amended, served=recorded)
        if recorded is None and (reused := self._reuse(call)):
            return Match(call, [*amended, reused], served=reused)
        return Match(call, amended, refusal=self._refusal(call, step))

    def next_idempotency_key(self, scope: Scope, label: str) -> str:
        """The idempotency key of the next call with this label, without the item's id in front."""
        with self._lock:
            scope.keyed_labels.add(scope.name(label, 1))
            in_branch = scope.in_branch()
            for name in scope.free_names(label):
                entry = self._latest.get(name)
                # Branches arrive in any order, so the next call may be new, and must not get a used key.
                if not (entry and entries.can_serve(entry) and (in_branch or call_notes(entry).disputed)):
                    break
            return f"{name}:{_next_generation(entry)}"

    def reopen(self, scope: Scope, blamed: set[str] | None) -> list[TaskEntry]:
        """After the scope's code has failed, have the steps that may be the cause run again on a resume.

        `blamed` names the steps that the exception came from, and is `None` if there is no exception.
        Returns the entries that changed.
        """
        with self._lock:
            names = set(blamed or ())
            for name, after in scope.failures.items():
                needs_blame = after is AfterFailure.HANDLER or call_notes(self._latest[name]).unrepeatable
                if blamed is None or not needs_blame:
                    names.add(name)
            # A model's reply that its agent could not use was recorded as a result, and not as a failure.
            recorded = sorted(names & self._latest.keys())
            results = [name for name in recorded if not call_notes(self._latest[name]).error]
            rejected = self._amend(results, CallNotes(objected=True))
            return [*self.set_passed(sorted(names), False), *rejected]

    def make_good(self, names: Iterable[str]) -> list[TaskEntry]:
        """Stop counting the outcomes of LLM steps whose question has been answered since."""
        return self._amend([name for name in names if name in self._log.setbacks], CallNotes(superseded=True))

    def supersede(self) -> list[TaskEntry]:
        """When the item completes, stop counting the failed and rejected calls that it did not make again."""
        return self._amend(sorted(self._due_to_rerun), CallNotes(superseded=True))

    def set_passed(self, names: Iterable[str], passed: bool) -> list[TaskEntry]:
        """Record whether the body went on after these steps failed. Returns the entries that changed."""
        notes = {name: call_notes(self._latest[name]) for name in names if name in self._latest}
        changed = [name for name, each in notes.items() if each.error and each.passed != passed]
        return self._amend(changed, CallNotes(passed=passed))

    def _amend(self, names: Iterable[str], changes: CallNotes) -> list[TaskEntry]:
        amended = [entries.amend(self._latest[name], changes) for name in names]
        for entry in amended:
            self.add(entry)
        return amended

    def _go_past_failures(self, call: Call, item_id: str) -> list[TaskEntry]:
        """Record that the scope's code has gone on to this call after its earlier steps failed."""
        if not (failed := call.scope.failures):
            return []
        being_handled = failures.blamed_steps(sys.exception(), item_id)
        amended = self.set_passed(failed, True)
        for name in list(failed):
            if name in being_handled:
                failed[name] = AfterFailure.HANDLER
            elif call.concurrent:
                failed[name] = AfterFailure.BRANCH
            else:
                del failed[name]
        return amended

    def _reuse(self, call: Call) -> TaskEntry | None:
        """For a replay, a free copy of the entry that the same call left in the item that is replayed."""
        if (entry := self._reusable.get(call.key)) is None:
            return None
        notes = call_notes(entry)
        if notes.variant != (call.part and call.part.variant):
            return None
        return dataclasses.replace(
            entry,
            label=call.name,
            completed_at=timestamp(),
            attempt=1,
            cost_usd=None if entry.cost_priced and entry.cost_usd is None else 0.0,
            call=call.notes(CallNotes.view({name: getattr(notes, name) for name in _REUSED_NOTES})),
        )

    def _refusal(self, call: Call, step: Step) -> Ending | None:
        """The ending for a call that no record serves, if running it might repeat a side effect."""
        if call.recorded is not None:
            suspects = [call.recorded]
        elif step.internal or step.part or (call.concurrent and step.repeatable):
            return None
        else:  # The call may be a recorded one of the same label, whose arguments have changed.
            unclaimed = (self._latest[name] for name in self._unclaimed(call.scope, call.label))
            suspects = [entry for entry in unclaimed if not call_notes(entry).group]
        self._has_rerun |= any(call_notes(entry).disputed for entry in suspects)
        candidates = [(entry, notes) for entry in suspects if not (notes := call_notes(entry)).disputed]
        cut_off = [entry for entry, notes in candidates if notes.started and notes.unrepeatable]
        if cut_off and (call.recorded or not call_notes(cut_off[0]).concurrent):
            return mismatch_check.unknown_outcome(cut_off[0])
        if call.recorded or call.concurrent or step.kind == "llm" or self._has_rerun:
            return None
        sequential = [entry for entry, notes in candidates if not notes.concurrent and notes.error is None]
        remedy = "or give the step a key= if the two are the same work"
        return mismatch_check.diverged(call, sequential, remedy) if sequential else None

    def _is_due_to_rerun(self, entry: TaskEntry) -> bool:
        notes = call_notes(entry)
        if notes.started or notes.superseded:
            return False
        if notes.fenced and notes.label == entries.MARK:
            return True
        # A step inside one that is served from its record is never reached.
        enclosing: TaskEntry | None = entry
        while enclosing is not None and not entries.can_serve(enclosing):
            enclosing = self._latest.get(self._name_of.get(call_notes(enclosing).scope, ""))
        return enclosing is None

    def _claim_name(self, scope: Scope, step: Step, key: str, concurrent: bool) -> str:
        """The name that the key is bound to, else that of a record to take over, else a new one."""
        name = self._name_of.get(key)
        if name is None or name in scope.taken:
            name = self._inherited_name(scope, step, concurrent) or next(
                each for each in scope.free_names(step.label) if each not in self._key_of
            )
            self._bind(key, name)
        scope.taken.add(name)
        self._due_to_rerun.discard(name)
        self._unclaimed(scope, step.label).pop(name, None)
        return name

    def _inherited_name(self, scope: Scope, step: Step, concurrent: bool) -> str | None:
        """The name of a record that a call takes over although its key differs."""
        if step.any_record and not concurrent:
            for name in self._unclaimed(scope, step.label):
                if not call_notes(self._latest[name]).concurrent:
                    return name
        if self._due_to_rerun and not concurrent:  # A step that is run again may get new arguments.
            for name in self._unclaimed(scope, step.label):
                if name in self._due_to_rerun and call_notes(self._latest[name]).objected:
                    return name
        # A custom store may drop `call`, which leaves only the name to go by.
        name = next(scope.free_names(step.label))
        bare = self._latest.get(name)
        return name if bare and not bare.call and bare.outcome_status != Outcome.FAILED else None

    def _bind(self, key: str, name: str) -> None:
        if (earlier := self._key_of.get(name)) and self._name_of.get(earlier) == name:
            del self._name_of[earlier]
        self._name_of[key], self._key_of[name] = name, key

    def _unclaimed(self, scope: Scope, label: str) -> dict[str, None]:
        """The names of the scope's records with this label that no call has claimed, as an ordered set."""
        if label not in scope.unclaimed:
            scope.unclaimed[label] = dict(self._names.get((scope.key, label), {}))
        return scope.unclaimed[label]


def _next_generation(recorded: TaskEntry | None) -> int:
    """The `TaskEntry.attempt` of a call's next execution. It rises only if the last result was rejected."""
    return recorded.attempt + call_notes(recorded).objected if recorded else 1
