"""Makes one request's run, and answers with its payload or its events."""

import asyncio
import contextlib
import json
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from papayya._ledger.open_databases import Database
from papayya._serialization import digests
from papayya._util.threads import result_of, spawn
from papayya.agents import Agent, Run, RunStream
from papayya.agents._run.run_call import RunCall, RunOptions
from papayya.agents._run.run_input import checked_message
from papayya.agents._run.runner import Runner
from papayya.errors import (
    CreditExhausted,
    DuplicateToolCallError,
    PapayyaAPIError,
    Suspended,
    UserError,
    WorkloadPaused,
)
from papayya.serve import paused_runs
from papayya.serve.schemas import RunRequest

logger = logging.getLogger("papayya")

_KEEP_ALIVE_SECONDS = 15


class Interrupted(Exception):
    """The server is stopping, and has let go of the run."""

    def __init__(self, run_id: str) -> None:
        super().__init__("The server is stopping. A worker that has the agent goes on, or POST the run_id.")
        self.run_id = run_id


class RequestedRun:
    def __init__(
        self, agent: Agent, call: RunCall, run_id: str, *, by_id: bool, has_completed: bool = False
    ) -> None:
        self._has_completed = has_completed
        self._agent, self._call, self.run_id, self._by_id = agent, call, run_id, by_id

    @classmethod
    async def checked(cls, agent: Agent, request: RunRequest, idempotency_key: str | None) -> "RequestedRun":
        """Whatever can be refused is refused here, before any streaming starts."""
        ledger, message = await Database().open(), request.message
        try:
            if message is None:
                state = await paused_runs.state_for(request, agent, ledger)
                return cls(
                    agent,
                    RunCall(agent, state),
                    state.run_id,
                    by_id=request.state is None,
                )
            if isinstance(message, str) and not message.strip():
                raise ValueError("The message is blank.")
            id = (
                digests.id_for(ledger.id, "request", agent.name, idempotency_key)
                if idempotency_key
                else str(uuid.uuid4())
            )
            options = RunOptions(run_id=id, user_id=request.user_id or None)
            call = RunCall(agent, checked_message(message), session=request.session_id, options=options)
            has_completed = bool(idempotency_key) and await result_of(
                ledger.read(paused_runs.check_retry, id, request)
            )
            return cls(agent, call, id, by_id=False, has_completed=has_completed)
        except (UserError, TypeError, ValueError) as error:
            raise PapayyaAPIError(422, str(error)) from None

    async def payload(self) -> dict[str, Any]:
        runner = Runner(self._call)
        return await self._ending(runner, runner.finish())

    async def events(self) -> AsyncIterator[str]:
        """Server-sent events. A client that leaves cancels the run, unless that had already completed."""
        queue: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        task = spawn(self._stream_into(queue))
        try:
            while True:
                try:
                    event = await asyncio.wait_for(queue.get(), _KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    yield ": still running\n\n"
                    continue
                yield f"data: {'[DONE]' if event is None else json.dumps(event)}\n\n"
                if event is None:
                    return
        finally:
            if not self._has_completed:
                task.cancel()

    async def _stream_into(self, queue: "asyncio.Queue[dict[str, Any] | None]") -> None:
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
            runner = Runner(self._call)
            queue.put_nowait({"type": "run", **await self._ending(runner, read(runner))})
        except (PapayyaAPIError, Interrupted) as error:
            fail(error.status if isinstance(error, PapayyaAPIError) else 503, str(error))
        except Exception:
            logger.exception("Run %s met a fault of the server's", self.run_id)
            fail(500, "The server failed. Its log says why.")
        queue.put_nowait(None)

    async def _ending(self, runner: Runner, work: Awaitable[Run]) -> dict[str, Any]:
        try:
            run = await work
        except (WorkloadPaused, CreditExhausted) as fence:
            run = runner.paused_by(fence)
        except Suspended:
            raise Interrupted(self.run_id) from None
        if self._by_id and isinstance(runner.error, DuplicateToolCallError):
            raise paused_runs.already_resumed(self.run_id, "another resume came first")
        return {**run.to_payload(), "agent": self._agent.name}
