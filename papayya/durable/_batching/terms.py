"""What is stored with a request so that any process can reserve, price and record its reply."""

import dataclasses
import json
import uuid
from dataclasses import dataclass
from typing import Any, Self

from papayya._ledger.rows.batch_rows import RECEIPT_PREFIX
from papayya._runtime import Price
from papayya.durable._metering.exchange import RawReply, receipt_with
from papayya.durable._records.call_notes import CallNotes
from papayya.durable._records.step_usage import Charge
from papayya.durable.types import TaskEntry
from papayya.models._batches.replayed_streams import stream_of
from papayya.models._protocols.readings import Reply
from papayya.models._protocols.recognition import protocol_at, read_with
from papayya.models.prices import BATCH, cost_of


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The ledger reads some of these fields by name, and stores them all, so no name may change."""

    runs: list[str]
    """The item's run, and then those of its ancestors."""
    budget_label: str
    ceiling_nanos: int | None
    unbounded: str | None
    worst_nanos: int | None
    """For a request with no upper bound, what it would cost if its reply were as long as any model's."""
    notes: dict[str, Any]
    """The `CallNotes` that tie a receipt to its step."""
    model: str | None
    endpoint: str
    operation: str
    is_stream: bool
    wants_usage: bool
    prices: list[tuple[str, str | None, dict[str, float]]]
    """Each model, tier and price from `set_price` that may apply. The collecting process may lack them."""

    def to_stored(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_stored(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def receipt(self, request_id: str, response: Any) -> tuple[TaskEntry, Charge]:
        """The receipt that has the reply and its cost. The item is served from it when it resumes."""
        reply = read_with(protocol_at(self.operation), response) if isinstance(response, dict) else Reply()
        reply = dataclasses.replace(reply, asked_model=self.model, endpoint=self.endpoint, tier=BATCH)
        prices: dict[str, dict[str | None, Price]] = {}
        for model, tier, price in self.prices:
            prices.setdefault(model, {})[tier] = Price(**price)
        raw = RawReply("application/json", json.dumps(response).encode())
        if self.is_stream and isinstance(response, dict):
            raw = RawReply(
                "text/event-stream", stream_of(self.operation, response, with_usage=self.wants_usage)
            )
        charge = Charge(reply=reply, cost=cost_of(reply, prices))
        notes = CallNotes.view(self.notes) | CallNotes(raw_reply=raw.to_stored(limit=None))
        return receipt_with(RECEIPT_PREFIX + request_id, notes, charge), charge

    def receipt_of_loss(self) -> tuple[TaskEntry, Charge]:
        """The receipt for a request that may have been billed, but whose result never came."""
        charge = Charge(is_lost=True, is_conceded=True)
        return receipt_with(RECEIPT_PREFIX + uuid.uuid4().hex, CallNotes.view(self.notes), charge), charge
