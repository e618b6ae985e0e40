"""Reads what the fences go by from an item's history. Callers hold the drive's lock."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from papayya._fences import BUDGET, Gauges, Trip, tripped, unpriced_reason
from papayya._redaction.credentials import shorten
from papayya.durable._attempt.nested_agents import Join
from papayya.durable._records import entries
from papayya.durable._records.entries import noted
from papayya.durable.types import TaskEntry

if TYPE_CHECKING:
    from papayya.durable._attempt.attempt import Drive


def of_item(drive: "Drive") -> Gauges:
    history, limit = drive.history, drive.streak_limit
    budget, unpriced = drive.limits.budget_nanos, history.unpriced.values()
    return _gauges(drive, budget, history.cost_nanos, unpriced, history.streak(limit), limit)


def of_join(drive: "Drive", join: Join) -> Gauges:
    """The same for the steps of one agent's call within the item, under that agent's limits."""
    history, limit = drive.history, join.limits.pause_after_degraded or 0
    # A resume that gives the item a new budget replaces the budget of the agent that had paused it.
    is_replaced = history.outgrown.get(join.agent, drive.limits.budget_nanos) != drive.limits.budget_nanos
    budget = None if is_replaced and drive.limits.budget_nanos else join.limits.budget_nanos
    unpriced, streak = filter(join.covers, history.unpriced.values()), history.streak(limit)
    cost = history.joins[join.id].cost_nanos
    return _gauges(drive, budget, cost, unpriced, list(filter(join.covers, streak)), limit)


def note_outgrown(drive: "Drive", joins: Iterable[Join]) -> list[TaskEntry]:
    """Entries that record which of these calls have used up their budgets, and the item's budget then."""
    spent = [join for join in joins if tripped(of_join(drive, join)) == Trip(BUDGET, "budget")]
    outgrown = {join.agent: drive.limits.budget_nanos for join in spent}
    latest = drive.history.latest_in(spent[0]) if spent else None
    return [entries.amend(latest, outgrown={**drive.history.outgrown, **outgrown})] if latest else []


def _gauges(
    drive: "Drive",
    budget: int | None,
    cost: int,
    unpriced: Iterable[TaskEntry],
    streak: list[TaskEntry],
    streak_limit: int,
) -> Gauges:
    first = None if budget is None else next(iter(unpriced), None)
    reason = streak[0].outcome_reason or streak[0].outcome_status if streak else None
    return Gauges(
        cost_nanos=0 if budget is None else cost,
        budget_nanos=budget,
        unpriced=shorten(unpriced_reason(first.label, noted(first, "unpriced")), 1000) if first else None,
        streak=len(streak),
        streak_limit=streak_limit if streak else 0,
        streak_reason=shorten(drive.policy.clean_text(reason)) if reason else None,
    )
