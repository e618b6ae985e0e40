"""Puts the usage and cost of a step's model calls on its entry."""

import dataclasses
from collections.abc import Iterable, Sequence

from papayya._fences import NANOS
from papayya._ledger.limits.run_budget import Bill
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.entries import amend
from papayya.durable.types import TaskEntry
from papayya.models.prices import cost_of
from papayya.models.reply_reader import Reply


def add_usage(entry: TaskEntry, replies: Sequence[Reply], judges: Sequence[Reply]) -> TaskEntry:
    """The entry with its tokens and cost.

    `replies` holds one reply for each of the step's tries that got one, since a reply that broke off was
    paid for too. The replies of `judges` add to the cost only.
    """
    if replies:
        reply = replies[-1]
        entry.llm_prompt_tokens = _sum(each.prompt_tokens for each in replies)
        entry.llm_completion_tokens = _sum(each.completion_tokens for each in replies)
        entry.llm_total_tokens = _sum(each.total_tokens for each in replies)
        entry.llm_model = reply.model
        entry.llm_stop_reason = reply.stop_reason
        entry.llm_provider_shape = reply.shape
    return _priced(entry, [*replies, *judges]) if replies or judges else entry


def _sum(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


FREE = Bill(answered=True, nanos=0)


def bill_for(reply: Reply) -> Bill:
    """What to charge a run's budget for a reply."""
    cost = cost_of(reply)
    nanos = None if cost is None else round(cost * NANOS)
    return Bill(answered=True, nanos=nanos, model=_model_to_price(reply))


def _model_to_price(reply: Reply) -> str | None:
    """The model whose price is needed, or `None` if the reply has no usage, since a price would not help."""
    return None if reply.total_tokens is None else reply.model


def repriced(entry: TaskEntry) -> TaskEntry:
    """The entry priced at today's prices, if it had no price. Otherwise it is unchanged."""
    usage = call_notes(entry).usage
    return _priced(entry, [Reply(**fields) for fields in usage]) if usage else entry


def _priced(entry: TaskEntry, replies: Sequence[Reply]) -> TaskEntry:
    """The entry with the cost of these replies or, if one has no price, with their usage kept for later."""
    costs = [cost_of(reply) for reply in replies]
    if None not in costs:
        entry = dataclasses.replace(entry, cost_usd=round(sum(cost or 0 for cost in costs), 12))
        return amend(entry, CallNotes(usage=None, unpriced=None)) if call_notes(entry).usage else entry
    usage = [{name: value for name, value in vars(reply).items() if name != "text"} for reply in replies]
    return amend(entry, CallNotes(usage=usage, unpriced=_model_to_price(replies[costs.index(None)])))
