"""Keeps a step's replies for later runs, and finds those that an earlier run has kept."""

import collections
import json

from papayya._fences import NANOS
from papayya._ledger.rows import reply_rows
from papayya._ledger.rows.reply_rows import ReplyRow, Taken
from papayya._redaction.active_policy import current_policy
from papayya._serialization import digests
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._metering.exchange import RawReply
from papayya.durable._outcomes.inspectors import reply_problem
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.step_usage import Charge
from papayya.durable._steps.step_call import Call
from papayya.durable._steps.waiter import Waiter
from papayya.models._protocols.readings import Reply


class ReusableReplies:
    """The replies of one call of a step. Only those of its latest try are kept."""

    def __init__(self, attempt: ItemAttempt, call: Call) -> None:
        self._attempt, self._call = attempt, call
        self._asked: collections.Counter[str] = collections.Counter()
        # A step that is run again has gone wrong before, perhaps because of the very reply that it took.
        is_first = call.generation == 1 and (call.recorded is None or call_notes(call.recorded).started)
        self._may_take = attempt.takes_replies and is_first
        self.kept: list[ReplyRow] = []
        self.taken_from: str | None = None
        """The item that one of the replies was taken from."""

    def note_retry(self) -> None:
        self._may_take, self.kept = False, []

    def keep(self, fingerprint: str, raw: RawReply, reply: Reply, charge: Charge) -> None:
        link = self._attempt.backend.link
        is_wanted = link is not None and reply_rows.is_kept_for(link.row) and current_policy().capture_outputs
        if is_wanted and not (raw.is_partial or charge.is_lost) and (body := raw.to_stored()):
            row = ReplyRow(
                fingerprint=fingerprint,
                is_bad=reply_problem(reply, allow_empty=False) is not None,
                cost_nanos=None if charge.cost is None else round(charge.cost * NANOS),
                charge=json.dumps(charge.to_stored()),
                body=json.dumps(body),
            )
            self.kept.append(row)

    async def take(self, fingerprint: str, waiter: Waiter) -> RawReply | None:
        """Return an earlier item's reply to the same request, if this item may have it."""
        if not self._may_take or (ledger := self._attempt.backend.ledger) is None:
            return None
        self._asked[fingerprint] += 1
        request_id = digests.digest([self._call.key, fingerprint, self._asked[fingerprint]])
        place = self._attempt.id, self._call.name
        taken: Taken | None = await waiter.result(
            ledger.write_with_retry(reply_rows.take, *place, fingerprint, request_id)
        )
        if taken is None:
            return None
        self.taken_from = taken.item
        return RawReply.from_stored(json.loads(taken.body))


def charge_for_reuse(reply: Reply) -> Charge:
    """The charge for a reply that another run has paid for. It names the model, and uses no tokens."""
    named = {name: getattr(reply, name) for name in ("shape", "model", "asked_model", "stop_reason")}
    return Charge(reply=Reply(prompt_tokens=0, completion_tokens=0, total_tokens=0, **named), cost=0.0)
