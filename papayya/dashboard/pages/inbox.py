"""Everything that waits for a person at `/inbox`, and the items with one cause at `/cluster`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest


async def inbox(request: PageRequest) -> dict[str, Any]:
    return vars(await request.client.inbox_views.contents(request.number("before")))


async def cluster(request: PageRequest) -> dict[str, Any]:
    id, reads = request["id"], request.client.inbox_views
    items = await reads.cluster_items(id, request.number("before"))
    return {"id": id, "items": items, "cluster": await reads.cluster(id)}
