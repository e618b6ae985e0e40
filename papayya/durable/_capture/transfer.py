"""Sends one model request under a step's meter, and receives its reply."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from papayya._util.threads import post
from papayya.durable._capture.delivery import Delivery
from papayya.durable._capture.http_call import Head, HttpCall
from papayya.durable._capture.reply_body import ReplyBody
from papayya.durable._capture.token_relay import TokenRelay
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._metering.exchange import Exchange, RawReply
from papayya.durable._records.step_usage import Charge
from papayya.durable._steps.waiter import Waiter
from papayya.models._protocols import error_bodies
from papayya.models._protocols.readings import Reply
from papayya.models.provider_errors import ProviderError, was_free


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
        """Get the reply: from an earlier attempt's receipt, or else from the provider."""
        call = self._call
        if recorded := meter.recorded_reply(call.fingerprint):
            self._head, self.raw = Head.of(200, {"content-type": recorded.content_type}), recorded
            self._body = ReplyBody(call.protocol, call.request, is_ok=False, hides_usage=False)
            self._body.feed(recorded.body)
            self.response, reply = self._body.finish()
            meter.note_served(call.request, call.fingerprint, reply)
            return
        exchange = await meter.begin_request(call.request, call.fingerprint, waiter)
        try:
            # papayya's own models ask for usage themselves, unless the server has refused that.
            ask_for_usage = meter.step.captured or not meter.step.is_visible
            await self._receive(waiter, TokenRelay(meter, waiter), ask_for_usage=ask_for_usage)
        except BaseException as error:
            # A caller that has read enough may close its whole client, which breaks the connection.
            if not (self._delivery.is_closed and self._body and isinstance(error, Exception)):
                call.scrub(error)
                exchange.error = error
                is_free = was_free(error) if self._head is None else not self._is_ok
                partial = self._body.finish()[1] if self._body else None
                meter.end_request(exchange, Charge() if is_free else _lost(partial, is_conceded=True))
                raise
        await waiter.result(meter.end_request(exchange, self._conclude(exchange)))

    def hand_over(self, *, retry: bool = True) -> None:
        """Give the caller the rest of the response. Without `retry`, its SDK is told not to ask again."""
        if self._head is not None and self._body is not None:
            headers = self._head.headers if retry else final_headers(self._head.headers)
            self._delivery.put(self._head._replace(headers=headers), self._body.take_rest())

    @property
    def _is_ok(self) -> bool:
        return self._head is not None and 200 <= self._head.status < 300

    async def _receive(self, waiter: Waiter, relay: TokenRelay, *, ask_for_usage: bool) -> None:
        call, delivery = self._call, self._delivery
        self._head = head = await call.send(ask_for_usage=ask_for_usage)
        self._body = body = ReplyBody(
            call.protocol, call.request, is_ok=self._is_ok, hides_usage=call.added_usage
        )
        async with self._until_closed() if waiter.is_async else contextlib.nullcontext():
            while not (body.is_done or delivery.is_closed or self._has_read_all):
                self._has_read_all = (chunk := await call.read()) is None
                if chunk and (passed := body.feed(chunk)):
                    delivery.put(head, passed)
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
