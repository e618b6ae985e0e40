"""The run of a command, which repeating the command continues, so that nothing is paid for twice."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from papayya._ledger.commands import replays
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya.client._local_runs import run_choice
from papayya.client._local_runs.code_digest import code_digest
from papayya.client._local_runs.local_run import LocalRun
from papayya.client._queries import item_results
from papayya.client._queries.run_facts import find_run
from papayya.durable._records.client_records import item_record
from papayya.durable._records.record_types import ItemRecord
from papayya.durable.agent_spec import AgentSpec
from papayya.worker.connections import Connections

_POLL_SECONDS = 0.3


class CommandRun(LocalRun):
    """A run that is found again by its source. Every method blocks.

    Unless the user has named the run, it continues the unfinished run over the same source, and `choice`
    says what it found. `fingerprints` are those of a file's rows.
    """

    keeps_outputs = False

    def __init__(
        self,
        agent: AgentSpec,
        run: RunRow,
        *,
        is_named: bool,
        fingerprints: Iterable[str] | None = None,
        direct: bool = False,
    ) -> None:
        connections = Connections.current()
        if run.reuses:
            run = run_choice.with_reuse(connections, run, run.reused_ids[0])
        host = connections.run(connections.host())
        run = replace(run, host_id=host.id, code_digest=code_digest(agent))
        if is_named:
            self.choice = run_choice.named_run(connections, run)
        else:
            run, self.choice = run_choice.choose_run(connections, run, fingerprints)
        super().__init__(agent, run, call_style="input", direct=direct, skips_dismissed=not direct)
        self.source, self._own_ledger = run.source, host.workflows.ledger
        self._read, self._write = connections.read, self._own_ledger.write

    @property
    def has_code_changed(self) -> bool:
        """Whether the run is being continued under other code than it began with."""
        return bool(self.choice.continued and self.choice.continued.has_other_code(self._run.code_digest))

    def wait_for_other_callers(self) -> Iterator[str]:
        """Become the run's only caller. Yield the id of each other caller that has to stop first."""
        awaited = None
        while other := self._write(run_rows.claim_for_caller, self._run).result():
            if other != awaited:
                yield (awaited := other)
            while self._read(find_run, self.id).host_id == other and self._read(hosts.is_alive, other):
                time.sleep(_POLL_SECONDS)

    def mark_delivered(self) -> None:
        """Record that the user has every result, so that the same command next starts a new run."""
        self._write(run_rows.update, self.id, delivered=True).result()


class SingleInputRun(CommandRun):
    """The run of `papayya run` over one input."""

    def __init__(self, agent: AgentSpec, value: Any, run: RunRow, *, is_named: bool) -> None:
        source = f"input {digests.fingerprint(values.encode(value))}"
        super().__init__(agent, replace(run, source=source, planned=1), is_named=is_named, direct=True)
        [self.element] = self.plan([(value, None, None, None)])

    def result(self) -> item_results.ItemResult:
        return self._read(item_results.read, [self.element.id]).get(self.element.id, item_results.NOT_STARTED)

    def item(self) -> tuple[item_rows.ItemRow, ItemRecord] | None:
        """Return the item, or the replay that stands in for it. `None` if it has not started."""
        if (row := self._read(item_rows.get, self.element.id)) is None:
            return None
        [(row, stored)] = self._read(item_rows.with_values, [self._read(replays.current_version, row).id])
        return row, item_record(row, stored, None, self._read(approval_rows.pending, row.id))
