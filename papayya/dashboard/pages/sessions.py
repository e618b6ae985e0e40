"""The list of sessions at `/sessions`, and one session's messages at `/session`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest


async def sessions(request: PageRequest) -> dict[str, Any]:
    return {"sessions": await request.client.store_views.sessions(request.get("before"))}


async def session(request: PageRequest) -> dict[str, Any]:
    id = request["id"]
    return {"id": id, "messages": await request.client.store_views.messages(id, request.number("before"))}
