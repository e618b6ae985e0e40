"""One request that a step makes to a model, and the receipt that records it before the step has ended."""

import base64
import dataclasses
import uuid
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from papayya._util.clock import timestamp
from papayya.durable._pacing.endpoints import Endpoint
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.step_usage import Charge, add_usage
from papayya.durable._records.transcript import Conversation, StoredRequest
from papayya.durable._steps.step_call import Call, Hold
from papayya.durable.types import TaskEntry
from papayya.models._protocols.readings import Reply, Request

_MAX_STORED_BYTES = 8 * 2**20


class RawReply(NamedTuple):
    """A reply's body as its caller received it, so that it can be served again. It has no other header."""

    content_type: str
    body: bytes
    is_partial: bool = False
    """The caller closed the stream before it had ended."""

    def to_stored(self, limit: int | None = _MAX_STORED_BYTES) -> list[Any] | None:
        packed = zlib.compress(self.body, 1)
        fits = limit is None or len(packed) <= limit
        return [self.content_type, base64.b64encode(packed).decode(), self.is_partial] if fits else None

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        content_type, packed, is_partial = stored
        return cls(content_type, zlib.decompress(base64.b64decode(packed)), is_partial)


@dataclass(eq=False, kw_only=True)
class Exchange:
    """A request, and what became of it."""

    request: Request | None = None
    """It is `None` for a call that papayya did not see, and knows only from what the step returned."""
    fingerprint: str | None = None
    endpoint: Endpoint | None = None
    conversation: Conversation | None = None
    hold: Hold | None = None
    """Its claim on the run's cap, until that has been settled."""
    charge: Charge | None = None
    """It is `None` while the request is in flight."""
    reply: Reply | None = None
    """The reply, if one came to its end."""
    error: BaseException | None = None
    raw: RawReply | None = None
    record: StoredRequest | None = None

    @property
    def is_generation(self) -> bool:
        return self.request is None or not self.request.is_embedding


def notes_for_receipt(call: Call, fingerprint: str | None, try_number: int) -> CallNotes:
    """The notes by which a later attempt finds the receipt of one of this call's requests."""
    return CallNotes(
        label=call.label,
        receipt_of=call.key,
        receipt_step=call.name,
        joins=[agent.id for agent in call.nested_agents],
        fingerprint=fingerprint,
        try_number=try_number,
    )


def receipt_with(label: str, notes: CallNotes, charge: Charge) -> TaskEntry:
    """The entry that keeps a request's cost, and its reply, until the step's own entry replaces it."""
    notes |= CallNotes(id=uuid.uuid4().hex, started=True, charge=charge.to_stored())
    return add_usage(TaskEntry(label, None, 0, timestamp(), call=vars(notes)), [charge])


def charge_on(receipt: TaskEntry) -> Charge:
    notes = call_notes(receipt)
    assert notes.charge is not None
    return dataclasses.replace(Charge.from_stored(notes.charge), is_conceded=notes.conceded)
