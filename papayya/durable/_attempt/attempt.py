"""One pass of a body over an item: which steps are open, and how the pass ends."""

import asyncio
import contextlib
import dataclasses
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

from papayya._fences import BUDGET, STREAK, UNPRICED, FenceInputs, FenceViolation, find_violation
from papayya._redaction.active_policy import current_policy
from papayya._serialization import values
from papayya._settings import rate_rule, streak_limit
from papayya._util.threads import resolve
from papayya.durable._attempt import fence_inputs
from papayya.durable._attempt.backend import Backend, Ending, Retry
from papayya.durable._attempt.nested_agents import NestedAgent
from papayya.durable._matching.matcher import StepMatcher
from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable._records.failures import Failure
from papayya.durable._steps.step_call import RESERVED_PREFIX, Call, Scope
from papayya.durable._steps.waiter import Waiter
from papayya.durable.item_limits import Limits
from papayya.durable.types import RunCheckpoint, TaskEntry

_UNWIND_SECONDS = 60


class ItemAttempt:
    """Shared by the body's threads and by the host, which may stop it at any time.

    A stopped drive starts no more steps. Once those in flight are recorded it lets go of the item.
    """

    def __init__(
        self,
        checkpoint: RunCheckpoint,
        backend: Backend,
        *,
        limits: Limits | None = None,
        on_worker: bool = False,
    ) -> None:
        self.id = checkpoint.run_id
        self.checkpoint = checkpoint
        """The item's own fields. Its steps are in `history`."""
        self.backend = backend
        self.limits = limits or Limits()
        self.streak_limit = streak_limit(self.limits.pause_after_degraded)
        self.rate_rule = rate_rule()
        self.on_worker = on_worker
        self.has_body = False
        """False for a bare handle, which nothing but its holder will finish."""
        self.policy = current_policy()
        """For what the host shows of the item, since it does not run in the body's context."""
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.history = StepMatcher()
        self.reusable: list[TaskEntry] = []
        """For a replay, set before it opens."""
        self.resuming: list[str] = []
        """For a paused run's state, the ids of the calls that it waits on. Set before it opens."""
        self.root = Scope()
        self.ending: Ending | None = None
        self.stopped: Future[None] = Future()
        self.released: Future[Ending] = Future()
        self.calls: set[Call] = set()
        self.joins: set[NestedAgent] = set()
        """The calls of agents with limits of their own that are under way in this item."""
        self.awaited_code: set[object] = set()
        self.deadlines: list[float] = []
        """When each sleep under way ends."""
        self.tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        """On a worker, the tasks that the body has started."""
        self.earlier_ms = 0
        self._opening: Future[RunCheckpoint] | None = None
        self._opened = False
        self._letting_go = False
        self._stopped_at = math.inf
        self._since = self._asleep_since = time.monotonic()

    async def open(self, waiter: Waiter) -> None:
        """Load or create the item, once."""
        if self._opened:
            return
        with self.lock:
            if self._opening is None:
                if self.ending is not None:
                    raise self.ending.error(self.id)
                self._opening = self.backend.open(self, self.checkpoint)
            opening = self._opening
        try:
            checkpoint = await waiter.result(opening)
        except Exception:
            self._opening = None
            raise
        with self.lock:
            if not self._opened:
                self.history = StepMatcher([*checkpoint.started, *checkpoint.tasks], self.reusable)
                self.checkpoint = dataclasses.replace(checkpoint, tasks=[], started=[])
                self._since = time.monotonic()
                self._opened = True

    @property
    def active_ms(self) -> int:
        """How long the item has run, over all its drives, not counting sleep."""
        until = self._asleep_since if self.deadlines else time.monotonic()
        return self.earlier_ms + round((until - self._since) * 1000)

    @contextlib.contextmanager
    def asleep(self, deadline: float) -> Iterator[None]:
        with self.lock:
            if not self.deadlines:
                self._asleep_since = time.monotonic()
            self.deadlines.append(deadline)
        try:
            yield
        finally:
            with self.lock:
                self.deadlines.remove(deadline)
                if not self.deadlines:
                    self._since += time.monotonic() - self._asleep_since

    def check_duration(self) -> None:
        limit = self.limits.max_duration_seconds
        if limit is not None and self._opened and self.active_ms > limit * 1000:
            self.exceed(TimeoutError, f"The item ran for more than max_duration_seconds={limit:g}.", now=True)
        with self.lock:
            joins = list(self.joins)
        for join in joins:
            limit = join.limits.max_duration_seconds
            if limit is not None and self.active_ms - join.began_ms > limit * 1000:
                message = f"Agent {join.agent!r} ran for more than max_duration_seconds={limit:g}."
                self.exceed(TimeoutError, message, now=True)

    def exceed(self, kind: type[Exception], message: str, *, now: bool = False) -> None:
        """Fail the item in a way that its body cannot swallow."""
        failure = Failure.of(kind(message))
        self.stop(Ending(status="failed", failure=failure, raises=lambda: kind(message)), now=now)

    def fence_inputs(self) -> FenceInputs:
        """The item's own, unless a step is waiting to run in a joined agent that has reached its limits."""
        with self.lock:
            of_joins = (fence_inputs.of_join(self, join) for join in self._joins_about_to_step())
            return next(filter(find_violation, of_joins), None) or fence_inputs.of_item(self)

    def _joins_about_to_step(self) -> set[NestedAgent]:
        return {join for call in self.calls if not call.running for join in call.joins}

    def apply_fences(self, call: Call) -> None:
        """Park the item if a fence has tripped. For a step that no workflow decides on."""
        if not call.label.startswith(RESERVED_PREFIX) and (trip := find_violation(self.fence_inputs())):
            self.park(trip)

    def park(self, trip: FenceViolation) -> None:
        """Stop at a fence, noting what it objected to so that a resume can get past it."""
        with self.lock:
            amended = []
            if trip.fence == STREAK:
                amended = self.history.fence_off()
            elif trip.fence == UNPRICED:
                amended = [entries.amend(entry, conceded=True) for entry in self.history.unpriced.values()]
            elif trip.fence == BUDGET:
                amended = fence_inputs.note_outgrown(self, self._joins_about_to_step())
            finished = self.ending is not None and self.ending.status in ("completed", "failed")
        self.stop(Ending.paused_by(trip, amended), now=finished)

    def refuses(self, scope: Scope) -> bool:
        """Whether a step called from this scope may not run."""
        if self.ending is None:
            return False
        inside_step = scope.call is not None and scope.call.running
        return self._letting_go or not (inside_step and self.ending.lets_steps_finish)

    def enter(self, call: Call) -> None:
        with self.lock:
            if len(call.scope.open) == 1:
                next(iter(call.scope.open)).concurrent = True
            call.scope.open.add(call)
            self.calls.add(call)

    def leave(self, call: Call) -> None:
        with self.lock:
            call.running = False
            call.scope.open.discard(call)
            self.calls.discard(call)
        self._let_go_if_idle()

    async def admit(self, call: Call, retry: Retry | None, waiter: Waiter) -> bool:
        """Wait until the call's next attempt may run. False if it may not."""
        ticket: Future[None] = Future()
        with self.lock:
            call.running, call.permit = False, ticket
            if self.refuses(call.scope):
                return False
        self.backend.admit(call, ticket, retry)
        await waiter.result(ticket)
        with self.lock:
            call.running = not self.refuses(call.scope)
            return call.running

    def save(self, entry: TaskEntry) -> Future[None]:
        if self._letting_go and self.ending is not None:
            raise self.ending.error(self.id)
        saved = self.backend.save(entry, self.active_ms)
        with self.lock:
            # When an enclosing step is retried, it must not find what its last attempt did to this result.
            nested = noted(entry, "scope")
            self.history.add(
                dataclasses.replace(entry, result=values.copy(entry.result)) if nested else entry
            )
        return saved

    def stop(self, ending: Ending, *, now: bool = False) -> bool:
        """Start no more steps. True if this is the drive's ending, False if it already had one.

        A cancellation also interrupts async steps. `now` does too, and waits for no step at all.
        """
        if os.getpid() != self.pid:  # A forked child has no say over its parent's items.
            return False
        with self.lock:
            first = self.ending is None
            self._stopped_at = min(self._stopped_at, time.monotonic())
            # A step that is let finish during a handover may still meet a fence.
            fenced = (
                ending.violation is not None and self.ending is not None and self.ending.status == "released"
            )
            if first or ((fenced or ending.status in ("cancelled", "lost")) and not self._letting_go):
                self.ending = ending
            calls = list(self.calls)
        resolve(self.stopped, None)
        for call in calls:
            if call.permit is not None and (now or self.refuses(call.scope)):
                resolve(call.permit, None)
            if (interrupt := call.interrupt) and (now or ending.status == "cancelled"):
                call.blocked = True
                interrupt()
        self._let_go_if_idle(now=now)
        return first

    def detach(self) -> None:
        """The handle is gone or closed, so nothing will finish the item."""
        message = f"This handle on item {self.id!r} was closed. Open the item again with the same run_id."
        self.stop(Ending(status="released", raises=lambda: RuntimeError(message)))

    async def unwind(self, scope: Scope, waiter: Waiter) -> None:
        """Prepare to raise from a scope of a stopped drive."""
        enclosing = scope.call.lineage if scope.call else []
        for call in enclosing:
            call.blocked = True
        self._let_go_if_idle()
        # Raising early could make a task group cancel the steps in flight beside this one. But the code
        # may hold a lock that some step is waiting for, so the wait is narrow and, in a pause, bounded.
        # A thread has no such siblings.
        patience = math.inf if self.ending and self.ending.status == "released" else _UNWIND_SECONDS
        while waiter.is_async and not self._letting_go and time.monotonic() < self._stopped_at + patience:
            with self.lock:
                busy = self._busy()
            if enclosing and not any(enclosing[-1] in call.lineage for call in busy):
                break
            await waiter.sleep(0.05, unless=self.released)
        if self._letting_go:
            await waiter.result(self.released)

    async def halt(self, scope: Scope, waiter: Waiter) -> NoReturn:
        """Raise the exception that tells the body why the drive has stopped."""
        await self.unwind(scope, waiter)
        assert self.ending is not None
        raise self.ending.error(self.id)

    def _busy(self) -> list[Call]:
        return [call for call in self.calls if call.running and not call.blocked]

    def _let_go_if_idle(self, *, now: bool = False) -> None:
        with self.lock:
            if self.ending is None or self._letting_go:
                return
            if not now and self._busy():
                return
            self._letting_go = True
            ending, opening = self.ending, self._opening
            ending = dataclasses.replace(ending, amended=self._amendments(ending))
        if opening is None:
            self.released.set_result(ending)
        else:
            opening.add_done_callback(lambda opened: self._close(ending, opened))

    def _amendments(self, ending: Ending) -> list[TaskEntry]:
        """What the ending changes in the item's entries, now that no step is running."""
        amended = list(ending.amended)
        for entry in amended:
            self.history.add(entry)
        if ending.status == "completed" or (self.has_body and ending.status != "failed"):
            # The body got over these, or had no chance to show whether it does; then the next drive will.
            amended += self.history.set_passed(self.root.failures, True)
        if (
            ending.violation and ending.violation.fence == STREAK
        ):  # Steps that were in flight may have added to it.
            amended += self.history.fence_off(known=ending.amended)
        return amended

    def _close(self, ending: Ending, opened: Future[RunCheckpoint]) -> None:
        if opened.exception() is not None:
            self.released.set_result(ending)
            return
        try:
            self.backend.close(ending, self.active_ms).add_done_callback(self._closed)
        except Exception as error:  # A store's failure goes to whoever is finishing the item.
            self.released.set_exception(error)

    def _closed(self, closed: Future[Ending]) -> None:
        if error := closed.exception():
            self.released.set_exception(error)
        else:
            self.ending = closed.result()
            self.released.set_result(self.ending)
