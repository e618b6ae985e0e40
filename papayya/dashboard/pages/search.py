"""The items and runs that match an id, at `/search`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest


async def search(request: PageRequest) -> dict[str, Any]:
    items, runs = await request.client.run_views.search(text := request["q"].strip())
    return {"q": text, "items": items, "runs": runs}
