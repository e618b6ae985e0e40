"""Submits a run for a worker, and relays a run's stream as server-sent events."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from papayya import errors
from papayya._settings import Settings
from papayya.agents import Agent
from papayya.agents._json_data import as_data
from papayya.agents._run.run_input import checked_session
from papayya.agents._setup.setting_checks import is_as_declared
from papayya.client.resources.items import AsyncItems
from papayya.client.served_runs import ServedRuns
from papayya.client.submission import new_item
from papayya.durable.types import DurableRunConfig
from papayya.serve._http.listener import stopping
from papayya.serve.requested_run import (
    KEEP_ALIVE,
    KEEP_ALIVE_SECONDS,
    check_same_request,
    new_run_id,
    start_of,
)
from papayya.serve.schemas import RunRequest


async def submit(agent: Agent, request: RunRequest, idempotency_key: str | None, person: str | None) -> str:
    """Submit the run that a request starts, or apply its decisions. Returns the run's id."""
    settings = Settings.load()
    runs = ServedRuns(settings)
    if request.run_id is not None:
        if await runs.agent_of(request.run_id) != agent.name:
            raise errors.NotFound(f"Agent {agent.name} has no run {request.run_id!r}.")
        return await _decide(AsyncItems(settings), request.run_id, request)
    if agent._overrides and not (agent._has_own_init() or is_as_declared(agent)):
        problem = f"A worker builds {agent.name} from its class, so it would lack this instance's settings."
        raise errors.PapayyaAPIError(422, f"{problem} Declare them on the class, and serve that.")
    try:
        input = start_of(agent, request)
        checked_session(request.session_id, request.user_id or None)
        id = await new_run_id(runs, agent, idempotency_key, person)
        item = new_item(
            DurableRunConfig(agent.name, id), input, settings.task_queue, streams=True, direct=True
        )
    except (errors.UserError, TypeError, ValueError) as error:
        raise errors.PapayyaAPIError(422, str(error)) from None
    if not await runs.submit_once(*item) and (earlier := await runs.find(id)):
        check_same_request(earlier, agent, request)
    return id


async def _decide(items: AsyncItems, id: str, request: RunRequest) -> str:
    # A decision with `always` also answers the tool's other open calls, so it is applied last.
    for each in sorted(request.decisions, key=lambda each: each.always):
        decide = items.approve if each.approve else partial(items.reject, message=each.rejection_message)
        try:
            await decide(id, each.call_id, always=each.always, by=each.by)
        except errors.BadArgument as error:
            raise errors.PapayyaAPIError(422, error.message) from None
    return id


async def server_sent(events: AsyncIterator[dict[str, Any]], run_id: str) -> AsyncIterator[str]:
    """Write each event with its id, and a comment whenever there has been none for a while.

    If the server is stopping or the ledger is unreachable, the response ends without `[DONE]`. The reader
    then connects again, and goes on from its last id.
    """
    reading: asyncio.Future[Any] | None = None
    try:
        yield "retry: 1000\n\n"
        while True:
            reading = asyncio.ensure_future(anext(events, None))
            for seconds in itertools.count(1):
                if stopping.is_set():
                    return
                if (await asyncio.wait([reading], timeout=1))[0]:
                    break
                if seconds % KEEP_ALIVE_SECONDS == 0:
                    yield KEEP_ALIVE
            if (event := reading.result()) is None:
                break
            event = {**event, "output": as_data(event["output"])} if event["type"] == "run" else event
            yield (f"id: {event['id']}\n" if "id" in event else "") + f"data: {json.dumps(event)}\n\n"
    except errors.SetupError:
        return
    except errors.PapayyaAPIError as error:
        problem = {"type": "error", "status": error.status, "error": str(error), "run_id": run_id}
        yield f"data: {json.dumps(problem)}\n\n"
    finally:
        if reading is not None:
            reading.cancel()
    yield "data: [DONE]\n\n"
