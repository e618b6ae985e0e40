"""The list of traces at `/traces`, and one trace at `/trace`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest
from papayya.errors import NotFound
from papayya.tracing import trace_store


async def traces(request: PageRequest) -> dict[str, Any]:
    filters = {name: request.get(name) for name in ("agent", "status", "session")}
    found = await request.client.store_views.traces(request.get("before"), filters)
    return {"traces": found, "filters": filters}


async def trace(request: PageRequest) -> dict[str, Any]:
    if (found := await trace_store.traces().get(request["id"])) is None:
        raise NotFound(f"There is no trace {request['id']!r}.")
    return {"trace": found}
