"""Starts or resumes the run that one request asks for, and answers with its result or its events."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import Any, Self

from papayya import errors
from papayya._settings import Settings
from papayya._statuses import ItemStatus
from papayya._util.log import logger
from papayya._util.threads import spawn
from papayya.agents import Agent, Run, RunStream
from papayya.agents._json_data import as_data
from papayya.agents._run.run_call import RunCall, RunOptions
from papayya.agents._run.run_input import checked_message
from papayya.agents._run.runner import Runner
from papayya.agents._run_context.context_types import ContextType
from papayya.client.served_runs import ServedRuns, StoredRun
from papayya.serve import paused_runs
from papayya.serve._http.refusals import UNAVAILABLE, RunRefusal
from papayya.serve.schemas import RunRequest

KEEP_ALIVE, KEEP_ALIVE_SECONDS = ": still running\n\n", 15
_STOPPING = "The server is stopping. A worker that has the agent goes on, or POST the run_id."


@dataclass(frozen=True)
class RequestedRun:
    """A run that has been checked but not started. Call either `payload` or `events`, once."""

    agent: Agent
    call: RunCall
    run_id: str
    is_resumed_by_id: bool = False
    has_completed: bool = False
    """Whether the request repeats one whose run has completed, and so only reads its answer again."""

    @classmethod
    async def checked(
        cls, agent: Agent, request: RunRequest, idempotency_key: str | None, person: str | None
    ) -> Self:
        """Raise every foreseeable refusal now, since a stream cannot change its status once it starts."""
        runs, message = ServedRuns(Settings.load()), request.message
        if request.background:
            raise errors.PapayyaAPIError(422, "POST a background run to /runs, and then GET its /events.")
        try:
            if message is None:
                state = await paused_runs.state_for(request, agent, runs)
                call = RunCall(agent, state)
                return cls(agent, call, state.run_id, is_resumed_by_id=request.state is None)
            start, key = start_of(agent, request), idempotency_key
            id = await new_run_id(runs, agent, key, person)
            options = RunOptions(run_id=id, user_id=request.user_id or None)
            call = RunCall(
                agent, start["message"], _context_of(agent, request), None, request.session_id, options
            )
            return cls(
                agent, call, id, has_completed=bool(key) and await _check_repeat(runs, id, agent, request)
            )
        except (errors.UserError, TypeError, ValueError) as error:
            raise errors.PapayyaAPIError(422, str(error)) from None

    async def payload(self) -> dict[str, Any]:
        """Run until the run ends or pauses, and return the fields of `RunResponse`."""
        runner = Runner(self.call)
        return await self._payload_after(runner, runner.finish())

    async def events(self, *, may_cancel: bool) -> AsyncIterator[str]:
        """Run, yielding server-sent events. If a client that `may_cancel` leaves, the run is cancelled."""
        queue: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        task = spawn(self._stream_into(queue))
        try:
            while True:
                try:
                    event = await asyncio.wait_for(queue.get(), KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    yield KEEP_ALIVE
                    continue
                yield f"data: {'[DONE]' if event is None else json.dumps(event)}\n\n"
                if event is None:
                    return
        finally:
            if may_cancel and not self.has_completed:
                task.cancel()

    async def _stream_into(self, queue: asyncio.Queue[dict[str, Any] | None]) -> None:
        """Put the run's events in the queue, then its result or an error, and last `None`."""

        async def read(runner: Runner) -> Run:
            event: Any
            async with contextlib.aclosing(RunStream(lambda: runner)) as stream:
                async for event in stream:
                    if event.type == "raw_response_event" and event.data.text:
                        queue.put_nowait({"type": "token", "text": event.data.text})
                    elif event.type == "run_item_stream_event" and event.name == "message_output_reset":
                        queue.put_nowait({"type": "reset", "text": event.item["content"] or ""})
            assert stream.run is not None
            return stream.run

        def fail(status: int, message: str) -> None:
            queue.put_nowait({"type": "error", "status": status, "error": message, "run_id": self.run_id})

        try:
            runner = Runner(self.call)
            queue.put_nowait({"type": "run", **await self._payload_after(runner, read(runner))})
        except errors.PapayyaAPIError as error:
            fail(error.status, str(error))
        except errors.SetupError as error:
            logger.error("%s", error)
            fail(503, UNAVAILABLE)
        except Exception:
            logger.exception("Run %s met a fault of the server's", self.run_id)
            fail(500, "The server failed. Its log says why.")
        queue.put_nowait(None)

    async def _payload_after(self, runner: Runner, work: Awaitable[Run]) -> dict[str, Any]:
        try:
            run = await work
        except (errors.WorkloadPaused, errors.CreditExhausted) as fence:
            run = runner.paused_by(fence)
        except errors.Suspended:
            raise RunRefusal(503, self.run_id, _STOPPING) from None
        if self.is_resumed_by_id and isinstance(runner.error, errors.DuplicateToolCallError):
            raise paused_runs.already_resumed(self.run_id, "another resume came first")
        return {**run.to_payload(), "agent": self.agent.name}


async def new_run_id(runs: ServedRuns, agent: Agent, key: str | None, person: str | None) -> str:
    """The id of the run that a request starts. Each person's `Idempotency-Key`s are their own."""
    return (
        await runs.id_for("request", agent.name, key, *filter(None, [person])) if key else str(uuid.uuid4())
    )


def start_of(agent: Agent, request: RunRequest) -> dict[str, Any]:
    """The input of the run that a request starts. Raises `ValueError` or `TypeError`."""
    if isinstance(request.message, str) and not request.message.strip():
        raise ValueError("The message is blank.")
    _context_of(agent, request)
    given = {"session_id": request.session_id, "user_id": request.user_id or None, "context": request.context}
    return {"message": checked_message(request.message)} | {k: v for k, v in given.items() if v is not None}


def _context_of(agent: Agent, request: RunRequest) -> Any:
    return None if request.context is None else ContextType(agent).from_input(request.context)


def check_same_request(earlier: StoredRun, agent: Agent, request: RunRequest) -> None:
    """Refuse an `Idempotency-Key` that was first used for another request."""
    sent, names = start_of(agent, request), ("message", "session_id", "user_id")
    # A run that the server made itself has stored its context as an object, and not as it was sent.
    context = request.context if earlier.row.submitted else _context_of(agent, request)
    is_same = as_data(earlier.input.get("context")) == as_data(context)
    if not is_same or any(earlier.input.get(name) != sent.get(name) for name in names):
        raise RunRefusal(
            409, earlier.row.id, "This Idempotency-Key was used for another request. Send a new one."
        )


async def _check_repeat(runs: ServedRuns, id: str, agent: Agent, request: RunRequest) -> bool:
    """Refuse a repeated `Idempotency-Key` if this request may not go on with that key's run.

    Returns whether that run has completed.
    """
    if (earlier := await runs.find(id)) is None:
        return False
    check_same_request(earlier, agent, request)
    if (replay := earlier.row.replayed_by) is not None:
        raise RunRefusal(409, replay, "This request's run was replayed as run_id. GET that for its result.")
    if earlier.row.status == ItemStatus.CANCELLED:
        remedy = "To do its work again, send a new Idempotency-Key."
        raise RunRefusal(409, id, f"This request's run was cancelled. {remedy}")
    if earlier.has_live_host:
        raise RunRefusal(409, id, "This request is still being run. Send it again later, or GET its run_id.")
    return earlier.row.status == ItemStatus.COMPLETED
