"""Runs agents in memory."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import Future

from papayya.agents import hosting
from papayya.db.approvals import APPROVED, EXPIRED, REJECTED, Approval, Ruling
from papayya.durable.agents import AgentSpec
from papayya.durable.calls import Call
from papayya.durable.drive import Drive, new_checkpoint
from papayya.durable.gate import Ending, LocalGate, Retry
from papayya.durable.item import Item
from papayya.durable.stores.memory import MemoryStore
from papayya.durable.types import DurableRunConfig, RunCheckpoint
from papayya.errors import DuplicateToolCallError, PapayyaAPIError, UserError
from papayya.models.types import Model
from papayya.threads import done


@contextlib.contextmanager
def offline(model: Model | None = None) -> Iterator[None]:
    """Within the block, in every thread, an `Agent`'s runs are kept in memory and retries do not wait.

    `model` stands in for the model of every agent, subagents included. It also works as a decorator.
    """
    if isinstance(model, type) or not (model is None or isinstance(model, Model)):
        raise UserError('offline takes a model, such as ScriptedModel("Hello"), or nothing.')
    hosting.overrides.append(own := _InMemory(model))
    try:
        yield
    finally:
        hosting.overrides.remove(own)


class _Requests(dict[str, Approval]):
    """One item's requests for approval, by call id."""

    def change(self, call_id: str, /, **fields: object) -> None:
        self[call_id] = dataclasses.replace(self[call_id], **fields)  # type: ignore[arg-type]

    def expire(self) -> None:
        for each in list(self.values()):
            if each.verdict is None and each.expires_at and each.expires_at <= time.time():
                self.change(each.call_id, verdict=EXPIRED)


class _InMemory:
    def __init__(self, model: Model | None) -> None:
        self.model, self._store = model, MemoryStore()
        self._requests: dict[str, _Requests] = collections.defaultdict(_Requests)

    def item(self, config: DurableRunConfig, agent: AgentSpec, message: object, *, for_workers: bool) -> Item:
        checkpoint = new_checkpoint(config, None)
        stored = self._store.load(checkpoint.run_id)
        if stored and (stored.agent, stored.input_snapshot["message"]) != (agent.name, message):
            raise PapayyaAPIError(
                409, f"The id {stored.run_id!r} was already used for another run. Use a new id."
            )
        gate = _Gate(self._store, self._requests[checkpoint.run_id])
        return Item._on(Drive(checkpoint, gate, limits=agent.limits))

    async def decide(self, id: str, ruling: Ruling) -> None:
        requests = self._requests[id]
        requests.expire()
        request = requests[ruling.call_id or ""]
        if request.verdict is not None:
            raise PapayyaAPIError(409, f"Call {request.call_id!r} was already {request.verdict}.")
        for each in list(requests.values()):
            if each is request or (ruling.always and each.tool == request.tool and each.verdict is None):
                verdict = APPROVED if ruling.approve else REJECTED
                requests.change(each.call_id, verdict=verdict, message=ruling.message, always=ruling.always)


class _Gate(LocalGate):
    hears_decisions = True

    def __init__(self, store: MemoryStore, requests: _Requests) -> None:
        super().__init__(store)
        self._requests = requests

    def open(self, drive: Drive, new: RunCheckpoint) -> Future[RunCheckpoint]:
        for call_id in drive.resuming:
            if (request := self._requests.get(call_id)) is None:
                raise PapayyaAPIError(
                    404, "This state is not from this offline() block. Resume it inside its own."
                )
            if request.taken:
                raise DuplicateToolCallError(call_id, request.tool)
        return super().open(drive, new)

    def admit(self, call: Call, ticket: Future[None], retry: Retry | None) -> None:
        super().admit(call, ticket, retry and dataclasses.replace(retry, delay=0))

    def approvals(self) -> Future[list[Approval]]:
        self._requests.expire()
        return done(list(self._requests.values()))

    def take(self, call_id: str, problem: str | None) -> Future[None]:
        self._requests.change(call_id, taken=True)
        return done(None)

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        for request in ending.approvals:
            self._requests.setdefault(request.call_id, request)
        return super().close(ending, active_ms)
