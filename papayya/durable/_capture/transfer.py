"""Sends one model request under a step's meter, and receives its reply."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from papayya._util.threads import post
from papayya.durable._batching import batched_request
from papayya.durable._batching.batched_request import BatchFailure
from papayya.durable._capture.delivery import Delivery
from papayya.durable._capture.http_call import Head, HttpCall
from papayya.durable._capture.reply_body import ReplyBody
from papayya.durable._capture.token_relay import TokenRelay
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._metering.exchange import Exchange, RawReply
from papayya.durable._pacing.endpoints import Endpoint, endpoint_for
from papayya.durable._pacing.request_pacing import RequestPacing
from papayya.durable._records.step_usage import Charge
from papayya.durable._steps.waiter import Waiter
from papayya.models._limits.throttling import Throttling
from papayya.models._protocols import error_bodies, messages
from papayya.models._protocols.readings import Reply
from papayya.models.provider_errors import ProviderError, throttling_of, was_free

_QUICK_DROP_SECONDS = 2


class Transfer:
    """One try of a request. The start of a stream goes to `delivery` at once, and the rest on `hand_over`."""

    def __init__(self, call: HttpCall, delivery: Delivery) -> None:
        self._call, self._delivery = call, delivery
        self._head: Head | None = None
        self._body: ReplyBody | None = None
        self._has_read_all = False
        self.response: Any = None
        """The response as one JSON document, if it could be read."""
        self.error: ProviderError | None = None
        """The error that the provider answered with."""
        self.raw: RawReply | None = None

    @property
    def is_whole_json(self) -> bool:
        """Whether `response` is all that there is to the reply."""
        return isinstance(self.response, dict) and self._body is not None and self._body.is_object

    @property
    def has_ended_stream(self) -> bool:
        return self._body is not None and self._body.is_done

    @property
    def received(self) -> RawReply | None:
        """What has arrived so far."""
        return RawReply(self._head.content_type, self._body.content) if self._head and self._body else None

    async def run(self, meter: CallMeter, waiter: Waiter) -> None:
        """Get the reply: from an earlier run or a receipt, through a batch, or else from the provider."""
        call = self._call
        if meter.attempt.batches is not None:
            batched_request.show_key(call)
        if (reused := await meter.replies.take(call.fingerprint, waiter)) is not None:
            meter.note_served(call.request, call.fingerprint, self._load_raw(reused), is_reused=True)
        if reused is not None or self._serve(meter):
            return
        if isinstance(batched := await batched_request.through_batch(call, meter, waiter), BatchFailure):
            self._load_error(*batched)
            meter.note_refused(call.request, call.fingerprint, self.error)
            meter.has_used_retries = True
        if isinstance(batched, BatchFailure) or (batched and self._serve(meter)):
            return
        endpoint = endpoint_for(meter.attempt.backend.ledger, *call.model_address)
        pacing = RequestPacing(
            endpoint, call.request, meter, waiter, counts_reply_limit=call.protocol is not messages
        )
        if why := pacing.own_refusal():
            self._refuse_as_too_large(why)
            meter.note_refused(call.request, call.fingerprint, self.error)
            return
        while (refusal := await self._send_in_turn(endpoint, pacing, meter, waiter)) is not None:
            self._head = self._body = self.response = self.error = None
            self._has_read_all = False
            await call.close()
            await pacing.back_off(refusal)

    def _serve(self, meter: CallMeter) -> bool:
        """Take the reply from a receipt, if the meter has one for the request."""
        call = self._call
        if recorded := meter.recorded_reply(call.fingerprint):
            (raw, charge), reply = recorded, self._load_raw(recorded[0])
            meter.note_served(call.request, call.fingerprint, reply, is_reused=False)
            meter.replies.keep(call.fingerprint, raw, reply, charge)
        return recorded is not None

    def _load_raw(self, raw: RawReply) -> Reply:
        self.raw = raw
        return self._load(Head.of(200, {"content-type": raw.content_type}), raw.body)

    async def _send_in_turn(
        self, endpoint: Endpoint, pacing: RequestPacing, meter: CallMeter, waiter: Waiter
    ) -> Throttling | None:
        """Send the request once. Returns the provider's refusal if the request is to be sent again."""
        call = self._call
        await pacing.wait_for_turn()
        try:
            exchange = await meter.begin_request(call.request, call.fingerprint, waiter)
        except BaseException:
            pacing.cancel()
            raise
        exchange.endpoint, sent_at = endpoint, endpoint.watch.now()
        try:
            # papayya's own models ask for usage themselves, unless the server has refused that.
            ask_for_usage = meter.step.captured or not meter.step.is_visible
            self._head = await call.send(ask_for_usage=ask_for_usage)
            pacing.note_head(self._head.by_name, self._head.status)
            await self._receive(waiter, TokenRelay(meter, waiter))
        except BaseException as error:
            # A caller that has read enough may close its whole client, which breaks the connection.
            if not (self._delivery.is_closed and self._body and isinstance(error, Exception)):
                call.scrub(error)
                exchange.error = error
                meter.end_request(exchange, self._charge_for(error, endpoint, sent_at))
                raise
        charge = self._conclude(exchange)
        if self.error is None and not (self._body and self._body.was_cut_off and self._has_read_all):
            pacing.note_reply(exchange.reply, sent_at)
        elif self.error is not None and (refusal := throttling_of(self.error)) is not None:
            can_resend = charge.is_free and not self._delivery.opened.done()
            if (why := pacing.note_refusal(refusal)) and can_resend:
                self._refuse_as_too_large(why)
                exchange.error = self.error
            elif can_resend and pacing.is_patient and not refusal.never_fits:
                meter.retract(exchange)
                return refusal
        await waiter.result(meter.end_request(exchange, charge))
        return None

    def _charge_for(self, error: BaseException, endpoint: Endpoint, sent_at: float) -> Charge:
        """The charge for a request that ended with an exception."""
        if was_free(error) if self._head is None else not self._is_ok:
            return Charge()
        # A provider that drops one connection after another, before it could have written a reply, is down.
        library, has_begun = self._call.library, bool(self._body and self._body.content)
        is_drop = isinstance(error, library.NetworkError | library.RemoteProtocolError) and not has_begun
        if is_drop and endpoint.watch.now() - sent_at < _QUICK_DROP_SECONDS and endpoint.watch.note_drop():
            return Charge()
        return _lost(self._body.finish()[1] if self._body else None, is_conceded=True)

    def _load(self, head: Head, body: bytes) -> Reply:
        """Take a whole response that did not come from the connection."""
        self._head = head
        self._body = ReplyBody(self._call.protocol, self._call.request, is_ok=False, hides_usage=False)
        self._body.feed(body)
        self.response, reply = self._body.finish()
        return reply

    def _refuse_as_too_large(self, why: str) -> None:
        message = f"Request too large for the rate limit, so waiting cannot help. {why}"
        self._load_error(
            429, json.dumps({"type": "error", "error": {"type": "rate_limit_error", "message": message}})
        )

    def _load_error(self, status: int, body: str) -> None:
        head = Head(status, final_headers([("content-type", "application/json")]), {})
        self._load(head, body.encode())
        self.error = self._call.error_of(head, body.encode())

    def hand_over(self, *, retry: bool = True) -> None:
        """Give the caller the rest of the response. Without `retry`, its SDK is told not to ask again."""
        if self._head is not None and self._body is not None:
            retry &= not (self.error and (refusal := throttling_of(self.error)) and refusal.never_fits)
            headers = self._head.headers if retry else final_headers(self._head.headers)
            self._delivery.put(self._head._replace(headers=headers), self._body.take_rest())

    @property
    def _is_ok(self) -> bool:
        return self._head is not None and 200 <= self._head.status < 300

    async def _receive(self, waiter: Waiter, relay: TokenRelay) -> None:
        call, delivery, head = self._call, self._delivery, self._head
        assert head is not None
        progress, progress_at, limit = 0, time.monotonic(), call.silence_seconds
        self._body = body = ReplyBody(
            call.protocol, call.request, is_ok=self._is_ok, hides_usage=call.added_usage
        )
        async with self._until_closed() if waiter.is_async else contextlib.nullcontext():
            while not (body.is_done or delivery.is_closed or self._has_read_all):
                self._has_read_all = (chunk := await call.read()) is None
                if chunk and (passed := body.feed(chunk)):
                    delivery.put(head, passed)
                if body.progress > progress:
                    progress, progress_at = body.progress, time.monotonic()
                elif chunk and time.monotonic() - progress_at > limit:
                    message = (
                        f"The provider kept the connection open, but sent no reply for {limit:g} seconds."
                    )
                    raise call.library.ReadTimeout(message, request=call.original)
                if body.is_stream and relay.is_wanted:
                    await relay.add(body.take_text())
        await relay.finish()

    @contextlib.asynccontextmanager
    async def _until_closed(self) -> AsyncIterator[None]:
        """Leave the block as soon as the caller closes the response."""
        loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)

        def expire() -> None:
            if self._delivery.interrupt is not None:
                limit.reschedule(loop.time())

        try:
            async with limit:
                self._delivery.interrupt = functools.partial(post, loop, expire)
                yield
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            self._delivery.interrupt = None

    def _conclude(self, exchange: Exchange) -> Charge:
        """Read what has arrived, and work out its cost."""
        head, body, delivery = self._head, self._body, self._delivery
        assert head is not None and body is not None
        self.response, reply = body.finish()
        if not self._is_ok or error_bodies.has_error(self.response):
            said = self.response if self._is_ok else None
            exchange.error = self.error = self._call.error_of(head, body.content, said)
            if self._is_ok and reply.total_tokens and not body.was_cut_off:
                return Charge.of(reply)
            has_begun = self._is_ok and (reply.total_tokens or reply.text or reply.calls)
            return _lost(reply, is_conceded=True) if has_begun else Charge()
        is_abandoned = not (self._has_read_all or body.has_ended)
        if not (is_abandoned and delivery.was_interrupted):
            exchange.raw = self.raw = RawReply(head.content_type, body.content, is_abandoned)
        exchange.reply = None if is_abandoned else reply
        if not (body.was_cut_off or is_abandoned):
            return Charge.of(reply)
        # Code that always stops reading early would otherwise spend without ever reaching its budget.
        return _lost(reply, is_conceded=not is_abandoned or delivery.was_interrupted)


def final_headers(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The headers, with the one that keeps the SDKs of OpenAI and Anthropic from sending a request again."""
    return [*(pair for pair in headers if pair[0].lower() != "x-should-retry"), ("x-should-retry", "false")]


def _lost(partial: Reply | None, *, is_conceded: bool) -> Charge:
    """The charge for a request that broke off. It has whatever usage was reported until then."""
    known = partial and Charge.of(partial, is_lost=True, is_conceded=is_conceded)
    return known if known and known.cost is not None else Charge(is_lost=True, is_conceded=is_conceded)
