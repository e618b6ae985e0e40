"""One attempt at an item: one pass of its body, from claiming the item to releasing it."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from papayya._fences import Fence, FenceInputs, FenceViolation, find_violation
from papayya._ledger.rows.reply_rows import ReplyRow
from papayya._redaction.active_policy import current_policy
from papayya._serialization import values
from papayya._settings import rate_rule
from papayya._statuses import ItemStatus
from papayya._util.clock import timestamp
from papayya._util.threads import done, running_loop
from papayya.durable._attempt.active_clock import ActiveClock
from papayya.durable._attempt.attempt_batches import AttemptBatches
from papayya.durable._attempt.attempt_fences import AttemptFences
from papayya.durable._attempt.backend import AttemptStatus, Backend, Ending, OpenedItem
from papayya.durable._attempt.open_calls import OpenCalls
from papayya.durable._attempt.open_waits import OpenWaits
from papayya.durable._matching.call_arguments import Arguments
from papayya.durable._matching.finish_order import FinishOrder
from papayya.durable._matching.matcher import Match, StepMatcher
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.step_log import StepLog
from papayya.durable._records.transcript import Transcript
from papayya.durable._steps.step_call import RESERVED_PREFIX, AfterFailure, Call, Scope, Step
from papayya.durable._steps.waiter import Waiter
from papayya.durable.item_limits import Limits
from papayya.durable.types import RunCheckpoint, TaskEntry


class ItemAttempt:
    """The state that the body's threads share with the host, which may stop the attempt at any time.

    The work is divided among six parts, which share one lock:

    - `records` holds the item's entries.
    - `matcher` finds the entry that belongs to each call.
    - `calls` tracks the calls under way, and stops them.
    - `waits` tracks what the body is waiting for.
    - `_fences` applies the item's limits.
    - `clock` measures how long the item has run.

    Only the `durable` package uses `calls`, `matcher` and `root`.
    """

    def __init__(
        self,
        checkpoint: RunCheckpoint,
        opener: Callable[["ItemAttempt"], Future[OpenedItem]],
        *,
        limits: Limits | None = None,
        on_worker: bool = False,
        resuming: Sequence[str] = (),
    ) -> None:
        self.id = checkpoint.run_id
        self.checkpoint = checkpoint
        """The item to create, and after `open` the item as it is stored. Its steps are in `records`."""
        self.on_worker = on_worker
        self.is_row = False
        """Whether the item is one of a run's many, so that it waits for a provider as long as it takes."""
        self.may_return: Callable[[], bool] | None = None
        """It is set if the caller will open the item again after it parks. It says if other rows wait."""
        self.batches: AttemptBatches | None = None
        """It is set before the item is open, if its run has ever asked for providers' batches."""
        self.takes_replies = False
        """Whether earlier items may have replies for its requests. It is set before the item is open."""
        self.resuming = resuming
        """When a paused `Agent` run is resumed from its state, the ids of the tool calls that it waits on."""
        self.policy = current_policy()
        """The body's redaction policy, for the host, which does not run in the body's context."""
        self.rate_rule = rate_rule()
        self.pid = os.getpid()
        self.root = Scope()
        self._lock = lock = threading.RLock()
        self.records = StepLog(lock)
        self.matcher = StepMatcher(lock, self.records)
        self.calls = OpenCalls(self.id, lock, finalize=self._with_amendments, release=self._release)
        self.waits = OpenWaits(lock)
        self.clock = ActiveClock(lock)
        self._fences = AttemptFences(limits or Limits(), lock, self.records, self.clock, self.calls)
        self.released = self.calls.released
        """Resolved with the ending once it is stored, and the item is no longer this attempt's."""
        self.lend_slot: Callable[[], AbstractContextManager[None]] | None = None
        """On a worker, lets another item have this one's slot until the block ends."""
        self.transcript = Transcript()
        self.refused_request: Exception | None = None
        """What a model request raised because the attempt had stopped. Libraries wrap such an exception."""
        self._opener = opener
        self._opening: Future[OpenedItem] | None = None
        self._opened: OpenedItem | None = None
        self._has_body = on_worker
        waits = self.waits  # The callback must not refer to the attempt.
        self.calls.stopped.add_done_callback(lambda _: waits.wake())
        self.released.add_done_callback(lambda _: waits.wake())

    # Opening

    async def open(self, waiter: Waiter) -> None:
        """Load or create the item. Later calls do nothing, unless this one fails."""
        if self._opened:
            return
        with self._lock:
            if self._opening is None:
                if self.ending is not None:
                    raise self.ending.error(self.id)
                self._opening = self._opener(self)
            opening = self._opening
        try:
            opened = await waiter.result(opening)
        except Exception:
            self._opening = None
            raise
        with self._lock:
            if not self._opened:
                recorded = _oldest_first(opened.checkpoint)
                self.matcher = StepMatcher(self._lock, self.records, recorded, opened.reusable)
                self.transcript = Transcript(recorded)
                if self.batches is not None:
                    self.batches.note_receipts(recorded)
                self.checkpoint = dataclasses.replace(opened.checkpoint, tasks=[], started=[])
                self.clock.start(opened.earlier_ms)
                self._opened = opened

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    @property
    def backend(self) -> Backend:
        """The backend. It exists only once the item is open."""
        assert self._opened is not None
        return self._opened.backend

    @property
    def run_id(self) -> str:
        return self.checkpoint.invocation_id or self.id

    @property
    def reusable(self) -> Sequence[TaskEntry]:
        """The entries that it may take over, from the item that it replays or from a sample's."""
        return self._opened.reusable if self._opened else ()

    # What the body is doing

    def begin_body(self) -> None:
        """Note that a body runs in this attempt, and will end it. A bare handle's holder may never do so."""
        self._has_body = True

    @property
    def has_open_calls(self) -> bool:
        return bool(self.calls.snapshot())

    @property
    def is_in_use(self) -> bool:
        """Whether a body or a step is at work, so that a new handle may not replace this attempt."""
        return self.ending is None and (self._has_body or self.has_open_calls)

    def has_async_step_on(self, thread: int | None) -> bool:
        """Whether an async step is running on the event loop of the thread with this id."""
        return any(call.interrupt and call.thread == thread for call in self.calls.snapshot())

    def in_branch(self, scope: Scope) -> bool:
        """Whether the running task or thread is another than the one that entered the scope."""
        with self._lock:
            return scope.in_branch()

    # Calls and their records

    def number_call(self, scope: Scope, label: str, fingerprint: str) -> int:
        """Number the calls from a scope that have the same label and fingerprint, counting from 1."""
        with self._lock:
            return scope.next_number(label, fingerprint)

    def begin_call(self, scope: Scope, step: Step, arguments: Arguments, waiter: Waiter) -> Match:
        """Match a call to its record. If no record serves it, the call is open until `calls.leave`."""
        with self._lock:
            self.waits.activity += 1
            if self.on_worker and (loop := running_loop()):
                self.waits.loops.add(loop)
            agents = self._fences.enclosing_agents()
            match = self.matcher.match(scope, step, arguments, agents, waiter)
            if self.checkpoint.item_id is None:
                self.checkpoint.item_id = step.item_id
            if match.served is None:
                if match.refusal is None and step.kind == "llm":
                    match = match._replace(refusal=self._fences.count_llm_call(match.call))
                self.calls.enter(match.call)
        return match

    def save(self, entry: TaskEntry, replies: Sequence[ReplyRow] = ()) -> Future[None]:
        """Commit an entry. Raises the ending's exception if the item is already being released."""
        self.calls.raise_if_releasing()
        saved = self.backend.save(entry, self.clock.item_ms, replies)
        with self._lock:
            # The enclosing step may change this result in place. If it is retried, it must get the original.
            if call_notes(entry).scope:
                entry = dataclasses.replace(entry, result=values.copy(entry.result))
            self.matcher.add(entry)
        return saved

    def adopt(self, entry: TaskEntry) -> None:
        """Add an entry that another process has committed for the item."""
        with self._lock:
            self.matcher.add(entry)

    def save_unless_releasing(self, entry: TaskEntry) -> Future[None]:
        """Commit an entry, unless it is too late for that."""
        with self._lock:
            return done(None) if self.calls.is_releasing else self.save(entry)

    def make_good(self, names: Iterable[str]) -> list[TaskEntry]:
        """See `StepMatcher.make_good`. The entries that it returns must be saved."""
        with self._lock:
            return [] if self.calls.is_releasing else self.matcher.make_good(names)

    async def save_amended(self, amended: list[TaskEntry], waiter: Waiter) -> None:
        """Commit entries that have changed, one after another."""
        for entry in amended:
            with self._lock:  # Otherwise the write could land after the ending, and undo what that amended.
                saved = self.save(entry)
            await waiter.result(saved)

    def save_start(self, call: Call) -> Future[None]:
        """Commit that a call has started, so that its number and idempotency key survive a crash."""
        with self._lock:
            if call.start_saved is None:
                call.start_saved = self.save(self.start_entry(call))
            return call.start_saved

    def start_entry(self, call: Call) -> TaskEntry:
        notes = call.notes(CallNotes(started=True, retried=call.retried))
        return TaskEntry(call.name, None, 0, timestamp(), kind=call.kind, attempt=call.generation, call=notes)

    def keep_failures(self, scope: Scope, names: Iterable[str]) -> None:
        """Have the steps with these numbered labels run again on a resume, if the scope's code now fails."""
        with self._lock:
            for name in names:
                scope.failures.setdefault(name, AfterFailure.NOTHING)

    def note_agent_run(self, group: str) -> None:
        """Note that the body has reached an `Agent` run, which will find all of its own records."""
        self.matcher.side_effects.note_run(group)

    @property
    def finish_order(self) -> FinishOrder:
        return self.matcher.order

    # Limits

    @property
    def limits(self) -> Limits:
        return self._fences.limits

    def override_limits(self, **changes: Any) -> None:
        """Replace some fields of `limits` for the rest of the attempt."""
        self._fences.limits = dataclasses.replace(self.limits, **changes)

    def nested_agent(self, id: str, name: str, limits: Limits) -> AbstractContextManager[None]:
        """Hold the steps in this block to an agent's limits as well. `id` must be the same on a resume."""
        return self._fences.nested_agent(id, name, limits)

    def check_duration(self) -> None:
        """Fail the item if it, or a nested agent, has run for longer than its `max_duration_seconds`."""
        self._fences.check_duration()

    def count_children(self, nanos: int) -> None:
        """Note what the item's descendants have cost so far, which counts towards its budget."""
        with self._lock:
            self._fences.child_nanos = max(self._fences.child_nanos, nanos)

    def count_map(self, run_id: str, nanos: int) -> None:
        """Count what a call of `map` has cost towards the budgets of the agents that enclose it."""
        self._fences.count_map(run_id, nanos)

    def room_of_agents(self, run_id: str) -> int | None:
        """The least that an enclosing agent's budget leaves for a call of `map`, if any has a budget."""
        return self._fences.room_of_agents(run_id)

    def fence_inputs(self) -> FenceInputs:
        """The item's fence inputs or, if a step waits in a nested agent that is at a limit, that agent's."""
        return self._fences.inputs()

    def apply_fences(self, call: Call) -> None:
        """Park the item if a fence forbids this call. It is for steps that no workflow decides on."""
        if not call.label.startswith(RESERVED_PREFIX) and (violation := find_violation(self.fence_inputs())):
            self.park(violation)

    def spending_violation(self, call: Call) -> FenceViolation | None:
        """The budget, of the item or of an agent around this running call, that forbids another request."""
        return self._fences.spending_violation(call)

    def park(self, violation: FenceViolation, *, during: Call | None = None) -> None:
        """Pause the item at a fence, and amend the entries to blame so that a resume can get past it.

        `during` is the running call whose request was refused, if it is not a step that was.
        """
        self._fences.park(violation, during)

    # Stopping

    @property
    def ending(self) -> Ending | None:
        """How the attempt ends, or `None` while it has not been stopped."""
        return self.calls.ending

    def stop(self, ending: Ending, *, now: bool = False) -> bool:
        """Start no more steps, and release the item once the steps in flight are recorded.

        A cancellation also interrupts async steps. So does `now`, which waits for no step at all.
        Returns `False` if the attempt had already been stopped.
        """
        return self.calls.stop(ending, now=now)

    def detach(self) -> None:
        """Release the item because its handle was closed or collected, so nothing will finish it."""
        message = f"This handle on item {self.id!r} was closed. Open the item again with the same run_id."
        self.stop(Ending(status=AttemptStatus.RELEASED, raises=lambda: RuntimeError(message)))

    async def unwind(self, scope: Scope, waiter: Waiter) -> None:
        """After a stop, wait until code in this scope can raise without cutting off other steps."""
        await self.calls.unwind(scope, waiter)

    async def raise_if_stopped(self, scope: Scope, waiter: Waiter) -> None:
        """Unwind and raise the ending's exception, if no more steps may run in this scope."""
        if self.calls.refuses(scope):
            await self.calls.halt(scope, waiter)

    def amend_unless_stopped(self, amend: Callable[[], list[TaskEntry]]) -> list[TaskEntry]:
        """Amend entries for an ending to come. If the attempt already has an ending, nothing changes."""
        with self._lock:
            return [] if self.ending else amend()

    def _with_amendments(self, ending: Ending) -> Ending:
        """The ending with every change that it makes to the entries, now that no step is running."""
        amended = list(ending.amended)
        for entry in amended:
            self.matcher.add(entry)
        if ending.status == ItemStatus.COMPLETED or (self._has_body and ending.status != ItemStatus.FAILED):
            # Either the body recovered from these failures, or it was stopped and the next attempt finds out.
            amended += self.matcher.set_passed(self.root.failures, True)
        # Steps that were in flight may have made the streak longer.
        if ending.violation and ending.violation.fence == Fence.STREAK:
            amended += self._fences.reject_streak(already_rejected=ending.amended)
        return dataclasses.replace(ending, amended=amended)

    def _release(self, ending: Ending) -> None:
        """Have the backend store the ending. If the item is still being opened, that finishes first."""

        def close(opening: Future[OpenedItem]) -> None:
            if opening.exception() is not None:
                self.released.set_result(ending)
                return
            opened = opening.result()
            try:
                stored = opened.backend.close(ending, opened.earlier_ms + self.clock.attempt_ms)
                stored.add_done_callback(self.calls.finish_release)
            except Exception as error:  # A store's failure goes to whoever is finishing the item.
                self.released.set_exception(error)

        if (opening := self._opening) is None:
            self.released.set_result(ending)
        else:
            opening.add_done_callback(close)


def _oldest_first(checkpoint: RunCheckpoint) -> list[TaskEntry]:
    """The item's entries. A step that ended and then started again has its start after its end."""
    ended = {entry.label for entry in checkpoint.tasks}
    first_runs = [entry for entry in checkpoint.started if entry.label not in ended]
    return [*first_runs, *checkpoint.tasks, *(entry for entry in checkpoint.started if entry.label in ended)]


Opener = Callable[[ItemAttempt], Future[OpenedItem]]
"""Claims the attempt's item, creating it from `attempt.checkpoint` if it is new, and builds its backend."""
