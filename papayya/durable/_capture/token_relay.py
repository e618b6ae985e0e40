"""Copies the text of a reply that the user's own code streams into its item's stream."""

from papayya._serialization import digests
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._steps.waiter import Waiter
from papayya.durable._waits.item_stream import ItemStream


class TokenRelay:
    """Relays one request. It replaces the text of the request that had its place in an earlier try."""

    def __init__(self, meter: CallMeter, waiter: Waiter) -> None:
        self._link, self._waiter = meter.attempt.backend.link, waiter
        self._place = meter.call.key, len(meter.ask)
        self._stream: ItemStream | None = None
        self._message = ""
        # An `Agent` writes its own replies, and a check's reply is not the item's.
        self.is_wanted = meter.attempt.on_worker and not (meter.step.part or meter.is_checking)

    async def add(self, text: str) -> None:
        if self._stream is None and self._link is not None:
            self._stream = await self._waiter.result(self._link.stream())
            self._message = digests.digest(self._place)[:16]
            self._stream.set_text(self._message, "")
        if self._stream is not None:
            self._stream.add_text(self._message, text)

    async def finish(self) -> None:
        """Wait until the ledger has the text. Once the reply is recorded, no attempt will write it again."""
        if self._stream is not None and self._link is not None:
            await self._waiter.result(self._link.flush_stream())
