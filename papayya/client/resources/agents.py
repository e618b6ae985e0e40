"""`client.agents`."""

from typing import TypedDict

from papayya._control import operator_actions
from papayya._ledger.limits import rate_fence
from papayya._ledger.rows import item_rows
from papayya.client.resources.base import Blocking, Resource, blocking
from papayya.errors import PapayyaAPIError


class AgentResumed(TypedDict):
    agent_id: str
    pause_reason: str | None
    """What it had been paused for."""
    resumed_items: int


class AsyncAgents(Resource):
    async def resume(self, agent_id: str) -> AgentResumed:
        """Lift the rate fence and start a fresh window. The runs and items that it held go on."""
        if not await self._read(item_rows.search, agent=str(agent_id), limit=1):
            raise PapayyaAPIError(404, f"No item of agent {agent_id!r} is in this ledger. Check the name.")
        reason = await self._read(rate_fence.pause_reason, agent_id)
        resumed = await self._call(operator_actions.resume_agent(await self._workflows(), agent_id))
        return AgentResumed(agent_id=agent_id, pause_reason=reason, resumed_items=resumed)


class Agents(Blocking):
    twin = AsyncAgents
    resume = blocking(AsyncAgents.resume)
