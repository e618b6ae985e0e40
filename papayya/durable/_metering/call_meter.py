"""Reserves, prices and records the model requests of one call of a step."""

import collections
import dataclasses
import functools
import itertools
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from papayya._fences import FenceViolation
from papayya._ledger.limits.run_budget import LOST, UNMADE
from papayya._ledger.rows.batch_rows import RECEIPT_PREFIX
from papayya._serialization import digests
from papayya._statuses import ItemStatus
from papayya._util.threads import done
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._metering.exchange import Exchange, RawReply, charge_on, notes_for_receipt, receipt_with
from papayya.durable._metering.reusable_replies import ReusableReplies, charge_for_reuse
from papayya.durable._records import failures
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.step_usage import Charge
from papayya.durable._records.transcript import Conversation, StoredRequest
from papayya.durable._steps.step_call import RESERVED_PREFIX, Call, Hold, Scope, Step
from papayya.durable._steps.waiter import Waiter
from papayya.durable.types import TaskEntry
from papayya.errors import WorkloadPaused
from papayya.models._protocols.readings import Message, Reply, Request
from papayya.models._protocols.recognition import read_reply
from papayya.models.provider_errors import was_free


class CallMeter:
    """The model requests of one call, over all its tries and over earlier attempts that were cut off.

    Most requests are seen at the HTTP transport, between `begin_request` and `end_request`. An LLM step may
    also call a model through a library that papayya cannot see. So the step's function is treated as one
    *ask*, which holds an estimate against the run's cap, and is priced from what it returns if it showed no
    request. A fallback, a repeated question and a judge are each a further ask.

    A request's cost is committed in a receipt as soon as it is known. The step's entry replaces the receipts.
    """

    def __init__(self, attempt: ItemAttempt, call: Call, step: Step) -> None:
        self.attempt, self.call, self.step = attempt, call, step
        self.ask: list[Exchange] = []
        """The requests of the latest ask, in the order that they were made."""
        self.is_checking = False
        """The step has returned, and its checks are running."""
        self.is_closed = False
        self.may_retry = True
        self.may_start_over = False
        """The step cannot be retried, because its caller has begun to read the reply. Its body can be."""
        self.has_used_retries = False
        """A request of the latest try has failed in batches, where it had the step's retries."""
        self.has_fallback = False
        """If this ask fails, the step has another function to call."""
        self.notes = CallNotes()
        """More notes for the step's entry."""
        self.returned: Reply | None = None
        """What the step's function returned, read as a model's response."""
        self.partial_reply: Reply | None = None
        """What an unseen call had used when it failed, if the step's function can tell."""
        self.unseen_messages: Sequence[Message] | None = None
        """What an unseen call sends, if the step's function can tell."""
        self._lock = threading.RLock()
        self._open: set[Exchange] = set()
        self._unsaved: list[Exchange] = []
        self._writes: list[Future[None]] = []
        self._waiting, self._waiting_since, self._waited = 0, 0.0, 0.0
        receipts = attempt.records.receipts_of(call.key)
        notes = list(map(call_notes, receipts))
        self._labels: set[str] = set()
        """The labels of the receipts that the step's entry is to replace."""
        self._saved: list[Charge] = []
        self._reused: list[Charge] = []
        self._records: list[StoredRequest] = []
        self._outgrown = {name: budget for each in notes for name, budget in (each.outgrown or {}).items()}
        self._was_started = call.recorded is not None and call_notes(call.recorded).started
        tries = [each.try_number for each in notes if each.raw_reply]
        self._try_number = max([*tries, call_notes(call.recorded).retried if call.recorded else 0])
        self._has_tried = False
        self._servable: dict[str | None, collections.deque[TaskEntry]] = {}
        self._batch_ids: set[str] = set()
        self.replies = ReusableReplies(attempt, call)
        if self._try_number:
            self.replies.note_retry()
        for receipt in receipts:
            self._count(receipt)

    def _count(self, receipt: TaskEntry) -> None:
        notes = call_notes(receipt)
        self._labels.add(receipt.label)
        self._saved.append(charge_on(receipt))
        self._records += notes.requests
        if notes.raw_reply and notes.try_number == self._try_number:
            self._servable.setdefault(notes.fingerprint, collections.deque()).append(receipt)

    # Asks

    def begin_try(self) -> None:
        """Prepare the ask that the backend is to admit. A retry is never served an earlier try's replies."""
        if self._has_tried:
            self._try_number += 1
            self._servable.clear()
            self.replies.note_retry()
        self._has_tried, self.has_used_retries, self.ask = True, False, []
        # A call that comes back from a batch has been paid for, even if its run has stopped since.
        if self.step.kind == "llm" and not (self.attempt.batches and self._was_started):
            self.call.hold = Hold(call=self.call, label=self.call.label, is_needed=not self.step.is_visible)

    async def ask_again(self, waiter: Waiter, label: str | None = None) -> None:
        """Begin a further ask. If a fence forbids it, this raises. Outside a check it also parks the item."""
        self.ask = []
        is_needed = self.is_checking or not self.step.is_visible
        await self._reserve(
            hold := Hold(call=self.call, label=label or self.call.label, is_needed=is_needed), waiter
        )
        self.call.hold = hold

    def note_result(self, result: Any, *, is_free: bool = False) -> None:
        """End an ask that has returned. If it called a model unseen, the result is priced."""
        reply = read_reply(result)
        if not self.is_checking:
            self.returned = reply
        if is_free or not (self.is_checking or self.step.kind == "llm"):
            self._release_estimate()
        elif self._was_seen(reply, result):
            self._prefer(reply)
            self._release_estimate(was_seen=True)
        elif self.attempt.transcript.has_reply(reply) or (
            self.call.inner_replies and reply.total_tokens is None
        ):
            self._release_estimate()  # It comes from a request that another step has paid for.
        else:
            self._add_unseen(reply)

    def note_error(self, error: BaseException) -> None:
        """End an ask that has raised."""
        partial, self.partial_reply = self.partial_reply, None
        if partial is not None and not self.ask:
            self._add_unseen(partial)
        self._release_estimate(is_lost=not (was_free(error) or isinstance(error, WorkloadPaused)))

    def _was_seen(self, reply: Reply, result: Any) -> bool:
        """Whether what an LLM step returned comes from the requests that it was seen to make."""
        if reply.total_tokens is None:  # Text cannot have come from an embedding.
            return any(each.is_generation or not isinstance(result, str) for each in self.ask)
        seen = [each.charge.reply for each in self.ask if each.charge and each.charge.reply]
        if self.step.part or self.step.internal or any(each.total_tokens is None for each in seen):
            return any(not (each.charge and each.charge.is_free) for each in self.ask)
        names = {name for each in seen for name in (each.model, each.asked_model)}
        outputs = [each.output_tokens for each in seen]
        return bool(seen) and (reply.model in names or reply.output_tokens in (*outputs, sum(outputs)))

    def _prefer(self, returned: Reply) -> None:
        """If the one request that was seen has no price, take the usage and the name from the result."""
        with self._lock:
            paid = [each for each in self.ask if each.charge and not each.charge.is_free]
            if len(paid) != 1 or paid[0] not in self._unsaved or returned.total_tokens is None:
                return
            seen = paid[0].charge
            assert seen is not None
            if seen.cost is None:
                where = {"endpoint": seen.reply.endpoint, "tier": seen.reply.tier} if seen.reply else {}
                own = Charge.of(dataclasses.replace(returned, **where), is_check=self.is_checking)  # type: ignore[arg-type]
                paid[0].charge = own if own.cost is not None else seen

    def _add_unseen(self, reply: Reply) -> None:
        hold, self.call.hold = self.call.hold or Hold(call=self.call, label=self.call.label), None
        exchange = Exchange(hold=hold, reply=reply, charge=Charge.of(reply, is_check=self.is_checking))
        if (messages := self.unseen_messages) is not None and not self.is_checking:
            exchange.conversation = Conversation(messages)
            self._record(exchange, reply.model)
        self.ask.append(exchange)
        with self._lock:
            self._unsaved.append(exchange)

    def _release_estimate(self, *, is_lost: bool = False, was_seen: bool = False) -> None:
        hold, self.call.hold = self.call.hold, None
        if hold is not None:
            hold.was_seen = was_seen
            is_counted = any(each.is_generation for each in self.ask)
            self.attempt.backend.settle(hold, LOST if is_lost and not is_counted else UNMADE, now=True)

    # Requests that are seen

    def recorded_reply(self, fingerprint: str) -> tuple[RawReply, Charge] | None:
        """The reply that this request got before the step was cut off. Each is served once."""
        with self._lock:
            if not (receipts := self._servable.get(fingerprint)):
                return None
            receipt = receipts.popleft()
        if self.attempt.batches is not None:
            self.attempt.batches.note_served(receipt.label)
        return RawReply.from_stored(call_notes(receipt).raw_reply), charge_on(receipt)

    def note_served(self, request: Request, fingerprint: str, reply: Reply, *, is_reused: bool) -> None:
        """Note a request that was answered from a receipt, which has its cost, or else by an earlier run."""
        exchange = Exchange(request=request, fingerprint=fingerprint, reply=reply, charge=Charge(reply=reply))
        exchange.conversation = Conversation(request.messages)
        exchange.record = next((each for each in self._records if each.get("body") == fingerprint[:12]), None)
        with self._lock:
            if is_reused:
                self._reused.append(dataclasses.replace(charge_for_reuse(reply), is_check=self.is_checking))
            if is_reused or (exchange.record is None and self.attempt.batches):  # A batch stores no messages.
                self._record(exchange, request.model)
        self.ask.append(exchange)

    def receipt_notes(self, fingerprint: str | None) -> CallNotes:
        return notes_for_receipt(self.call, fingerprint, self._try_number)

    def claim_batch_id(self, fingerprint: str) -> str:
        """An id for a request that has no reply yet. Each attempt gives the same request the same id."""
        place = [self.attempt.id, self.call.key, self._try_number, fingerprint]
        with self._lock:
            ids = (digests.digest([*place, number]) for number in itertools.count())
            id = next(
                each
                for each in ids
                if each not in self._batch_ids and RECEIPT_PREFIX + each not in self._labels
            )
            self._batch_ids.add(id)
        return id

    def adopt(self, receipt: TaskEntry) -> None:
        """Count and serve a receipt that was recorded for this call after the attempt had begun."""
        self.attempt.adopt(receipt)
        with self._lock:
            self._count(receipt)

    def note_refused(self, request: Request, fingerprint: str, error: BaseException | None) -> None:
        """Note a request that has failed without being sent now, and that cost nothing."""
        exchange = Exchange(request=request, fingerprint=fingerprint, error=error, charge=Charge())
        exchange.conversation = Conversation(request.messages)
        with self._lock:
            self._record(exchange, request.model)
            self.ask.append(exchange)

    async def begin_request(self, request: Request, fingerprint: str, waiter: Waiter) -> Exchange:
        """Pass the fences, and reserve the request's cost. Raises as `ask_again` does."""
        call, admitted = self.call, self.call.hold
        label = admitted.label if admitted else f"check:{request.model}" if self.is_checking else call.label
        # A cheap embedding must not become the estimate for a call that the step makes unseen.
        hold = Hold(
            call=call, label=f"{label}/embeddings" if request.is_embedding else label, request=request
        )
        hold.beside = admitted
        hold.follows_admission = admitted is not None and not (self.ask or admitted.is_settled)
        await self._reserve(hold, waiter)
        exchange = Exchange(request=request, fingerprint=fingerprint, hold=hold)
        with self._lock:
            self._open.add(exchange)
            self.ask.append(exchange)
            call.open_requests, call.write_off = call.open_requests + 1, self.write_off
        return exchange

    def give_up_estimate(self, *, was_seen: bool = False) -> None:
        """Free the step's estimate before its request has to wait. A crash then leaves nothing uncertain."""
        if (hold := self.call.hold) is not None and not hold.is_settled:
            hold.was_seen = was_seen
            self.attempt.backend.settle(hold, UNMADE, now=True)

    def retract(self, exchange: Exchange) -> None:
        """Forget a request that was refused for free, because it is about to be sent again."""
        with self._lock:
            if exchange not in self._open:
                return
            self._open.remove(exchange)
            self.ask = [each for each in self.ask if each is not exchange]
            exchange.charge = Charge()
            self._settle(exchange, now=True)
            self.call.open_requests -= 1
        self.attempt.calls.release_if_idle()

    def end_request(self, exchange: Exchange, charge: Charge) -> Future[None]:
        """Record how a request ended. The future is resolved once its caller may be given the reply."""
        with self._lock:
            if exchange not in self._open:  # Its step has ended, and counted it as lost.
                return done(None)
            self._open.remove(exchange)
            assert exchange.request is not None
            exchange.charge = dataclasses.replace(charge, is_check=self.is_checking)
            exchange.conversation = Conversation(exchange.request.messages)
            if exchange.raw and exchange.reply and exchange.fingerprint:
                self.replies.keep(exchange.fingerprint, exchange.raw, exchange.reply, charge)
            self._record(exchange, exchange.request.model)
            exchange.request = dataclasses.replace(exchange.request, messages=())
            self._unsaved.append(exchange)
            # The reply is the step's result and is about to be committed, or the result may have its price.
            can_wait = self.step.returns_reply or (charge.cost is None and self.step.kind == "llm")
            is_urgent = charge.is_free or self.call.blocked or not can_wait
            saved = self.save() if is_urgent and not self.is_closed else done(None)
            self.call.open_requests -= 1
        if not self.is_closed:  # Otherwise the cost is still to be committed, by whoever closed the meter.
            self.attempt.calls.release_if_idle()
        return saved

    @functools.cached_property
    def _label(self) -> str:
        return f"{RESERVED_PREFIX}receipts/{uuid.uuid4().hex[:16]}"

    @property
    def seconds_waited(self) -> float:
        """How long the step has waited for its run's cap, which does not count towards its timeout."""
        return self._waited + (time.monotonic() - self._waiting_since if self._waiting else 0)

    async def pass_own_fences(self, waiter: Waiter) -> None:
        """Park the item and raise, if its own budget forbids another request."""
        await self._reserve(None, waiter)

    async def _reserve(self, hold: Hold | None, waiter: Waiter) -> None:
        attempt, call = self.attempt, self.call
        await waiter.result(self.save())
        answer: FenceViolation | bool = False
        is_cancelled = attempt.ending is not None and attempt.ending.status == ItemStatus.CANCELLED
        if not (call.blocked or is_cancelled or attempt.calls.is_releasing):
            # The fences let the step start, so its first request needs no second look.
            violation = attempt.spending_violation(call) if self._saved and not self.is_checking else None
            answer = violation or hold is None or await self._wait_for_cap(hold, waiter)
        if answer is True:
            return
        if self.is_checking:
            raise RuntimeError("the item's run has stopped, and makes no more model calls")
        if hold is not None and hold.request is not None and not hold.request.is_embedding:
            self.give_up_estimate()  # It was for this very request, which will not be sent.
        if isinstance(answer, FenceViolation):
            attempt.park(answer, during=call)
        await attempt.calls.halt(Scope(call), waiter)

    async def _wait_for_cap(self, hold: Hold, waiter: Waiter) -> FenceViolation | bool:
        hold.blocks_loop = waiter.blocks_loop or self.call.blocks_loop
        hold.thread = self.call.thread if self.call.blocks_loop else waiter.thread
        answer = self.attempt.backend.reserve_budget(hold)
        with self._lock:
            self._waited, self._waiting_since = self.seconds_waited, time.monotonic()
            self._waiting += 1
        try:
            return await waiter.result(answer)
        except BaseException:
            self.attempt.backend.settle(hold, UNMADE, now=True)
            raise
        finally:
            with self._lock:
                self._waited, self._waiting_since = self.seconds_waited, time.monotonic()
                self._waiting -= 1

    def _record(self, exchange: Exchange, model: str | None) -> None:
        assert exchange.conversation is not None and exchange.charge is not None
        if self.is_checking:
            return
        reply, error = exchange.reply or exchange.charge.reply, exchange.error
        problem = None if error is None else failures.describe(error)
        exchange.record = self.attempt.transcript.record(
            self.call.name, model, exchange.conversation, reply, problem
        )
        if exchange.fingerprint:
            exchange.record["body"] = exchange.fingerprint[:12]
            self.attempt.transcript.note_paid(exchange.record, reply)
        self._records.append(exchange.record)

    # Committing

    def save(self) -> Future[None]:
        """Commit a receipt for each request that has none, and close its reservation."""
        with self._lock:
            while self._unsaved:
                exchange = self._unsaved.pop(0)
                assert exchange.charge is not None
                self._settle(exchange, now=exchange.charge.is_free)
                if not exchange.charge.is_free:
                    self._saved.append(exchange.charge)
                    self._labels.add(self._label)
                    notes = self.receipt_notes(exchange.fingerprint) | CallNotes(
                        requests=[exchange.record] if exchange.record else [],
                        raw_reply=exchange.raw and exchange.raw.to_stored(),
                    )
                    receipt = receipt_with(self._label, notes, exchange.charge)
                    self._writes.append(self.attempt.save_unless_releasing(receipt))
                    exchange.raw = None
            self._writes = [write for write in self._writes if not write.done() or write.exception()]
            return self._writes[-1] if self._writes else done(None)

    def _close(self) -> None:
        """Count the requests that are still in flight as lost, and take no more."""
        self.is_closed = True
        for exchange in list(self._open):
            self.end_request(exchange, Charge(is_lost=True))
        self._release_estimate(is_lost=self.call.running)

    def write_off(self) -> None:
        """Close the meter of a call that will leave no entry, and commit what it has cost."""
        self._close()
        self.save()

    async def totals(self, waiter: Waiter) -> tuple[list[Charge], CallNotes]:
        """Close the meter. Returns the charges and notes for the step's entry, which must be saved next."""
        self._close()
        for write in self._writes:  # A receipt must not land after the entry that replaces it.
            await waiter.result(write)
        for exchange in self._unsaved:
            self._settle(exchange, now=False)
        charges = [*self._saved, *(each.charge for each in self._unsaved if each.charge)]
        return [*self._reused, *charges], self.notes | CallNotes(
            requests=self._records, replaces=sorted(self._labels), outgrown=self._outgrown
        )

    def _settle(self, exchange: Exchange, *, now: bool) -> None:
        hold, exchange.hold = exchange.hold, None
        if hold is not None and exchange.charge is not None:
            self.attempt.backend.settle(hold, exchange.charge.bill, now=now)
