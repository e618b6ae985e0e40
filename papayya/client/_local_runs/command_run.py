"""The run of `papayya run`, which repeating the command continues."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from papayya._ledger.commands import replays
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._serialization import values
from papayya._serialization.digests import fingerprint
from papayya._settings import Settings
from papayya.client._local_runs.local_run import LocalRun, new_run
from papayya.client._local_runs.run_choice import RunChoice, choose_run
from papayya.client._queries import item_results
from papayya.client._queries.run_facts import find_run
from papayya.durable._records.client_records import ItemRecord, item_record
from papayya.durable.agent_spec import AgentSpec
from papayya.worker.connections import Connections

_POLL_SECONDS = 0.3
_NOT_STARTED = {**dict.fromkeys(item_results.COLUMNS), "status": "queued", "reason": "not started"}


@dataclass(frozen=True)
class InputRow:
    """One input, with the key and the tenant that its row gives it."""

    value: Any
    key: str | None = None
    tenant: str | None = None


class CommandRun(LocalRun):
    """A run over the rows of a file, or over one input. Every method blocks.

    Without a `run_id`, it continues the unfinished run over the same rows, and `choice` says what it found.
    """

    def __init__(
        self,
        agent: AgentSpec,
        rows: Sequence[InputRow],
        *,
        app: str,
        file: Path | None,
        run_id: str | None,
        budget_usd: float | None,
    ) -> None:
        connections, inputs = Connections.of(Settings.load()), [row.value for row in rows]
        is_file = file is not None
        self.source = str(file.resolve()) if file else f"input {fingerprint(values.encode(inputs[0]))}"
        run = new_run(agent, run_id=run_id, budget_usd=budget_usd, source=self.source, planned=len(rows))
        host = connections.run(connections.host())
        run = dataclasses.replace(run, name=file.name if file else None, app=app, host_id=host.id)
        self.choice = choose_run(connections, run, inputs) if run_id is None else RunChoice()
        run = dataclasses.replace(run, id=(self.choice.continued or run).id)
        super().__init__(agent, run, call_style="input", direct=not is_file, skips_dismissed=is_file)
        self._read, self._write = connections.read, host.workflows.ledger.write
        numbered = enumerate(rows, 1)
        self.elements = self.plan((r.value, r.key, r.tenant, str(n) if file else None) for n, r in numbered)

    def wait_for_other_callers(self) -> Iterator[str]:
        """Become the run's only caller. Yield the id of each other caller that has to stop first."""
        awaited = None
        while other := self._write(run_rows.claim_for_caller, self._run).result():
            if other != awaited:
                yield (awaited := other)
            while self._read(find_run, self.id).host_id == other and self._read(hosts.is_alive, other):
                time.sleep(_POLL_SECONDS)

    def results(self) -> Iterator[dict[str, Any]]:
        """Yield a result for each row, in order, even for a row that has not been started."""
        for start in range(0, len(self.elements), item_results.PAGE):
            page = self.elements[start : start + item_results.PAGE]
            found = self._read(item_results.read, [element.id for element in page])
            yield from ({**found.get(each.id, _NOT_STARTED), "item_id": each.item_id} for each in page)

    def first_item(self) -> tuple[item_rows.ItemRow, ItemRecord] | None:
        """Return the first row's item, or the replay that stands in for it. `None` if it has not started."""
        if (row := self._read(item_rows.get, self.elements[0].id)) is None:
            return None
        [(row, stored)] = self._read(item_rows.with_values, [self._read(replays.current_version, row).id])
        return row, item_record(row, stored, None, self._read(approval_rows.pending, row.id))

    def mark_delivered(self) -> None:
        """Record that the user has every result, so that the same command next starts a new run."""
        self._write(run_rows.update, self.id, delivered=True).result()
