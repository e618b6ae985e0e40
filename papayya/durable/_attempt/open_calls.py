"""Tracks the step calls that are under way in an attempt, and stops them in an orderly way."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from papayya._statuses import ItemStatus
from papayya._util.threads import resolve
from papayya.durable._attempt.backend import AttemptStatus, Backend, Ending, Retry
from papayya.durable._steps.step_call import Call, Scope
from papayya.durable._steps.waiter import Waiter

_UNWIND_SECONDS = 60


class OpenCalls:
    """The calls that have been made and have not ended, and the state of stopping them.

    An attempt goes through four states:

    1. Running: `ending` is `None`.
    2. Stopped: `ending` is set and `stopped` is resolved. No new step starts, and running steps finish.
    3. Releasing: no step is running, so the ending is being stored. Nothing more can be saved.
    4. Released: `released` holds the ending as it was stored.
    """

    def __init__(
        self,
        item_id: str,
        lock: threading.RLock,
        *,
        finalize: Callable[[Ending], Ending],
        release: Callable[[Ending], None],
    ) -> None:
        """Both callbacks run once, on entering the third state: `finalize` with the lock held, and then
        `release` with its result. `release` must see to it that `released` is resolved.
        """
        self._item_id, self._lock, self._finalize, self._release = item_id, lock, finalize, release
        self._pid = os.getpid()
        self._calls: set[Call] = set()
        self.is_releasing = False
        self._stopped_at = math.inf
        self.ending: Ending | None = None
        self.stopped: Future[None] = Future()
        self.released: Future[Ending] = Future()
        self.awaited_steps: set[object] = set()
        """The `Step.code_id` of each step whose function has returned an awaitable in this attempt."""

    def snapshot(self) -> list[Call]:
        """The open calls at this moment."""
        with self._lock:
            return list(self._calls)

    def refuses(self, scope: Scope) -> bool:
        """Whether a step that is called from this scope may not run, because the attempt has stopped."""
        if self.ending is None:
            return False
        inside_step = scope.call is not None and scope.call.running
        return self.is_releasing or not (inside_step and self.ending.lets_steps_finish)

    def raise_if_releasing(self) -> None:
        if self.is_releasing and self.ending is not None:
            raise self.ending.error(self._item_id)

    def enter(self, call: Call) -> None:
        with self._lock:
            if len(call.scope.open) == 1:
                next(iter(call.scope.open)).concurrent = True
            call.scope.open.add(call)
            self._calls.add(call)

    def leave(self, call: Call) -> None:
        with self._lock:
            call.running = False
            call.scope.open.discard(call)
            self._calls.discard(call)
        self.release_if_idle()

    async def admit(self, call: Call, retry: Retry | None, backend: Backend, waiter: Waiter) -> bool:
        """Wait until the backend permits the call's next try. Returns `False` if the attempt has stopped."""
        permit: Future[None] = Future()
        with self._lock:
            call.running, call.permit = False, permit
            if self.refuses(call.scope):
                return False
        backend.admit(call, permit, retry)
        await waiter.result(permit)
        with self._lock:
            call.running = not self.refuses(call.scope)
            return call.running

    def stop(self, ending: Ending, *, now: bool = False) -> bool:
        """See `ItemAttempt.stop`."""
        if os.getpid() != self._pid:  # A forked child must not stop its parent's items.
            return False
        with self._lock:
            first = self.ending is None
            self._stopped_at = min(self._stopped_at, time.monotonic())
            if self.ending is None or (ending.overrides(self.ending) and not self.is_releasing):
                self.ending = ending
            calls = list(self._calls)
        resolve(self.stopped, None)
        for call in calls if now else ():
            if call.open_requests and call.write_off is not None:
                call.write_off()
        for call in calls:
            if call.permit is not None and (now or self.refuses(call.scope)):
                resolve(call.permit, None)
            if (interrupt := call.interrupt) and (now or ending.status == ItemStatus.CANCELLED):
                call.blocked = True
                interrupt()
        self.release_if_idle(now=now)
        return first

    async def unwind(self, scope: Scope, waiter: Waiter) -> None:
        """See `ItemAttempt.unwind`."""
        enclosing = scope.call.lineage if scope.call else []
        for call in enclosing:
            call.blocked = True
        self.release_if_idle()
        # Raising early could make a task group cancel the sibling steps that are in flight, so async code
        # waits for them. But this code may hold a lock that another step needs. So it waits only for steps
        # under the same top-level step and, unless the item is being handed over, for a limited time.
        is_handover = self.ending is not None and self.ending.status == AttemptStatus.RELEASED
        patience = math.inf if is_handover else _UNWIND_SECONDS
        while waiter.is_async and not self.is_releasing and time.monotonic() < self._stopped_at + patience:
            with self._lock:
                busy = self._busy()
            if enclosing and not any(enclosing[-1] in call.lineage for call in busy):
                break
            await waiter.sleep(0.05, unless=self.released)
        if self.is_releasing:
            await waiter.result(self.released)

    async def halt(self, scope: Scope, waiter: Waiter) -> NoReturn:
        """Unwind, and then raise the exception that tells the body why the attempt has stopped."""
        await self.unwind(scope, waiter)
        assert self.ending is not None
        raise self.ending.error(self._item_id)

    def finish_release(self, stored: Future[Ending]) -> None:
        """Adopt the ending that the backend stored, or pass on its failure to store one."""
        if error := stored.exception():
            self.released.set_exception(error)
        else:
            self.ending = stored.result()
            self.released.set_result(self.ending)

    def _busy(self) -> list[Call]:
        return [call for call in self._calls if call.open_requests or (call.running and not call.blocked)]

    def release_if_idle(self, *, now: bool = False) -> None:
        """Begin to store the ending, if there is one and nothing that must be recorded first is running."""
        with self._lock:
            if self.ending is None or self.is_releasing or (not now and self._busy()):
                return
            self.is_releasing = True
            ending = self._finalize(self.ending)
        self._release(ending)
