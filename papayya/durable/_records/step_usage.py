"""Puts the usage and cost of a step's model calls on its entry."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from papayya._fences import NANOS
from papayya._ledger.limits.run_budget import LOST, UNMADE, Bill
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.entries import amend
from papayya.durable.types import TaskEntry
from papayya.models._protocols.readings import Reply
from papayya.models.prices import cost_of, missing_price

_UNSTORED = ("id", "text", "calls")
_NO_REPLY = vars(Reply())


@dataclass(frozen=True, kw_only=True)
class Charge:
    """What one model request cost. With no fields set, the request was refused or never sent, and is free."""

    reply: Reply | None = None
    cost: float | None = None
    """The reply's cost in dollars, or `None` if it has no price."""
    is_lost: bool = False
    """The request broke off, so it may have been billed for more than its reply reports."""
    is_conceded: bool = False
    """An unknown cost is not to pause the item: it has already done so, or the loss was a passing fault."""
    is_check: bool = False
    """A check made the request. It adds to the step's cost, but not to its tokens."""

    @classmethod
    def of(cls, reply: Reply, **flags: bool) -> Self:
        return cls(reply=reply, cost=cost_of(reply), **flags)

    @property
    def is_free(self) -> bool:
        return self.reply is None and not self.is_lost

    @property
    def is_unpriced(self) -> bool:
        return self.reply is not None and self.cost is None

    @property
    def bill(self) -> Bill:
        """What to count against a run's cap."""
        if self.reply is None or self.is_lost:
            return LOST if self.is_lost else UNMADE
        if self.cost is None:
            return Bill(answered=True, model=missing_price(self.reply))
        return Bill(answered=True, nanos=round(self.cost * NANOS))

    def to_stored(self) -> dict[str, Any]:
        return {**vars(self), "reply": self.reply and _stored(self.reply)}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_stored`. A reply that had no price gets today's, if there is one."""
        charge = cls(**{**stored, "reply": None if stored["reply"] is None else Reply(**stored["reply"])})
        return (
            dataclasses.replace(charge, cost=cost_of(charge.reply))
            if charge.reply and charge.is_unpriced
            else charge
        )


def add_usage(entry: TaskEntry, charges: Sequence[Charge], returned: Reply | None = None) -> TaskEntry:
    """The entry with the tokens and cost of all these requests.

    `returned` is the response that the step returned, if it returned one. An SDK's object keeps its
    provider's way of counting tokens. Otherwise cached and reasoning tokens are counted in.
    """
    if replies := [charge.reply for charge in charges if charge.reply and not charge.is_check]:
        last, shape = replies[-1], returned.shape if returned else "unknown"
        if shape in ("unknown", "dict-openai"):
            replies = list(map(_counting_everything, replies))
        entry.llm_prompt_tokens = _sum(each.prompt_tokens for each in replies)
        entry.llm_completion_tokens = _sum(each.completion_tokens for each in replies)
        entry.llm_total_tokens = _sum(each.total_tokens for each in replies)
        entry.llm_model = (returned and returned.model) or last.model or last.asked_model
        entry.llm_stop_reason = (returned and returned.stop_reason) or last.stop_reason
        entry.llm_provider_shape = last.shape if shape == "unknown" else shape
    if costs := [charge.cost for charge in charges if charge.cost is not None]:
        entry.cost_usd = round(sum(costs), 12)
    if not (unknown := [charge for charge in charges if charge.is_unpriced or charge.is_lost]):
        return entry
    unpriced = [charge.reply for charge in unknown if charge.reply and charge.is_unpriced]
    notes = CallNotes(uncertain=sum(c.is_lost for c in unknown), conceded=all(c.is_conceded for c in unknown))
    return amend(entry, notes | _awaiting_prices(unpriced))


def repriced(entry: TaskEntry) -> TaskEntry:
    """The entry with the cost of those of its unpriced replies that have a price today."""
    charges = [Charge.of(Reply(**fields)) for fields in call_notes(entry).usage or ()]
    if not (costs := [charge.cost for charge in charges if charge.cost is not None]):
        return entry
    entry = dataclasses.replace(entry, cost_usd=round((entry.cost_usd or 0) + sum(costs), 12))
    return amend(entry, _awaiting_prices([c.reply for c in charges if c.reply and c.is_unpriced]))


def _awaiting_prices(replies: Sequence[Reply]) -> CallNotes:
    return CallNotes(
        usage=list(map(_stored, replies)) or None, unpriced=missing_price(replies[0]) if replies else None
    )


def _stored(reply: Reply) -> dict[str, Any]:
    return {n: value for n, value in vars(reply).items() if n not in _UNSTORED and value != _NO_REPLY[n]}


def _counting_everything(reply: Reply) -> Reply:
    if not (reply.extra_input_tokens or reply.extra_output_tokens):
        return reply
    input, output = reply.input_tokens, reply.output_tokens
    return dataclasses.replace(
        reply, prompt_tokens=input, completion_tokens=output, total_tokens=input + output
    )


def _sum(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
