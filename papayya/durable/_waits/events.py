"""`wait_for`, which waits for an event, or for a person's answer to a question."""

import builtins
import json
from functools import partial
from typing import Any, TypeVar, overload

import pydantic

from papayya import _runtime
from papayya._fences import MAX_EVENT_NAME_CHARACTERS, MAX_QUESTION_CHARACTERS, Fence
from papayya._ledger.commands import waits
from papayya._ledger.rows.wait_rows import Wait
from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import shorten
from papayya._serialization import previews
from papayya._statuses import WaitState
from papayya._util.clock import timestamp
from papayya._util.log import logger
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._records import entries
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Call, Step
from papayya.durable._steps.waiter import Raised, Waiter, run_async, run_sync
from papayya.durable._waits.parking import stay_dormant, wait_until
from papayya.durable._waits.timers import MAX_SECONDS
from papayya.errors import CannotWait, WaitExpired

T = TypeVar("T")


class _WaitFor:
    """Wait for an event that someone sends to this item, and return its data.

    In async code, use `await papayya.wait_for.aio(...)`. It works in a body, a step or a tool. On a worker
    the item parks meanwhile, as it does for `sleep`. An event that was sent earlier is returned at once.
    Events of one name are returned in the order that they were sent, each to one wait.

    Args:
        name: The event's name, of up to 200 characters.
        timeout: The most seconds to wait, which a restart does not reset. By default there is no limit.
        type: A type that Pydantic can validate. Data that does not fit is refused, and the wait goes on.
        question: Text to show in the Inbox and in `status`, where a person can answer it.

    Raises:
        TimeoutError: No event came in time.
        PapayyaError: No item is active, or the item runs on a checkpoint store.

    Example:
        ```python
        payment = papayya.wait_for("paid", timeout=86400, type=Payment)
        size = papayya.wait_for("size", question="Which size do you wear?", type=str)
        ```
    """

    @overload
    def __call__(
        self, name: str, timeout: float | None = None, *, type: builtins.type[T], question: str | None = None
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, timeout: float | None = None, type: Any = None, *, question: str | None = None
    ) -> Any: ...
    def __call__(
        self, name: str, timeout: float | None = None, type: Any = None, *, question: str | None = None
    ) -> Any:
        return run_sync(_Awaited(name, timeout, type, question).result)

    @overload
    async def aio(
        self, name: str, timeout: float | None = None, *, type: builtins.type[T], question: str | None = None
    ) -> T: ...
    @overload
    async def aio(
        self, name: str, timeout: float | None = None, type: Any = None, *, question: str | None = None
    ) -> Any: ...
    async def aio(
        self, name: str, timeout: float | None = None, type: Any = None, *, question: str | None = None
    ) -> Any:
        """Wait for an event without blocking the event loop."""
        return await run_async(_Awaited(name, timeout, type, question).result)


wait_for = _WaitFor()


class _Awaited:
    """One call of `wait_for`. It is an inline step, whose result is the event's data."""

    def __init__(self, name: str, timeout: float | None, kind: Any, question: str | None) -> None:
        if not (isinstance(name, str) and name.strip() and len(name) <= MAX_EVENT_NAME_CHARACTERS):
            raise ValueError(f"An event's name is text of 1 to {MAX_EVENT_NAME_CHARACTERS} characters.")
        is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
        if timeout is not None and not (is_number and 0 <= timeout <= MAX_SECONDS):
            raise ValueError(f"timeout takes a number of seconds, from 0 to 100 years; got {timeout!r}.")
        if question is not None and not (
            isinstance(question, str) and question.strip() and len(question) <= MAX_QUESTION_CHARACTERS
        ):
            raise ValueError(f"A question is text of 1 to {MAX_QUESTION_CHARACTERS:,} characters.")
        self._name, self._timeout, self._question = name, timeout, question
        try:
            self._adapter = None if kind is None else pydantic.TypeAdapter(kind)
            self._schema = self._adapter and json.dumps(self._adapter.json_schema())
        except pydantic.PydanticUserError:
            raise TypeError(
                f"An event's data is JSON, which cannot be read as {kind!r}. Give type= a built-in type, a "
                "dataclass or a Pydantic model."
            ) from None

    async def result(self, waiter: Waiter) -> Any:
        if (frame := active_context.current()) is None or frame.item is None:
            raise CannotWait(
                f"wait_for({self._name!r}) needs an item for the event to be sent to. Call it in an @agent "
                "function or a tool. In a thread, pass the item on with contextvars.copy_context().run."
            )

        async def receive_async(**shown: Any) -> Any:
            return await run_async(partial(self._receive, frame.attempt))

        def receive(**shown: Any) -> Any:
            return run_sync(partial(self._receive, frame.attempt))

        # The answer to one question is never served to another, so the question is part of the key.
        step = Step(
            label=entries.WAIT,
            fn=receive_async if waiter.is_async else receive,
            key=[self._name, self._question],
            inline=True,
            internal=True,
            retries=0,
        )
        shown = {"name": self._name} | ({"question": self._question} if self._question else {})
        data = await step_runner.execute(frame.item, step, (), shown, waiter)
        return data if isinstance(data, Raised) or self._adapter is None else self._validate(json.dumps(data))

    def _validate(self, data: str) -> Any:
        return self._adapter.validate_json(data) if self._adapter else None

    async def _receive(self, attempt: ItemAttempt, waiter: Waiter) -> Any:
        call = active_context.scope_in(attempt).call
        assert call is not None
        if (link := attempt.backend.link) is None:
            return self._scripted()
        await waiter.result(attempt.save_start(call))  # A later attempt then finds the same wait.
        stored, wait = self._described(call)
        is_logged = attempt.on_worker

        async def look_up() -> waits.Standing | None:
            nonlocal is_logged
            refused = None
            while True:
                standing = await waiter.result(link.write(waits.check_event, stored, self._timeout, refused))
                if standing.wait.state == WaitState.WITHDRAWN:
                    await stay_dormant(attempt, wait, waiter)
                    await waiter.result(link.write(waits.forget, stored.id))
                    continue
                if standing.data is None or (problem := self._problem_with(standing.data)) is None:
                    break
                refused = standing.request_id or "", problem
                logger.warning("Item %s refused the data of an event %r.", attempt.id, self._name)
            if standing.wait.state != WaitState.OPEN:
                return standing
            if wait.deadline is None and (deadline := standing.wait.expires_at) is not None:
                wait.deadline, wait.reason = deadline, f"{wait.reason}, until {timestamp(deadline)[:19]}Z"
            if not is_logged:
                is_logged = True
                how = "answer %s ANSWER" if self._question else "send %s NAME DATA"
                logger.warning(f"Item %s is %s. To go on: papayya {how}", attempt.id, wait.reason, attempt.id)
            return None

        standing = await wait_until(attempt, wait, look_up, waiter)
        if standing.data is None:
            raise self._expired()
        return json.loads(standing.data)

    def _described(self, call: Call) -> tuple[Wait, OpenWait]:
        """The wait as the ledger stores it, and as the attempt tracks it."""
        name, preview = shorten(current_policy().clean_text(self._name)), None
        reason, fence = f"waiting for event {name!r}", Fence.WAIT
        if self._question is not None:
            preview = str(previews.preview(self._question, "input"))
            reason, fence = f"waiting for an answer to {name!r}: {preview}", Fence.QUESTION
        stored = Wait(
            id=call.execution,
            name=self._name,
            step=call.name,
            question=self._question,
            preview=preview,
            schema=self._schema,
        )
        return stored, OpenWait(reason=reason, scope=call.scope, call=call, id=stored.id, fence=fence)

    def _problem_with(self, data: str) -> str | None:
        """Why data that fits the type's schema does not fit the type, as when a validator refuses it."""
        try:
            self._validate(data)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            return ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"][:300])))
        return None

    def _expired(self) -> WaitExpired:
        return WaitExpired(f"No event {self._name!r} came within {self._timeout or 0:g} seconds.")

    def _scripted(self) -> Any:
        """Without a ledger nobody can send an event, except for those that a test has given `offline`."""
        if (scripted := _runtime.current().services.events) is None:
            raise CannotWait(
                f"Nobody can send the event {self._name!r} to an item on a checkpoint store. Leave out "
                "store= to run it on Temporal, or in a test use papayya.testing.offline(events=...)."
            )
        if queue := scripted.get(self._name):
            return json.loads(queue.pop(0))
        if self._timeout is not None:
            raise self._expired()
        raise CannotWait(f"No event {self._name!r} is left. Add one to offline(events=...).")
