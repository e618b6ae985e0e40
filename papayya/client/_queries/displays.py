"""The reads that only the command line's displays need. Every method blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from papayya._ledger.commands import caller_runs
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries, triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import RUN_FINISHED, ItemStatus
from papayya.client._queries import blocked_work, item_results, run_facts, triage_targets
from papayya.client._queries.projection import Projection, project
from papayya.client.replay_runs import ReplayRequest
from papayya.client.resources.base import check_choice
from papayya.durable._records import entries, ledger_rows
from papayya.durable.types import TaskEntry
from papayya.errors import NotFound
from papayya.worker.connections import Connections
from papayya.workflows.messages import agent_queue


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A cluster of items, with the facts that decide how to deal with it."""

    cluster: triage.Cluster
    run: run_rows.RunRow | None = None
    """The run of the cluster's example, unless that item was created directly."""
    paused_run: summaries.RunSummary | None = None
    """Set if all the items are paused within one run, and that run is paused too."""
    has_worker: bool = False


@dataclass(frozen=True)
class TriageSection:
    """The largest problems of one kind, with the number and the total of all those of that kind."""

    problems: list[Problem]
    problem_count: int
    total: summaries.Tally


class Displays:
    def __init__(self, connections: Connections) -> None:
        self._read, self._task_queue = connections.read, connections.settings.task_queue

    def run(self, id: str) -> run_rows.RunRow:
        return self._read(run_facts.find_run, id)

    def run_summary(self, id: str) -> summaries.RunSummary:
        return self._read(summaries.summarise, self.run(id))

    def facts(self, id: str) -> run_facts.RunFacts:
        return self._read(run_facts.read, id, self._task_queue)

    def why_unpriced(self, run_id: str) -> str:
        return self._read(run_facts.why_unpriced, run_id)

    def item_ids(self, run_id: str) -> list[str]:
        """Return the ids of a run's items, oldest first."""
        return [row.id for row in reversed(self._read(item_rows.search, run_id=run_id))]

    def results_with_rows(self, run_id: str) -> Iterator[tuple[Any, item_results.ItemResult]]:
        """Yield each item's row of the run's file, with its result, in the order of the rows."""
        yield from item_results.with_rows(self._read, self._read(caller_runs.in_row_order, run_id))

    def projection(self, run_id: str, rows: int, concurrency: int) -> Projection | None:
        return self._read(project, run_id, rows, concurrency)

    def child_runs(self, item: str) -> list[summaries.RunSummary]:
        return self._read(summaries.of_children, item)

    def is_for_workers(self, item: str) -> bool:
        """Whether a worker could continue the item, which needs its call to have been stored."""
        row = self._read(item_rows.get, item)
        return bool(row and row.call_style)

    def steps(self, item: str) -> tuple[list[TaskEntry], list[TaskEntry]]:
        """Return the entries of the item's steps that have ended, and those of the steps that have not."""
        return entries.split(self._read(ledger_rows.load_entries, item))

    def count_replayable(self, request: ReplayRequest) -> int:
        check_choice("outcome", request.outcome, triage.OUTCOMES)
        return self._read(triage.total, request.slice)

    def targets(self, id: str, selection: triage_targets.Selection) -> triage_targets.Targets:
        return self._read(triage_targets.find, id, selection)

    def problems_of_run(self, run_id: str, limit: int) -> list[Problem]:
        return self._problems(triage.Slice(run_id=run_id, kind="all"), limit)

    def triage_sections(
        self, *, run_id: str | None, agent: str | None, tenant: str | None, limit: int
    ) -> dict[str, TriageSection]:
        """Return a section for each of the kinds `dlq`, `waiting` and `detached` that has any problem."""
        if (agent or tenant) and not self._read(item_rows.search, agent=agent, partition_key=tenant, limit=1):
            raise NotFound("No item matches that --agent or --tenant. Check its spelling.")
        sections = {}
        for kind in ("dlq", "waiting", "detached"):
            slice = triage.Slice(run_id=run_id, agent=agent, partition_key=tenant, kind=kind)
            if problems := self._problems(slice, limit):
                sections[kind] = TriageSection(problems, *self._read(triage.size, slice))
        return sections

    def paused_runs(self, *, run_id: str | None, agent: str | None) -> list[summaries.RunSummary]:
        found = (run for run in self._read(run_rows.paused) if run_id in (None, run.id))
        summed = (self._read(summaries.summarise, run) for run in found if agent in (None, run.agent))
        return [summary for summary in summed if summary.status not in RUN_FINISHED]

    def blocked(self, *, run_id: str | None, agent: str | None) -> list[blocked_work.BlockedWork]:
        found = (each for each in self._read(blocked_work.find) if agent in (None, each.agent))
        return [each for each in found if run_id in (None, each.run.id if each.run else each.example)]

    def _problems(self, slice: triage.Slice, limit: int) -> list[Problem]:
        served, problems = self._read(hosts.served_queues), []
        for cluster in self._read(triage.clusters, slice, limit):
            row, paused_run = cluster.example, None
            run = self._read(run_rows.get, row.run_id)
            if run and run.fence and cluster.runs == 1 and row.status == ItemStatus.PAUSED:
                paused_run = self._read(summaries.summarise, run)
            has_worker = agent_queue(self._task_queue, row.agent) in served
            problems.append(Problem(cluster=cluster, run=run, paused_run=paused_run, has_worker=has_worker))
        return problems
