"""`client.agents`."""

from typing import TypedDict

from papayya.activities import steering
from papayya.client.resource import Blocking, Resource, blocking
from papayya.db import items, rates
from papayya.errors import PapayyaAPIError


class AgentResumed(TypedDict):
    agent_id: str
    pause_reason: str | None
    """What it had been paused for."""
    resumed_items: int


class AsyncAgents(Resource):
    async def resume(self, agent_id: str) -> AgentResumed:
        """Lift the rate fence and start a fresh window. The runs and items that it held go on."""
        if not await self._read(items.search, agent=str(agent_id), limit=1):
            raise PapayyaAPIError(404, f"No item of agent {agent_id!r} is in this ledger. Check the name.")
        reason = await self._read(rates.pause_reason, agent_id)
        resumed = await self._call(steering.resume_agent(await self._site(), agent_id))
        return AgentResumed(agent_id=agent_id, pause_reason=reason, resumed_items=resumed)


class Agents(Blocking):
    twin = AsyncAgents
    resume = blocking(AsyncAgents.resume)
