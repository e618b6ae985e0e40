"""Reads what the fences go by from an item's history. Callers hold the drive's lock."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from papayya._fences import BUDGET, FenceInputs, FenceViolation, find_violation, unpriced_reason
from papayya._redaction.credentials import shorten
from papayya.durable._attempt.nested_agents import NestedAgent
from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable.types import TaskEntry

if TYPE_CHECKING:
    from papayya.durable._attempt.attempt import ItemAttempt


def of_item(attempt: "ItemAttempt") -> FenceInputs:
    history, limit = attempt.history, attempt.streak_limit
    budget, unpriced = attempt.limits.budget_nanos, history.unpriced.values()
    return _gauges(attempt, budget, history.cost_nanos, unpriced, history.streak(limit), limit)


def of_join(attempt: "ItemAttempt", join: NestedAgent) -> FenceInputs:
    """The same for the steps of one agent's call within the item, under that agent's limits."""
    history, limit = attempt.history, join.limits.pause_after_degraded or 0
    # A resume that gives the item a new budget replaces the budget of the agent that had paused it.
    is_replaced = history.outgrown.get(join.agent, attempt.limits.budget_nanos) != attempt.limits.budget_nanos
    budget = None if is_replaced and attempt.limits.budget_nanos else join.limits.budget_nanos
    unpriced, streak = filter(join.covers, history.unpriced.values()), history.streak(limit)
    cost = history.joins[join.id].cost_nanos
    return _gauges(attempt, budget, cost, unpriced, list(filter(join.covers, streak)), limit)


def note_outgrown(attempt: "ItemAttempt", joins: Iterable[NestedAgent]) -> list[TaskEntry]:
    """Entries that record which of these calls have used up their budgets, and the item's budget then."""
    spent = [
        join for join in joins if find_violation(of_join(attempt, join)) == FenceViolation(BUDGET, "budget")
    ]
    outgrown = {join.agent: attempt.limits.budget_nanos for join in spent}
    latest = attempt.history.latest_in(spent[0]) if spent else None
    return [entries.amend(latest, outgrown={**attempt.history.outgrown, **outgrown})] if latest else []


def _gauges(
    attempt: "ItemAttempt",
    budget: int | None,
    cost: int,
    unpriced: Iterable[TaskEntry],
    streak: list[TaskEntry],
    streak_limit: int,
) -> FenceInputs:
    first = None if budget is None else next(iter(unpriced), None)
    reason = streak[0].outcome_reason or streak[0].outcome_status if streak else None
    return FenceInputs(
        cost_nanos=0 if budget is None else cost,
        budget_nanos=budget,
        unpriced=shorten(unpriced_reason(first.label, noted(first, "unpriced")), 1000) if first else None,
        streak=len(streak),
        streak_limit=streak_limit if streak else 0,
        streak_reason=shorten(attempt.policy.clean_text(reason)) if reason else None,
    )
