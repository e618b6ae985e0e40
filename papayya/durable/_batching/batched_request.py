"""Stores one model request for a provider's batch, and waits for what becomes of it."""

import dataclasses
import json
from typing import NamedTuple

from papayya import _runtime
from papayya._fences import NANOS, Fence
from papayya._ledger.commands import batch_waits
from papayya._ledger.rows.batch_rows import RequestRow
from papayya._redaction import credentials
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._batching.terms import Terms
from papayya.durable._capture.http_call import HttpCall
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._pacing.provider_waits import pause_run
from papayya.durable._records import ledger_rows
from papayya.durable._steps.metered_calls import is_unrepeatable_request
from papayya.durable._steps.retry_policy import DEFAULT_RETRIES
from papayya.durable._steps.step_call import Scope
from papayya.durable._steps.waiter import Waiter
from papayya.durable._waits.parking import wait_until
from papayya.models._batches import addresses
from papayya.models._batches.addresses import BatchAddress
from papayya.models._protocols import chat
from papayya.models._protocols.fields import count, field, items
from papayya.models._protocols.readings import Request
from papayya.models.prices import BATCH, cost_ceiling

_LONGEST_REPLY_TOKENS = 128_000
_MAX_BODY_BYTES = 100_000_000


class BatchFailure(NamedTuple):
    """The error that a request met in its batch."""

    status: int
    body: str


def show_key(call: HttpCall) -> BatchAddress | None:
    """Let this process send and collect the batches at the request's address, which is returned."""
    headers = dict(call.original.headers)
    address = call.body and BatchAddress.of(call.request.endpoint or "", call.request.model, headers)
    if address:
        addresses.remember_headers(address.id, headers)
    return address or None


async def through_batch(call: HttpCall, meter: CallMeter, waiter: Waiter) -> BatchFailure | bool:
    """Wait for the request's batch, or unwind the body if the item parks meanwhile.

    Returns true once the meter can serve the reply, and false if the request is to be sent live.
    """
    attempt, link, batches = meter.attempt, meter.attempt.backend.link, meter.attempt.batches
    # A check could not be resumed, since its step's result is not yet recorded.
    if batches is None or link is None or meter.is_checking or is_unrepeatable_request.get():
        return False
    if (address := show_key(call)) is None or call.body is None:
        if batches.use.is_on:
            reason = (
                f"batch: papayya knows no batch API for requests such as those to {call.model_address[1]}"
            )
            await pause_run(attempt, meter.call, Fence.BATCH, reason, waiter, run_id=batches.use.run_id)
        return False
    body = addresses.body_for_batch(call.body)
    if len(body) > _MAX_BODY_BYTES or call.body.get("max_tokens") == 0:  # No batch takes these.
        return False
    await meter.pass_own_fences(waiter)
    meter.give_up_estimate(was_seen=not call.request.is_embedding)
    request = _row_for(call, meter, address, len(body))
    wait = OpenWait(
        reason=f"waiting for a batch of {call.model_address[1]}",
        scope=Scope(meter.call),
        id=request.id,
        for_provider=True,
        is_quiet=True,
        is_alone=_is_alone(meter, waiter),
    )

    async def look_up() -> batch_waits.Standing | None:
        standing = await waiter.result(link.write(batch_waits.check, request, body, address.to_stored()))
        if standing.destination is None:
            return standing
        # The request may have been stored under an earlier key, which this one has replaced.
        addresses.remember_headers(standing.destination, dict(call.original.headers))
        batches.note_waiting(request.id, meter.call.name if standing.is_new else None)
        link.start_batches(batches.use.run_id)
        return None

    standing = await wait_until(attempt, wait, look_up, waiter)
    batches.waiting.discard(request.id)
    if standing.receipt is not None:
        meter.adopt(ledger_rows.read_entry(standing.receipt))
    return BatchFailure(*json.loads(standing.error)) if standing.error else standing.receipt is not None


def _is_alone(meter: CallMeter, waiter: Waiter) -> bool:
    """Whether no other request of the item can be about to follow, so that it may park at once."""
    is_plain = meter.step.returns_reply or (not waiter.is_async and waiter.thread == meter.call.thread)
    return is_plain and not any(each.concurrent for each in meter.call.lineage)


def _row_for(call: HttpCall, meter: CallMeter, address: BatchAddress, size: int) -> RequestRow:
    attempt, step, request = meter.attempt, meter.step, dataclasses.replace(call.request, tier=BATCH)
    assert attempt.batches is not None and call.body is not None
    dollars, unbounded = cost_ceiling(request)
    own = _runtime.current().prices
    terms = Terms(
        runs=attempt.batches.use.runs,
        budget_label=f"{meter.call.label}/embeddings" if request.is_embedding else meter.call.label,
        ceiling_nanos=_nanos(dollars),
        unbounded=unbounded,
        worst_nanos=_nanos(cost_ceiling(_at_its_worst(request)).dollars) if unbounded else None,
        notes=vars(meter.receipt_notes(call.fingerprint)),
        model=request.model and credentials.shorten(request.model),
        endpoint=request.endpoint or "",
        operation=address.operation,
        is_stream=request.is_stream,
        wants_usage=call.protocol is not chat or bool(field(call.body, "stream_options", "include_usage")),
        prices=[(name, tier, vars(price)) for name, tiers in own.items() for tier, price in tiers.items()],
    )
    texts = items(call.body, "input") if request.is_embedding else []
    return RequestRow(
        id=meter.claim_batch_id(call.fingerprint),
        run_id=attempt.batches.use.run_id,
        item=attempt.id,
        destination=address.id,
        size=size,
        inputs=len(texts) if texts and count(texts[0]) is None else int(request.is_embedding),
        retries_left=max(step.retries or 0, 0) if step.has_own_retries else DEFAULT_RETRIES,
        terms=terms.to_stored(),
    )


def _at_its_worst(request: Request) -> Request:
    limit = _LONGEST_REPLY_TOKENS * request.replies
    return dataclasses.replace(request, messages=(), unbounded=None, reply_limit=limit)


def _nanos(dollars: float | None) -> int | None:
    return None if dollars is None else round(dollars * NANOS) + 1
