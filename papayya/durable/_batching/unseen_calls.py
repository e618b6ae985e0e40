"""Stops a run that asked for batches from paying the full price through a library that papayya cannot see."""

from papayya._fences import Fence
from papayya._ledger.rows import run_rows
from papayya._redaction import credentials
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._metering.exchange import Exchange
from papayya.durable._steps.waiter import Waiter


async def pause_if_unbatched(meter: CallMeter, exchanges: list[Exchange], waiter: Waiter) -> None:
    """Pause the run if one of a successful step's model calls went unseen. The step's item goes on."""
    batches, ledger = meter.attempt.batches, meter.attempt.backend.ledger
    if batches is None or not batches.use.is_on or ledger is None:
        return
    if any(each.request is None and each.reply and each.reply.total_tokens for each in exchanges):
        step = credentials.shorten(meter.call.label, 80)
        reason = f"batch: step {step!r} calls its model through a library that papayya cannot see"
        await waiter.result(ledger.write_with_retry(run_rows.pause, batches.use.run_id, Fence.BATCH, reason))
