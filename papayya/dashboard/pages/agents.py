"""The list of agents at `/agents`."""

from typing import Any

from papayya.dashboard.page_request import PageRequest


async def agents(request: PageRequest) -> dict[str, Any]:
    return vars(await request.client.run_views.agents())
