"""Warns when a budget cannot work, because papayya sees none of an agent's model calls."""

from papayya._util.log import logger
from papayya._util.recent import Recent
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._steps.waiter import Waiter

_settled_agents: set[str] = set()
"""The agents that have been warned about, or that have been seen to call a model."""
_uncapped_runs = Recent[str, bool](1000)


async def warn_if_nothing_was_seen(attempt: ItemAttempt, waiter: Waiter) -> None:
    """Warn, once for each agent, if an item under a budget or a cap completes without a model call."""
    agent, run = attempt.checkpoint.agent, attempt.checkpoint.invocation_id
    if agent in _settled_agents or attempt.ending is not None:
        return
    if any(
        each.kind == "llm" or each.llm_provider_shape or not each.cost_priced
        for each in attempt.records.ended()
    ):
        _settled_agents.add(agent)
        return
    if attempt.limits.budget_nanos is None:
        if run is None or _uncapped_runs.get(run):
            return
        if not await waiter.result(attempt.backend.has_cap()):
            _uncapped_runs.put(run, True)
            return
    if agent not in _settled_agents:
        _settled_agents.add(agent)
        logger.warning(
            "Item %s of agent %r is under a budget, but papayya saw no model call in it, so the budget "
            "counted nothing. papayya sees the requests that httpx2 or httpx send from the item's own thread "
            "or tasks, unless PAPAYYA_CAPTURE=0. With any other library, such as boto3, aiohttp or requests, "
            "return the provider's response from a function under @papayya.llm.",
            attempt.id,
            agent,
        )
