"""The routes."""

import importlib.metadata
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Header, Request
from fastapi.responses import Response, StreamingResponse
from fastapi.security import HTTPBearer

from papayya._ledger.open_databases import Database
from papayya._ledger.rows import item_rows
from papayya._redaction import credentials
from papayya._settings import Settings
from papayya._util.threads import result_of
from papayya.agents import Agent
from papayya.agents._json_data import as_data
from papayya.client.resources.items import AsyncItems
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.errors import PapayyaAPIError, UserError
from papayya.serve import schemas
from papayya.serve._http.auth import guarded_route
from papayya.serve._http.bodies import Json
from papayya.serve.requested_run import RequestedRun
from papayya.serve.triggers import TriggerReceiver
from papayya.worker.connections import Connections

MAX_BODY_BYTES = 32 * 2**20

_PROBLEMS = {
    401: "The key or the signature is missing.",
    403: "The key is wrong.",
    404: "There is no such agent, run or trigger.",
    409: "The run is being run, or was resumed, decided, cancelled or replayed; or the key is another's.",
    413: "The body is too large.",
    422: "The request is malformed.",
    503: "Temporal or the database is unavailable, or the server is stopping.",
}
_EVENTS = (
    'Lines of `data:`. `{"type": "token", "text"}` adds text, and `{"type": "reset", "text"}` takes that '
    'back, when an attempt has broken off. Then `{"type": "run"}` with the fields of RunResponse, or '
    '`{"type": "error", "status", "error", "run_id"}`. Last, `[DONE]`.'
)
_Key = Annotated[
    str | None, Header(description="With a message: the same key gives the same run, never a second.")
]


def create_app(
    agents: Iterable[Any], *, api_key: str | None, max_body_bytes: int = MAX_BODY_BYTES
) -> FastAPI:
    """Serves these `Agent` classes, and their and any `@agent` function's triggers.

    An instance is copied for each request. With `api_key=None`, anyone who can connect is let in.
    """
    if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
        raise UserError("api_key must be text that is not blank, or None to let anyone in.")
    credentials.hide(api_key)
    builders, receivers = _sorted_out(agents)
    app = FastAPI(
        title="papayya",
        version=importlib.metadata.version("papayya"),
        docs_url=None,  # Both pages would load their scripts from the internet.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    unkeyed = APIRouter(route_class=guarded_route(None, max_body_bytes))
    keyed = APIRouter(
        route_class=guarded_route(api_key, max_body_bytes),
        dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else None,
        responses=_problems(401, 403) if api_key else None,
    )

    def build(name: str) -> Agent:
        if name not in builders:
            raise PapayyaAPIError(
                404, f"There is no agent {name!r} here. GET /agents lists them: Agent classes, not functions."
            )
        return builders[name]()

    @unkeyed.get("/health", response_model=schemas.Health)
    async def health() -> Response:
        """Whether this process answers. `papayya doctor` checks what is behind it."""
        return Json({"status": "ok"})

    @keyed.get("/agents", response_model=schemas.Agents)
    async def list_agents() -> Response:
        return Json({"agents": sorted(builders)})

    @keyed.post(
        "/agents/{agent_name:path}/runs/stream",
        response_class=Response,
        responses={
            200: {"description": _EVENTS, "content": {"text/event-stream": {"schema": {"type": "string"}}}},
            **_problems(404, 409, 413, 422, 503),
        },
    )
    async def stream_run(agent_name: str, body: schemas.RunRequest, idempotency_key: _Key = None) -> Response:
        """The same as `create_run`, as server-sent events. Closing the connection cancels the run."""
        turn = await RequestedRun.checked(build(agent_name), body, idempotency_key)
        headers = {
            "Cache-Control": "no-store",
            "X-Accel-Buffering": "no",
            "Papayya-Run-Id": quote(turn.run_id),
        }
        return StreamingResponse(turn.events(), media_type="text/event-stream", headers=headers)

    @keyed.post(
        "/agents/{agent_name:path}/runs",
        response_model=schemas.RunResponse,
        responses=_problems(404, 409, 413, 422, 503),
    )
    async def create_run(agent_name: str, body: schemas.RunRequest, idempotency_key: _Key = None) -> Response:
        """Start or resume a run, and wait until it has ended or paused. A failed run is a 200 too."""
        return Json(await (await RequestedRun.checked(build(agent_name), body, idempotency_key)).payload())

    @keyed.get(
        "/agents/{agent_name:path}/runs/{run_id}",
        response_model=schemas.RunStanding,
        responses=_problems(404, 422, 503),
    )
    async def get_run(agent_name: str, run_id: str) -> Response:
        """How a run stands, wherever it is being run."""
        row = await result_of((await Database().open()).read(item_rows.get, run_id))
        served = {*builders, *(each.agent.name for each in receivers.values())}
        if row is None or row.agent != agent_name or agent_name not in served:
            raise PapayyaAPIError(404, f"Agent {agent_name!r} has no run {run_id!r} here.")
        record: Any = await AsyncItems(Settings.load()).get(run_id)
        calls = [
            {name: each[name] for name in schemas.Interruption.model_fields}
            for each in record["interruptions"]
        ]
        fields = {name: record[name] for name in schemas.RunStanding.model_fields}
        return Json({**fields, "output": as_data(record["output"]), "interruptions": calls})

    @unkeyed.post(
        "/triggers/{name}",
        status_code=202,
        response_model=schemas.Delivery,
        responses={
            200: {"model": schemas.Delivery, "description": "A duplicate."},
            **_problems(401, 404, 413, 422, 503),
        },
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": {}}}}},
    )
    async def deliver(name: str, request: Request) -> Response:
        """Submit the body as an input. Sign it as Standard Webhooks do, or with `X-Hub-Signature-256`."""
        if (receiver := receivers.get(name)) is None:
            raise PapayyaAPIError(404, f"There is no trigger {name!r}.")
        project = Connections.of(Settings.load())
        id, is_new = await project.call(
            receiver.receive(project, request.headers, await request.body()), Waiter(is_async=True)
        )
        return Json(
            {"agent": receiver.agent.name, "run_id": id, "duplicate": not is_new}, 202 if is_new else 200
        )

    app.include_router(unkeyed)
    app.include_router(keyed)
    return app


def _sorted_out(agents: Iterable[Any]) -> tuple[dict[str, Callable[[], Agent]], dict[str, TriggerReceiver]]:
    builders: dict[str, Callable[[], Agent]] = {}
    receivers: dict[str, TriggerReceiver] = {}
    if not isinstance(agents, Iterable) or isinstance(agents, str):
        raise UserError(f"create_app takes a list of agents, not {agents!r}.")
    for each in dict.fromkeys(agents.values() if isinstance(agents, Mapping) else agents):
        spec = None if isinstance(each, Agent) else each if isinstance(each, AgentSpec) else spec_of(each)
        if spec is None and not isinstance(each, Agent):
            raise UserError(f"create_app takes Agent classes and @agent functions, not {each!r}.")
        if (name := (spec or each).name) in builders:
            raise UserError(f"Two agents are called {name!r}. Give one another name.")
        if builder := spec.agent_class if spec else each._fresh_copy:
            builders[name] = builder
        for trigger in spec.triggers if spec else ():
            assert spec is not None
            if receivers.setdefault(trigger.name, receiver := TriggerReceiver(trigger, spec)) is not receiver:
                raise UserError(f"Two triggers are called {trigger.name!r}. Give one another name.")
    return builders, receivers


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": schemas.Problem, "description": _PROBLEMS[status]} for status in statuses}
