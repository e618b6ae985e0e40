"""Puts the usage and cost of a step's model calls on its entry."""

import dataclasses
from collections.abc import Sequence

from papayya.db.spend import Bill
from papayya.durable.entries import amend, noted
from papayya.durable.types import TaskEntry
from papayya.fences import NANOS
from papayya.models.prices import cost_of
from papayya.models.replies import Reply


def add_usage(entry: TaskEntry, replies: Sequence[Reply], judges: Sequence[Reply]) -> TaskEntry:
    """`replies` are the step's own: one that came after its timeout was paid for too."""
    if replies:
        reply = replies[-1]
        entry.llm_prompt_tokens = reply.prompt_tokens
        entry.llm_completion_tokens = reply.completion_tokens
        entry.llm_total_tokens = reply.total_tokens
        entry.llm_model = reply.model
        entry.llm_stop_reason = reply.stop_reason
        entry.llm_provider_shape = reply.shape
    return _priced(entry, [*replies, *judges]) if replies or judges else entry


FREE = Bill(answered=True, nanos=0)


def bill_for(reply: Reply) -> Bill:
    cost = cost_of(reply)
    return Bill(answered=True, nanos=None if cost is None else round(cost * NANOS), model=_culprit(reply))


def _culprit(reply: Reply) -> str | None:
    """The model to give a price for. A reply with no usage would not be helped by one."""
    return None if reply.total_tokens is None else reply.model


def repriced(entry: TaskEntry) -> TaskEntry:
    """An unpriced entry at today's prices."""
    usage = noted(entry, "usage")
    return _priced(entry, [Reply(**fields) for fields in usage]) if usage else entry


def _priced(entry: TaskEntry, replies: Sequence[Reply]) -> TaskEntry:
    costs = [cost_of(reply) for reply in replies]
    if None not in costs:
        entry = dataclasses.replace(entry, cost_usd=round(sum(cost or 0 for cost in costs), 12))
        return amend(entry, usage=None, unpriced=None) if noted(entry, "usage") else entry
    usage = [{name: value for name, value in vars(reply).items() if name != "text"} for reply in replies]
    return amend(entry, usage=usage, unpriced=_culprit(replies[costs.index(None)]))
