"""`offline`, which runs agents in memory, without Temporal or the configured database."""

import collections
import contextlib
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic_core import to_json

from papayya import _runtime
from papayya._ledger import open_databases
from papayya._ledger.rows.approval_rows import Approval, StateRuling
from papayya._statuses import ApprovalVerdict
from papayya._util.introspection import is_async
from papayya._util.threads import done
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending, OpenedItem, Retry
from papayya.durable._attempt.local_backend import LocalBackend
from papayya.durable._steps.step_call import Call
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item import Item
from papayya.durable.item_creation import new_checkpoint
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.types import DurableRunConfig
from papayya.errors import DuplicateToolCallError, ItemBusy, NotFound, UserError, WrongState
from papayya.models.interface import Model

F = TypeVar("F", bound=Callable[..., Any])


class offline:
    """Run agents without Temporal. Use it as a `with` block, or as a decorator of a sync or async test.

    Until the block ends, and in every thread, an `Agent`'s runs are kept in memory and retries do not wait.
    Sessions and memories go to a temporary database. A paused run can be resumed only inside its own block.

    Args:
        model: Takes the place of every agent's model, subagents included. By default each keeps its own.
        events: What `wait_for` returns: for each name, a list of the events' data. When none is left, a wait
            with a timeout times out at once.

    Raises:
        UserError: `model` is not a `Model` instance.

    Example:
        with offline(ScriptedModel("Hello.")):
            assert Support().run_sync("Hi").output == "Hello."
    """

    def __init__(self, model: Model | None = None, *, events: Mapping[str, list[Any]] | None = None) -> None:
        if isinstance(model, type) or not (model is None or isinstance(model, Model)):
            raise UserError('offline takes a model, such as ScriptedModel("Hello"), or nothing.')
        if not all(isinstance(sent, list) for sent in (events or {}).values()):
            raise UserError('events takes a list for each name, as in events={"size": ["M"]}.')
        self._model, self._events = model, events or {}
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        self._entered.append(stack := contextlib.ExitStack())
        folder = tempfile.TemporaryDirectory(prefix="papayya-offline-", ignore_cleanup_errors=True)
        database = Path(stack.enter_context(folder), "papayya.db")  # It is created if a store is used.
        stack.callback(open_databases.close, database)
        events = {name: [to_json(data).decode() for data in sent] for name, sent in self._events.items()}
        services = _runtime.Services(
            item_source=_MemoryItemSource(),
            model=self._model,
            database_file=database,
            is_durable=False,
            events=events,
        )
        stack.enter_context(_runtime.current().using(services))

    def __exit__(self, *details: object) -> None:
        self._entered.pop().close()

    def __call__(self, fn: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            with offline(self._model, events=self._events):
                return fn(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with offline(self._model, events=self._events):
                return await fn(*args, **kwargs)

        return cast(F, functools.update_wrapper(call_async if is_async(fn) else call, fn))


class _Requests(dict[str, Approval]):
    """One item's requests for approval, by call id."""

    def change(self, call_id: str, /, **fields: Any) -> None:
        self[call_id] = dataclasses.replace(self[call_id], **fields)

    def expire(self) -> None:
        for each in list(self.values()):
            if each.verdict is None and each.expires_at and each.expires_at <= time.time():
                self.change(each.call_id, verdict=ApprovalVerdict.EXPIRED)


class _MemoryItemSource:
    """The `ItemSource` of one `offline` block. It refuses the same misuses as the ledger does."""

    def __init__(self) -> None:
        self._store = MemoryStore()
        self._requests: dict[str, _Requests] = collections.defaultdict(_Requests)
        self._identities: dict[str, object] = {}
        self._running: dict[str, ItemAttempt] = {}

    def item(
        self,
        config: DurableRunConfig,
        agent: AgentSpec,
        identity: object,
        *,
        for_workers: bool,
        resuming: Sequence[str],
    ) -> Item:
        checkpoint = new_checkpoint(config, None)
        id = checkpoint.run_id
        if self._identities.setdefault(id, (agent.name, identity)) != (agent.name, identity):
            raise WrongState(f"The id {id!r} was already used for another run. Use a new id.")
        return Item._on(ItemAttempt(checkpoint, self._open, limits=agent.limits, resuming=resuming))

    def _open(self, attempt: ItemAttempt) -> Future[OpenedItem]:
        requests = self._requests[attempt.id]
        for call_id in attempt.resuming:
            if (request := requests.get(call_id)) is None:
                raise NotFound("This state is not from this offline() block. Resume it inside its own.")
            if request.taken:
                raise DuplicateToolCallError(call_id, request.tool)
        if self._running.setdefault(attempt.id, attempt) is not attempt:
            raise ItemBusy(f"Item {attempt.id!r} is being run by another caller. Wait until that returns.")
        return _OfflineBackend(attempt, self._store, requests, self._running).open()

    async def decide(self, id: str, ruling: StateRuling) -> None:
        requests = self._requests[id]
        requests.expire()
        request = requests[ruling.call_id or ""]
        if request.verdict is not None:
            raise WrongState(f"Call {request.call_id!r} was already {request.verdict}.")
        verdict = ApprovalVerdict.APPROVED if ruling.approve else ApprovalVerdict.REJECTED
        decided = {"verdict": verdict, "message": ruling.message, "always": ruling.always}
        for each in list(requests.values()):
            if each is request or (ruling.always and each.tool == request.tool and each.verdict is None):
                requests.change(each.call_id, **decided, decided_by=ruling.by)


class _OfflineBackend(LocalBackend):
    """A local backend that also keeps requests for approval, and that retries without a delay."""

    accepts_decisions = True

    def __init__(
        self, attempt: ItemAttempt, store: MemoryStore, requests: _Requests, running: dict[str, ItemAttempt]
    ) -> None:
        super().__init__(attempt, store)
        self._requests, self._running = requests, running

    def admit(self, call: Call, permit: Future[None], retry: Retry | None) -> None:
        super().admit(call, permit, retry and dataclasses.replace(retry, delay=0))

    def approvals(self) -> Future[list[Approval]]:
        self._requests.expire()
        return done(list(self._requests.values()))

    def apply_decision(self, call_id: str, problem: str | None) -> Future[None]:
        self._requests.change(call_id, taken=True)
        return done(None)

    def close(self, ending: Ending, active_ms: int) -> Future[Ending]:
        for request in ending.approvals:
            self._requests.setdefault(request.call_id, request)
        del self._running[self._attempt.id]
        return super().close(ending, active_ms)
