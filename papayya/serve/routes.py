"""The HTTP server's routes. Each route's docstring is its description in the OpenAPI document."""

import importlib.metadata
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request
from fastapi.responses import Response, StreamingResponse
from fastapi.security import HTTPBearer

from papayya._settings import Settings
from papayya.agents import Agent
from papayya.agents._json_data import as_data
from papayya.client.resources.items import AsyncItems
from papayya.client.served_runs import ServedRuns
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.errors import BadArgument, NotFound, PapayyaAPIError, UserError
from papayya.serve import background_runs, permissions, schemas
from papayya.serve._http.auth import CurrentCaller, for_roles, guarded_route
from papayya.serve._http.bodies import Json
from papayya.serve._http.callers import Caller, Gate
from papayya.serve.people import Authenticate, Role
from papayya.serve.requested_run import RequestedRun
from papayya.serve.triggers import TriggerReceiver

MAX_BODY_BYTES = 32 * 2**20

_PROBLEMS = {
    401: "The key, the sign-in or the signature is missing.",
    403: "The key is wrong, the caller lacks the role, or the session is another user's.",
    404: "There is no such agent, run or trigger.",
    409: "The run's state does not allow this, or the idempotency key belongs to another request.",
    413: "The body is too large.",
    422: "The request is malformed.",
    503: "Temporal or the database is unavailable, or the server is stopping.",
}
_EVENTS = (
    'Lines of `data:`. `{"type": "token", "text"}` adds text, and `{"type": "reset", "text"}` takes that '
    'back, when an attempt has broken off. Then `{"type": "run"}` with the fields of RunResponse, or '
    '`{"type": "error", "status", "error", "run_id"}`. Last, `[DONE]`.'
)
_FOLLOWED = (
    "The same events, each with an `id:`, and also `tool_call`, `tool_result`, `approval`, `question`, "
    "`approval_closed` and `question_closed`. The stream stays open while the run waits for a person."
)
_STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_Key = Annotated[
    str | None, Header(description="With a message: the same key gives the same run, never a second.")
]
_By = Annotated[str | None, Query(max_length=schemas.MAX_BY_CHARACTERS, description=schemas.BY)]


def create_app(
    agents: Iterable[Any],
    *,
    api_key: str | None,
    authenticate: Authenticate | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """Make the FastAPI app that `papayya serve` runs, to mount it or to serve it yourself.

    Args:
        agents: `Agent` classes or instances, whose runs are served under `/agents`. Each request gets
            its own instance, or its own copy of yours. The triggers of these classes, and of any `@agent`
            functions among them, are served under `/triggers`. A function's items can be read,
            sent events and cancelled under `/agents`, but not started there.
        api_key: The bearer token that lets a caller do everything under `/agents`. With `None` and no
            `authenticate`, anyone who can connect is let in. A trigger checks its own signature instead.
        authenticate: A sync or async function that takes a request, and returns its `Person` or `None`.
            A `TrustedProxy` is one. People are then held to their roles, and to their own sessions.
        max_body_bytes: The largest request body, 32 MiB by default. A larger one gets a 413.

    Raises:
        UserError: `api_key` is blank, `authenticate` is not callable, something in `agents` is not an
            agent, or two agents or two triggers have the same name.
        PapayyaError: A trigger's secret is missing from the environment.

    Example:
        ```python
        from papayya.serve import create_app, resolve_api_key

        app = create_app([Support], api_key=resolve_api_key(no_auth=False))
        ```
    """
    gate = Gate(api_key, authenticate)
    builders, receivers, served = _by_name(agents)
    app = FastAPI(
        title="papayya",
        version=importlib.metadata.version("papayya"),
        docs_url=None,  # Both pages would load their scripts from the internet.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    unkeyed = APIRouter(route_class=guarded_route(None, max_body_bytes))
    keyed = APIRouter(
        route_class=guarded_route(gate, max_body_bytes),
        dependencies=[Depends(HTTPBearer(auto_error=False))] if gate.key else None,
        responses=None if gate.is_open else _problems(401, 403),
    )

    def build(name: str) -> Agent:
        if name not in builders:
            hint = "GET /agents lists them: Agent classes, not functions."
            raise NotFound(f"There is no agent {name!r} here. {hint}")
        return builders[name]()

    async def permitted(caller: Caller, agent: Agent, body: schemas.RunRequest) -> schemas.RunRequest:
        return await permissions.checked_request(caller, agent.name, body, has_hook=gate.hook is not None)

    async def items_with(agent_name: str, run_id: str, caller: Caller, role: Role, verb: str) -> AsyncItems:
        """The client's items, once the run is known to be served here, and open to the caller."""
        settings = Settings.load()
        if await ServedRuns(settings).agent_of(run_id) != agent_name or agent_name not in served:
            raise permissions.no_such_run(agent_name, run_id)
        await permissions.require_own_or(caller, role, agent_name, run_id, to=f"{verb} another user's run")
        return AsyncItems(settings)

    @unkeyed.get("/health", response_model=schemas.Health)
    async def health() -> Response:
        """Whether this process answers. `papayya doctor` checks what is behind it."""
        return Json({"status": "ok"})

    @keyed.get("/agents", response_model=schemas.Agents, openapi_extra=for_roles("user", "viewer"))
    async def list_agents() -> Response:
        return Json({"agents": sorted(builders)})

    @keyed.post(
        "/agents/{agent_name:path}/runs/stream",
        response_class=Response,
        openapi_extra=for_roles("user", "approver"),
        responses={
            200: _event_stream(_EVENTS),
            **_problems(404, 409, 413, 422, 503),
        },
    )
    async def stream_run(
        agent_name: str, body: schemas.RunRequest, caller: CurrentCaller, idempotency_key: _Key = None
    ) -> Response:
        """The same as `create_run`, as server-sent events. Closing the connection cancels the run."""
        body = await permitted(caller, agent := build(agent_name), body)
        run = await RequestedRun.checked(agent, body, idempotency_key, caller.id)
        may_cancel = body.message is not None or await permissions.is_own_or(caller, "operator", run.run_id)
        headers = {**_STREAM_HEADERS, "Papayya-Run-Id": quote(run.run_id)}
        return StreamingResponse(
            run.events(may_cancel=may_cancel), media_type="text/event-stream", headers=headers
        )

    @keyed.post(
        "/agents/{agent_name:path}/runs",
        response_model=schemas.RunResponse,
        openapi_extra=for_roles("user", "approver"),
        responses={
            202: {"model": schemas.Accepted, "description": "A worker will make the run."},
            **_problems(404, 409, 413, 422, 503),
        },
    )
    async def create_run(
        agent_name: str, body: schemas.RunRequest, caller: CurrentCaller, idempotency_key: _Key = None
    ) -> Response:
        """Start or resume a run, and wait until it has ended or paused. A failed run is a 200 too."""
        body = await permitted(caller, agent := build(agent_name), body)
        if body.background:
            id = await background_runs.submit(agent, body, idempotency_key, caller.id)
            return Json({"agent": agent_name, "run_id": id}, 202)
        return Json(await (await RequestedRun.checked(agent, body, idempotency_key, caller.id)).payload())

    @keyed.get(
        "/agents/{agent_name:path}/runs/{run_id}/events",
        response_class=Response,
        openapi_extra=for_roles("user", "viewer"),
        responses={200: _event_stream(_FOLLOWED), **_problems(404, 422, 503)},
    )
    async def follow_run(
        agent_name: str,
        run_id: str,
        caller: CurrentCaller,
        after: Annotated[int, Query(ge=0, lt=2**31, description="The id of the last event read.")] = 0,
        last_event_id: Annotated[
            int | None, Header(ge=0, lt=2**31, description="It overrides `after`.")
        ] = None,
    ) -> Response:
        """A run's events from any position, as server-sent events. Closing the connection cancels nothing."""
        items = await items_with(agent_name, run_id, caller, "viewer", "read")
        events = items.events(run_id, after=after if last_event_id is None else last_event_id)
        lines = background_runs.server_sent(events, run_id)
        return StreamingResponse(lines, media_type="text/event-stream", headers=_STREAM_HEADERS)

    @keyed.post(
        "/agents/{agent_name:path}/runs/{run_id}/events",
        response_model=schemas.EventReceipt,
        openapi_extra=for_roles("user", "approver"),
        responses=_problems(404, 409, 413, 422, 503),
    )
    async def send_event(
        agent_name: str,
        run_id: str,
        body: schemas.EventRequest,
        caller: CurrentCaller,
        idempotency_key: Annotated[str | None, Header(description="A run takes one event for each.")] = None,
    ) -> Response:
        """Send an event to a run's `wait_for`, or answer its question. Data that does not fit gets a 422."""
        if body.name is not None:  # An event, such as "paid", states a fact that the run will act on.
            caller.require("operator", to="send an event")
        by = caller.name_for("by", body.by)
        items = await items_with(agent_name, run_id, caller, "approver", "answer")
        try:
            if body.name is None:
                return Json(await items.answer(run_id, body.data, question_id=body.question_id, by=by))
            return Json(
                await items.send(run_id, body.name, body.data, idempotency_key=idempotency_key, by=by)
            )
        except BadArgument as error:
            raise PapayyaAPIError(422, error.message) from None

    @keyed.post(
        "/agents/{agent_name:path}/runs/{run_id}/cancel",
        response_model=schemas.RunStanding,
        openapi_extra=for_roles("user", "operator"),
        responses=_problems(404, 409, 422, 503),
    )
    async def cancel_run(agent_name: str, run_id: str, caller: CurrentCaller, by: _By = None) -> Response:
        """Stop a run that has not finished, wherever it is being run."""
        items = await items_with(agent_name, run_id, caller, "operator", "cancel")
        return _standing(await items.cancel(run_id, by=caller.name_for("by", by)))

    @keyed.get(
        "/agents/{agent_name:path}/runs/{run_id}",
        response_model=schemas.RunStanding,
        openapi_extra=for_roles("user", "viewer"),
        responses=_problems(404, 422, 503),
    )
    async def get_run(agent_name: str, run_id: str, caller: CurrentCaller) -> Response:
        """How a run stands, wherever it is being run."""
        return _standing(await (await items_with(agent_name, run_id, caller, "viewer", "read")).get(run_id))

    @unkeyed.post(
        "/triggers/{name}",
        status_code=202,
        response_model=schemas.Delivery,
        responses={
            200: {"model": schemas.Delivery, "description": "A duplicate."},
            204: {"description": "GitHub's ping, which starts nothing."},
            **_problems(401, 404, 413, 422, 503),
        },
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": {}}}}},
    )
    async def deliver(name: str, request: Request) -> Response:
        """Submit the body as an input. Sign it as Standard Webhooks do, or with `X-Hub-Signature-256`."""
        if (receiver := receivers.get(name)) is None:
            raise NotFound(f"There is no trigger {name!r}.")
        if (received := await receiver.receive(request.headers, await request.body())) is None:
            return Response(status_code=204)
        id, is_new = received
        delivery = {"agent": receiver.agent.name, "run_id": id, "duplicate": not is_new}
        return Json(delivery, 202 if is_new else 200)

    app.include_router(unkeyed)
    app.include_router(keyed)
    return app


def _by_name(
    agents: Iterable[Any],
) -> tuple[dict[str, Callable[[], Agent]], dict[str, TriggerReceiver], set[str]]:
    """A function that builds each served `Agent`, a receiver for each trigger, and every agent's name."""
    names: set[str] = set()
    builders: dict[str, Callable[[], Agent]] = {}
    receivers: dict[str, TriggerReceiver] = {}
    if not isinstance(agents, Iterable) or isinstance(agents, str):
        raise UserError(f"create_app takes a list of agents, not {agents!r}.")
    for each in dict.fromkeys(agents.values() if isinstance(agents, Mapping) else agents):
        spec = None if isinstance(each, Agent) else each if isinstance(each, AgentSpec) else spec_of(each)
        if spec is None and not isinstance(each, Agent):
            raise UserError(f"create_app takes Agent classes and @agent functions, not {each!r}.")
        if (name := (spec or each).name) in names:
            raise UserError(f"Two agents are called {name!r}. Give one another name.")
        names.add(name)
        if builder := spec.agent_class if spec else each._fresh_copy:
            builders[name] = builder
        for trigger in spec.triggers if spec else ():
            assert spec is not None
            if receivers.setdefault(trigger.name, receiver := TriggerReceiver(trigger, spec)) is not receiver:
                raise UserError(f"Two triggers are called {trigger.name!r}. Give one another name.")
    return builders, receivers, names


def _standing(record: Any) -> Response:
    calls = [_fields_of(schemas.Interruption, each) for each in record["interruptions"]]
    fields = _fields_of(schemas.RunStanding, record)
    return Json({**fields, "output": as_data(record["output"]), "interruptions": calls})


def _event_stream(description: str) -> dict[str, Any]:
    return {"description": description, "content": {"text/event-stream": {"schema": {"type": "string"}}}}


def _fields_of(model: Any, record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in model.model_fields}


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": schemas.Problem, "description": _PROBLEMS[status]} for status in statuses}
