"""A replay whose items this process runs, as `papayya replay --app` does."""

from collections.abc import Iterator, Mapping

from papayya._ledger.commands import replays, submissions
from papayya._ledger.reports import triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._serialization import values
from papayya.client import replay_runs
from papayya.client._local_runs.element_ids import Element
from papayya.client._local_runs.local_run import LocalRun
from papayya.client._queries.run_facts import find_run
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import CallsNotStored, InputError, UnknownItem
from papayya.worker.connections import Connections

_PAGE = 50
_DEFAULT_CONCURRENCY = 10


class HostedReplay(LocalRun):
    """The new run of a replay. While this process is its caller, no worker is given any of its items.

    Call `store`, then `run` with `elements`, and then `hand_over`. All of them block.
    """

    keeps_outputs = False

    def __init__(self, request: replay_runs.ReplayRequest, agents: Mapping[str, AgentSpec], app: str) -> None:
        connections = Connections.current()
        run_id = request.run_id
        if request.item is None:
            connections.read(replays.check_stored, request.slice)
        elif (child := connections.read(item_rows.get, request.item)) and child.root_id:
            root = connections.read(item_rows.get, child.root_id)  # It is what is replayed.
            run_id = root.run_id if root else run_id
        source = connections.read(find_run, run_id)
        if source.agent not in agents:
            raise InputError(f"{app} has no agent {source.agent!r}. Give --app the file that defines it.")
        host = connections.run(connections.host())
        self._request, self._workflows = request, host.workflows
        run = replay_runs.run_for(source, request, self._workflows.task_queue, app, host.id)
        self.concurrency = run.concurrency_cap or _DEFAULT_CONCURRENCY
        super().__init__(agents[source.agent], run)

    def store(self) -> int:
        """Write the run and its items to the ledger, and return how many items there are."""
        ledger = self._workflows.ledger
        ledger.write(run_rows.create, self._run).result()
        try:
            if self._request.item is None:
                self._connections.run(replay_runs.add_items(ledger, self._run, self._request))
            else:
                self._add_item(self._request.item)
        finally:
            if count := self._connections.read(triage.total, triage.Slice(run_id=self.id)):
                ledger.write(run_rows.update, self.id, exhausted=True).result()
            else:
                ledger.write(submissions.withdraw, self.id).result()
        if not count:
            raise CallsNotStored
        return count

    def elements(self) -> Iterator[Element]:
        after = 0
        while page := self._connections.read(item_rows.of_run, self.id, after, _PAGE):
            for row, stored in self._connections.read(item_rows.with_values, [id for _, id in page]):
                value = values.loads(stored.input)
                yield Element(row.id, value, row.item_id, row.partition_key, row.call_style)
            after = page[-1][0]

    def hand_over(self) -> None:
        """Start the run's workflow, which gives any unfinished item to workers, and closes the run."""
        self._connections.run(self._workflows.start_run(self._run))

    async def begin(self, waiter: Waiter) -> None:
        self._ledger = self._workflows.ledger

    async def end(self, waiter: Waiter) -> None:
        """There is nothing to record, since the run's workflow closes it."""

    def _add_item(self, id: str) -> None:
        if (source := self._connections.read(item_rows.get, id)) is None:
            raise UnknownItem(id)
        self._workflows.ledger.write(
            replays.replay,
            id,
            task_queue=self._workflows.task_queue,
            run_id=self.id,
            queue_position=1,
            from_step=self._request.from_step,
            fresh=self._request.fresh,
            force=self._request.force,
            by=self._request.by,
        ).result()
        self._connections.run(replay_runs.close_source(self._workflows, source))
