"""Holds an attempt to the limits of its item, and to those of the agents that are called inside it.

The rules themselves are in `papayya._fences`. This module computes their inputs from the item's entries,
and stops the attempt when a limit is reached.
"""

import contextlib
import contextvars
import dataclasses
import itertools
import threading
from collections.abc import Iterable, Iterator

from papayya._fences import Fence, FenceInputs, FenceViolation, find_violation, unpriced_reason
from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import shorten
from papayya._settings import streak_limit
from papayya._statuses import Outcome
from papayya.durable._attempt.active_clock import ActiveClock
from papayya.durable._attempt.backend import Ending
from papayya.durable._attempt.open_calls import OpenCalls
from papayya.durable._outcomes.inspectors import EMPTY_NONE
from papayya.durable._records import entries
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.step_log import StepLog
from papayya.durable._steps.step_call import Call
from papayya.durable.item_limits import Limits, NestedAgent
from papayya.durable.types import TaskEntry
from papayya.errors import StepLimitExceeded

_enclosing_agents: contextvars.ContextVar[tuple[NestedAgent, ...]] = contextvars.ContextVar(
    "papayya_nested_agents", default=()
)


class AttemptFences:
    """The budget, streak, step count and duration limits of one attempt."""

    def __init__(
        self, limits: Limits, lock: threading.RLock, log: StepLog, clock: ActiveClock, calls: OpenCalls
    ) -> None:
        self.limits = limits
        self._lock, self._log, self._clock, self._calls = lock, log, clock, calls
        self._policy = current_policy()
        self._streak_limit = streak_limit(limits.pause_after_degraded)
        self._running_agents: set[NestedAgent] = set()
        self.child_nanos = 0

    def count_map(self, run_id: str, nanos: int) -> None:
        with self._lock:
            for agent in self.enclosing_agents():
                self._log.totals[agent.id].maps[run_id] = nanos

    def room_of_agents(self, run_id: str) -> int | None:
        rooms = []
        with self._lock:
            for agent in self.enclosing_agents():
                if (inputs := self._inputs_of(agent)).budget_nanos is not None:
                    others = inputs.cost_nanos - self._log.totals[agent.id].maps.get(run_id, 0)
                    rooms.append(inputs.budget_nanos - others)
        return min(rooms, default=None)

    def enclosing_agents(self) -> tuple[NestedAgent, ...]:
        """The nested agents of this attempt that the running code is inside, outermost first."""
        return tuple(agent for agent in _enclosing_agents.get() if agent.owner is self)

    @contextlib.contextmanager
    def nested_agent(self, id: str, name: str, limits: Limits) -> Iterator[None]:
        """See `ItemAttempt.nested_agent`."""
        if limits == Limits():
            yield
            return
        agent = NestedAgent(id=id, name=name, limits=limits, owner=self, began_ms=self._clock.item_ms)
        token = _enclosing_agents.set((*_enclosing_agents.get(), agent))
        with self._lock:
            self._running_agents.add(agent)
        try:
            yield
            self.check_duration()
        finally:
            with self._lock:
                self._running_agents.discard(agent)
            with contextlib.suppress(ValueError):  # An abandoned coroutine is closed in another context.
                _enclosing_agents.reset(token)

    def check_duration(self) -> None:
        """See `ItemAttempt.check_duration`."""
        with self._lock:
            agents = [(f"Agent {each.name!r}", each.limits, each.began_ms) for each in self._running_agents]
        for who, limits, began_ms in [("The item", self.limits, 0), *agents]:
            limit = limits.max_duration_seconds
            if limit is not None and self._clock.item_ms - began_ms > limit * 1000:
                message = f"{who} ran for more than max_duration_seconds={limit:g}."
                self._calls.stop(Ending.over_limit(TimeoutError, message), now=True)

    def count_llm_call(self, call: Call) -> Ending | None:
        """Count a new model call. Returns an ending if that exceeds `max_steps`. The lock must be held."""
        agents = [(f" of agent {each.name!r}", each.limits, each.id) for each in call.nested_agents]
        for whose, limits, id in [("", self.limits, None), *agents]:
            made = self._log.totals[id].llm_steps
            made.add(call.name)
            if (limit := limits.max_steps) is not None and len(made) > limit:
                message = f"Step {call.name!r} would be more LLM calls than max_steps={limit}{whose} allows."
                return Ending.over_limit(StepLimitExceeded, message)
        return None

    def inputs(self) -> FenceInputs:
        """See `ItemAttempt.fence_inputs`."""
        with self._lock:
            for agent in self._agents_about_to_step():
                if find_violation(inputs := self._inputs_of(agent)):
                    return inputs
            return self._inputs_of(None)

    def spending_violation(self, call: Call) -> FenceViolation | None:
        """See `ItemAttempt.spending_violation`."""
        with self._lock:
            inputs = (self._inputs_of(agent) for agent in (*call.nested_agents, None))
            found = (find_violation(dataclasses.replace(each, streak_limit=0)) for each in inputs)
            return next(filter(None, found), None)

    def park(self, violation: FenceViolation, during: Call | None) -> None:
        """See `ItemAttempt.park`."""
        with self._lock:
            amended = []
            if violation.fence == Fence.STREAK:
                amended = self.reject_streak()
            elif violation.fence == Fence.UNPRICED:
                conceded = CallNotes(conceded=True)
                amended = [entries.amend(entry, conceded) for entry in self._log.unpriced.values()]
            elif violation.fence == Fence.BUDGET:
                amended = self._note_spent_agents(during)
            has_finished = self._calls.ending is not None and self._calls.ending.is_final
        self._calls.stop(Ending.paused_by(violation, amended), now=has_finished)

    def reject_streak(self, already_rejected: Iterable[TaskEntry] = ()) -> list[TaskEntry]:
        """Amend the streak's entries so that a resume runs them again. The lock must be held.

        Marks, unrepeatable steps and steps that only returned `None` have probably had their effect,
        so they are not run again.
        """
        amended = []
        for entry in self._streak(skipped=set(map(entries.execution_of, already_rejected))):
            notes = call_notes(entry)
            has_acted = entry.outcome_reason == EMPTY_NONE and entry.kind != "llm"
            is_kept = has_acted or notes.label == entries.MARK or notes.unrepeatable
            amended.append(entries.amend(entry, CallNotes(fenced=True, objected=not is_kept)))
        return amended

    def _streak(self, skipped: set[str]) -> Iterator[TaskEntry]:
        """The entries since the last `ok` step or the last pause, newest first."""
        for entry in self._log.newest_first():
            if skipped and entries.execution_of(entry) in skipped:
                continue
            notes = call_notes(entry)
            if notes.fenced or not entry.call:
                return
            # Waits, and an agent's steps other than its model calls, neither extend nor end a streak.
            is_in_agent = notes.group or notes.as_tool
            is_neutral = notes.label in (entries.SLEEP, entries.WAIT, entries.MAP) or (
                is_in_agent and entry.kind != "llm"
            )
            if entries.can_serve(entry) and self._log.latest[entry.label] is entry and not is_neutral:
                if entries.counted_outcome(entry) == Outcome.OK:
                    return
                yield entry

    def _agents_about_to_step(self) -> set[NestedAgent]:
        return {agent for call in self._calls.snapshot() if not call.running for agent in call.nested_agents}

    def _inputs_of(self, agent: NestedAgent | None) -> FenceInputs:
        """The inputs for one nested agent's steps under its own limits or, given `None`, for the item's."""
        budget, limit = self.limits.budget_nanos, self._streak_limit
        if agent is not None:
            # A resume that gives the item a new budget replaces the budget of the agent that paused it.
            is_replaced = budget and self._log.budgets_at_pause.get(agent.name, budget) != budget
            budget = None if is_replaced else agent.limits.budget_nanos
            limit = agent.limits.pause_after_degraded or 0
        covers = agent.covers if agent else None
        streak = list(filter(covers, itertools.islice(_without_repeats(self._streak(set())), limit)))
        reason = streak[0].outcome_reason or streak[0].outcome_status if streak else None
        unpriced = None
        if budget is not None and (first := next(filter(covers, self._log.unpriced.values()), None)):
            notes = call_notes(first)
            unpriced = shorten(unpriced_reason(notes.receipt_step or first.label, notes.unpriced), 1000)
        cost = self._log.totals[agent.id if agent else None].cost_nanos
        cost += sum(self._log.totals[agent.id].maps.values()) if agent else self.child_nanos
        return FenceInputs(
            cost_nanos=0 if budget is None else cost,
            budget_nanos=budget,
            unpriced=unpriced,
            streak=len(streak),
            streak_limit=limit if streak else 0,
            streak_reason=shorten(self._policy.clean_text(reason)) if reason else None,
        )

    def _note_spent_agents(self, during: Call | None) -> list[TaskEntry]:
        """Record, on one entry, which nested agents have spent their budgets and the item's budget now."""
        agents = during.nested_agents if during else self._agents_about_to_step() or self.enclosing_agents()
        found = {agent: find_violation(self._inputs_of(agent)) for agent in agents}
        spent = [agent for agent, violation in found.items() if violation and violation.fence == Fence.BUDGET]
        recorded = [*self._log.receipts(), *self._log.ended()]
        latest = next(filter(spent[0].covers, reversed(recorded)), None) if spent else None
        budgets = self._log.budgets_at_pause | {agent.name: self.limits.budget_nanos for agent in spent}
        return [entries.amend(latest, CallNotes(outgrown=budgets))] if latest else []


def _without_repeats(streak: Iterable[TaskEntry]) -> Iterator[TaskEntry]:
    """Count a failed model request once, however often a library sends it before it tries its fallback."""
    failed: set[str | None] = set()
    for entry in streak:
        notes = call_notes(entry)
        body = notes.requests[-1].get("body") if notes.captured and notes.error and notes.requests else None
        if body is None or body not in failed:
            failed.add(body)
            yield entry
