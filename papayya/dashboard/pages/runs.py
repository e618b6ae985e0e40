"""The list of runs at `/`, and one run at `/run`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest


async def runs(request: PageRequest) -> dict[str, Any]:
    agent = request.get("agent")
    return {"agent": agent, **vars(await request.client.run_views.newest(agent, request.get("before")))}


async def run(request: PageRequest) -> dict[str, Any]:
    show = request.get("show") or "all"
    detail = await request.client.run_views.detail(request["id"], show, request.number("before"))
    return {"show": show, **vars(detail)}
