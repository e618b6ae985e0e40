"""What happens to a model request while an item is active.

Inside a step, the request is metered as part of that step. Between steps, it becomes an LLM step of its own.
A stream is received by a task or a thread of its own, so its step can end however the caller reads it.
"""

import asyncio
import json
import sys
from typing import Any

from papayya import _runtime
from papayya._util.display_text import cut
from papayya._util.threads import in_thread
from papayya.durable import active_context
from papayya.durable._capture.delivery import Delivery
from papayya.durable._capture.http_call import Head, HttpCall
from papayya.durable._capture.transfer import Transfer, final_headers
from papayya.durable._metering.exchange import RawReply
from papayya.durable._records import failures
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Step
from papayya.durable._steps.waiter import Raised, Waiter, run_sync
from papayya.durable.active_context import Frame
from papayya.durable.types import TaskEntry
from papayya.errors import EncodingError
from papayya.models.provider_errors import ProviderError

_SHOWN_CHARACTERS = 2000

_receivers: set[asyncio.Task[None]] = set()


async def send(call: HttpCall, waiter: Waiter) -> Any:
    """Return the response to a request, or its exception as `Raised`."""
    if rehearsal := _runtime.current().services.rehearsal:
        rehearsal.stop_at(call.request, call.body)
    frame, meter = active_context.current(), active_context.meter()
    attempt = meter.attempt if meter else frame.attempt if frame else None
    # A task that the body left behind may go on after the item has finished. Its requests are its own.
    if attempt is None or (
        meter is None and attempt.ending and attempt.ending.is_final and not attempt.ending.raises
    ):
        return await call.pass_through()
    request = _CapturedRequest(call, frame, waiter)
    if not call.request.is_stream:
        await request.run()
    elif waiter.is_async:
        request.delivery.receiver = receiver = asyncio.create_task(request.run())
        _receivers.add(receiver)
        receiver.add_done_callback(_receivers.discard)
    else:
        in_thread(lambda: run_sync(lambda _: request.run()), name="papayya-stream")
    try:
        head = await waiter.result(request.delivery.opened)
    except BaseException:
        request.delivery.close()
        if request.delivery.receiver is not None:
            request.delivery.receiver.cancel()
        raise
    if isinstance(head, Head):
        return request.delivery.response(call.library, head)
    if attempt.ending is None or not isinstance(head.error, Exception) or request.failed_by_itself:
        return head
    attempt.refused_request = head.error
    return Raised(_passable(head.error, call))


class _CapturedRequest:
    """One request of a caller, across its tries."""

    def __init__(self, call: HttpCall, frame: Frame | None, waiter: Waiter) -> None:
        self._call, self._frame, self._waiter = call, frame, waiter
        self._meter = active_context.meter()
        self._transfer: Transfer | None = None
        self.delivery = Delivery()
        self.failed_by_itself = False
        """Its exception came from the connection, and not from a fence or a stop."""

    async def run(self) -> None:
        """Get the response and deliver it. Every exception is delivered too."""
        try:
            if self._meter is None:
                await self._run_as_step()
            else:
                self._transfer = Transfer(self._call, self.delivery)
                await self._transfer.run(self._meter, self._waiter)
                self._transfer.hand_over()
                self.delivery.end(self._error_after(self._transfer.raw))
        except BaseException as error:
            self.failed_by_itself = isinstance(error, self._call.library.HTTPError)
            if self._transfer is not None and self.delivery.opened.done():
                self._transfer.hand_over()
            self.delivery.end(error)
        finally:
            await self._call.close(drain=self._transfer is not None and self._transfer.has_ended_stream)

    async def _run_as_step(self) -> None:
        call, frame, waiter = self._call, self._frame, self._waiter
        assert frame is not None and frame.item is not None
        earlier, entry = frame.scope.failed_requests.pop(call.fingerprint, (None, None))
        result: Any = None
        is_late = isinstance(earlier, call.library.ReadTimeout) and not frame.attempt.is_row
        if earlier and call.is_library_retry and not is_late:
            result = Raised(earlier)  # It has had its retries.
        elif entry and call.is_library_retry:
            await frame.attempt.save_amended(frame.attempt.make_good([entry.label]), waiter)
        if result is None:
            request = call.request
            step = Step(
                label="embeddings" if request.is_embedding else "llm",
                fn=self._try_async if waiter.is_async else self._try_sync,
                kind="llm",
                key=call.fingerprint,
                snapshot=False,
                retries=0 if earlier else None,  # The caller has retries of its own.
                has_own_retries=False,
                captured=True,
                is_visible=True,
                returns_reply=True,
            )
            # A tool's result is not shown here, because its own step shows it.
            asked = [
                cut(each.text, _SHOWN_CHARACTERS) for each in request.messages[-1:] if each.role == "user"
            ]
            shown = {"model": request.model, **({"message": asked[0]} if asked else {})}
            result, entry = await step_runner.execute_for_entry(frame.item, step, (), shown, waiter)
            if entry and not request.is_embedding and (records := call_notes(entry).requests):
                frame.scope.awaits_tools = records[-1].get("calls_tools", False)
        if isinstance(result, Raised):
            self._deliver_failure(result.error, entry)
        elif self._transfer is not None:
            self._transfer.hand_over()
            self.delivery.end()
        else:
            assert entry is not None
            self._deliver_record(result, entry)

    def _try_sync(self, **shown: Any) -> Any:
        return run_sync(lambda _: self._try_async())

    async def _try_async(self, **shown: Any) -> Any:
        meter, delivery = active_context.meter(), self.delivery
        assert meter is not None
        self._transfer = transfer = Transfer(self._call, delivery)
        try:
            await transfer.run(meter, self._waiter)
            if transfer.error is not None:
                raise transfer.error
        except Exception as error:
            # The caller cannot unread a stream's start.
            is_worth_it = self._is_worth_retrying(error, is_row=meter.attempt.is_row)
            meter.may_retry = is_worth_it and not delivery.opened.done()
            meter.may_start_over = is_worth_it and delivery.opened.done()
            if delivery.opened.done() and (received := transfer.received):
                meter.notes |= CallNotes(raw_reply=received.to_stored())
            raise
        if transfer.raw is None or (transfer.raw.is_partial and meter.attempt.ending is not None):
            raise asyncio.CancelledError  # The caller was interrupted, so a resume must ask again.
        if not transfer.is_whole_json:
            meter.notes |= CallNotes(raw_reply=transfer.raw.to_stored())
        if transfer.response is None and not self._call.request.is_stream:
            meter.notes |= CallNotes(bad_reply="llm_unreadable_reply")
        unread = {"unreadable": transfer.raw.body[:_SHOWN_CHARACTERS].decode(errors="replace")}
        return transfer.response if isinstance(transfer.response, dict) else unread

    def _is_worth_retrying(self, error: Exception, *, is_row: bool) -> bool:
        """Whether another try could help. Outside a run, a timeout is the caller's deadline."""
        library = self._call.library
        is_late = isinstance(error, library.ReadTimeout) and not is_row
        is_final = is_late or isinstance(error, library.LocalProtocolError)
        return isinstance(error, ProviderError | library.HTTPError | OSError) and not is_final

    def _deliver_record(self, result: Any, entry: TaskEntry) -> None:
        stored = call_notes(entry).raw_reply
        raw = (
            RawReply.from_stored(stored)
            if stored
            else RawReply("application/json", json.dumps(result).encode())
        )
        self.delivery.put(Head.of(200, {"content-type": raw.content_type}), raw.body)
        error = self._error_after(raw)
        if error is not None and self._frame is not None:
            failures.blame(error, self._frame.attempt.id, entry.label)
        self.delivery.end(error)

    def _error_after(self, raw: RawReply | None) -> Exception | None:
        """What a caller gets that reads further than the first attempt did."""
        message = "This stream was closed here when it was recorded. Run the item again to ask anew."
        return self._call.library.ReadError(message) if raw and raw.is_partial else None

    def _deliver_failure(self, error: BaseException, entry: TaskEntry | None) -> None:
        frame, transfer = self._frame, self._transfer
        assert frame is not None
        if isinstance(error, ProviderError | self._call.library.HTTPError):
            frame.scope.failed_requests[self._call.fingerprint] = error, entry
            if entry is not None:  # The SDK's own exception will not show which step it came from.
                frame.attempt.keep_failures(frame.scope, [entry.label])
        if transfer is not None and (error is transfer.error or isinstance(error, EncodingError)):
            transfer.hand_over(retry=False)
        elif transfer is None and entry and (stored := call_notes(entry).raw_reply):
            # It broke in mid-stream.
            raw = RawReply.from_stored(stored)
            self.delivery.put(Head.of(200, {"content-type": raw.content_type}), raw.body)
            if not isinstance(error, ProviderError):
                raise error
        elif isinstance(error, ProviderError):
            head = Head(error.http_status, final_headers(list(error.headers.items())), {})
            self.delivery.put(head, error.body.encode(errors="replace"))
        else:
            raise error
        self.delivery.end()


def _passable(error: Exception, call: HttpCall) -> Exception:
    """The exception in a form that the caller's SDK passes on. Anthropic's would wrap it, and ask again."""
    sdk = sys.modules.get("anthropic")
    if sdk is None or "Anthropic" not in call.original.headers.get("user-agent", ""):
        return error
    own = type(error)
    passable: Exception = Exception.__new__(
        type(own.__name__, (own, sdk.AnthropicError), {"__module__": own.__module__})
    )
    passable.args = error.args
    vars(passable).update(vars(error))
    return passable
