"""Reads for the pages of runs, tenants and agents."""

from dataclasses import dataclass
from typing import Any

from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import figures, listings, summaries
from papayya._ledger.reports.figures import RECENT_DAYS, Figures, Totals
from papayya._ledger.rows import decision_rows
from papayya.client._dashboard.pagination import Page
from papayya.client._dashboard.query_cache import CachingResource
from papayya.client._queries import run_facts
from papayya.client.ledger_values import RunRow
from papayya.durable._records.client_records import decision_record
from papayya.errors import UnknownRun
from papayya.workflows.messages import slots_by_agent

_PAGE_SIZE = 25
_TENANTS_PER_PAGE = 100


@dataclass(frozen=True)
class RunList:
    runs: Page[RunRow]
    summaries: list[summaries.RunSummary]
    singles: set[str]
    """The ids of the runs that are only one item, created directly."""
    figures: Figures | None
    """The figures of the last `days` days. Only the first page has them."""
    days: int = RECENT_DAYS


@dataclass(frozen=True)
class RunDetail:
    facts: run_facts.RunFacts
    total: Totals
    figures: Figures


@dataclass(frozen=True)
class TenantList:
    run: RunRow | None
    tenants: Page[tuple[str | None, Totals]]
    count: int
    """How many tenants there are, on all pages."""
    highest_nanos: int
    """What the most expensive tenant of all has cost."""
    previous: int
    """Where the previous page starts."""
    days: int = RECENT_DAYS


@dataclass(frozen=True)
class AgentList:
    agents: list[tuple[str, tuple[str, Totals]]]
    """Each agent's name, with the time of its latest activity and its totals. The latest comes first."""
    slots: dict[str, int]
    """How many items the running workers can take at once, by agent."""
    paused: dict[str, str]
    """The rate fence's reason for each agent that it has paused."""
    decisions: list[dict[str, Any]]
    """The decisions about whole agents, oldest first. Each is a `DecisionRecord` with an `agent`."""


class RunViews(CachingResource):
    async def newest(self, agent: str | None, before: str | None) -> RunList:
        """A page of the runs that were created before a time, newest first."""
        limit = _PAGE_SIZE + 1
        found = await self._read(summaries.newest, agent=agent, item_id=None, limit=limit, before=before)
        runs = Page(found, _PAGE_SIZE)
        summed = [summary for run in runs if (summary := await self._read_cached(summaries.summary, run.id))]
        singles = await self._read(listings.single_item_runs, [run.id for run in runs])
        recent = None if before else await self._read_cached(figures.figures, None, agent)
        return RunList(runs, summed, singles, recent)

    async def detail(self, id: str) -> RunDetail:
        facts = await self._read_cached(run_facts.read, id, self._settings.task_queue)
        return RunDetail(
            facts, Totals.of_run(facts.summary), await self._read_cached(figures.figures, id, None)
        )

    async def find(self, id: str) -> RunRow:
        if (run := await self._read(summaries.find, id)) is None:
            raise UnknownRun(id)
        return run

    async def summary(self, id: str) -> summaries.RunSummary:
        """A run as it is now, never from the cache."""
        if (summary := await self._read(summaries.summary, id)) is None:
            raise UnknownRun(id)
        return summary

    async def tenants(
        self, run_id: str | None, agent: str | None, *, is_recent: bool, name: str | None, start: int
    ) -> TenantList:
        """A page of the tenants whose names contain `name`, in any case. `start` counts from 0."""
        run = None if run_id is None else await self.find(run_id)
        found = await self._read_cached(figures.by_tenant, run_id, agent, is_recent)
        highest_nanos = found[0][1].tally.nanos if found else 0
        if name:
            found = [each for each in found if name.casefold() in (each[0] or "").casefold()]
        page, previous = Page(found[start:], _TENANTS_PER_PAGE), max(start - _TENANTS_PER_PAGE, 0)
        return TenantList(run, page, len(found), highest_nanos, previous)

    async def agents(self) -> AgentList:
        """Every agent that has an item in the ledger, or that a running worker has."""
        slots = slots_by_agent(self._settings.task_queue, await self._read(hosts.served_queues))
        found = dict.fromkeys(slots, ("", Totals())) | await self._read_cached(figures.by_agent)
        agents = sorted(found.items(), key=lambda pair: pair[1][0], reverse=True)
        made = await self._read(decision_rows.of_run, None)
        decisions = [{**decision_record(each), "agent": each["agent"]} for each in made]
        return AgentList(agents, slots, await self._read(rate_fence.paused_agents), decisions)
