"""`client.agents`: acts on all the work of one agent."""

from typing import TypedDict

from papayya._control import operator_actions
from papayya._ledger.limits import rate_fence
from papayya._ledger.rows import decision_rows, item_rows
from papayya.client.resources.base import Blocking, Resource, blocking, checked_by
from papayya.errors import NotFound


class AgentResumed(TypedDict):
    agent_id: str
    pause_reason: str | None
    """Why the agent had been paused, or `None` if it was not."""
    resumed_items: int


class AsyncAgents(Resource):
    """Acts on all the work of one agent."""

    async def resume(self, agent_id: str, *, by: str | None = None) -> AgentResumed:
        """Lift the agent's rate fence, so that the runs and items that it paused go on.

        The fence then starts a fresh window, in which earlier failures do not count.

        Args:
            agent_id: The agent's name.
            by: Who decided, for the record.

        Raises:
            PapayyaAPIError: 404 if the ledger has no item of this agent.
        """
        if not await self._read(item_rows.search, agent=str(agent_id), limit=1):
            raise NotFound(f"No item of agent {agent_id!r} is in this ledger. Check the name.")
        reason = await self._read(rate_fence.pause_reason, agent_id)
        workflows = await self._workflows()
        await self._write(decision_rows.add_for_run, agent_id, None, "resume", checked_by(by))
        resumed = await self._call(operator_actions.resume_agent(workflows, agent_id))
        return AgentResumed(agent_id=agent_id, pause_reason=reason, resumed_items=resumed)


class Agents(Blocking):
    """Acts on all the work of one agent."""

    _async_class = AsyncAgents
    resume = blocking(AsyncAgents.resume)
