"""The run of `papayya run`, which repeating the command continues, so that no row is paid for twice."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from papayya._ledger.commands import caller_runs, replays
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya._serialization.digests import fingerprint
from papayya.client._local_runs.local_run import LocalRun, new_run
from papayya.client._queries import item_results
from papayya.client._queries.run_facts import find_run
from papayya.client.submission import Deadline
from papayya.durable._records.client_records import item_record
from papayya.durable._records.record_types import ItemRecord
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


@dataclass(frozen=True, kw_only=True)
class RunChoice:
    """What `papayya run` found when it looked for an earlier run over the same rows.

    At most one of `continued`, `finished` and `similar` is set.
    """

    continued: RunRow | None = None
    """An unfinished run over these rows, which the command continues."""
    kept_results: int = 0
    """How many of that run's items have completed."""
    finished: RunRow | None = None
    """The last run over this file. It has finished, so the command starts a new run."""
    similar: RunRow | None = None
    """An unfinished run of another file that has some of the same rows."""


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
        batch: bool = False,
        batch_deadline: Deadline = None,
    ) -> None:
        connections, inputs = Connections.current(), [row.value for row in rows]
        is_file = file is not None
        self.source = str(file.resolve()) if file else f"input {fingerprint(values.encode(inputs[0]))}"
        fields: dict[str, Any] = {"batch": batch, "batch_deadline": batch_deadline, "planned": len(rows)}
        run = new_run(agent, run_id=run_id, budget_usd=budget_usd, source=self.source, **fields)
        host = connections.run(connections.host())
        run = replace(run, name=file.name if file else None, app=app, host_id=host.id)
        self.choice = _choose_run(connections, run, inputs) if run_id is None else RunChoice()
        run = replace(run, id=(self.choice.continued or run).id)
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


def _choose_run(connections: Connections, new: RunRow, inputs: Sequence[object]) -> RunChoice:
    """Look for an unfinished run over these inputs. If there is none, store `new` as the run."""
    is_file = new.name is not None
    moved, similar = _runs_elsewhere(connections, new, inputs) if is_file else (None, None)
    run, last = connections.run(connections.ledger()).write(caller_runs.choose_run, new, moved).result()
    if run.id != new.id:
        counts = connections.read(summaries.summarise, run).counts
        return RunChoice(continued=run, kept_results=counts.get("completed", 0) + counts.get("degraded", 0))
    if is_file and last is not None and not last.cancelled:
        return RunChoice(finished=last)
    return RunChoice(similar=similar)


def _runs_elsewhere(
    connections: Connections, new: RunRow, inputs: Sequence[object]
) -> tuple[RunRow | None, RunRow | None]:
    """Find an unfinished run of this file under an earlier path, or else one that only shares some rows.

    The file counts as the same if it has most of that run's rows, and the old path is no longer this
    project's.
    """
    candidates = connections.read(caller_runs.unfinished_elsewhere, new.agent, new.source or "")
    candidates = [run for run in candidates if run.name is not None]
    here = {digests.fingerprint(values.encode_lossy(each)) for each in inputs} if candidates else set()
    similar = None
    for run in candidates:
        started = connections.read(caller_runs.input_fingerprints, run.id)
        shared = sum(fingerprint in here for fingerprint in started)
        if 2 * shared > len(started) and _has_moved(connections, run, new):
            return run, None
        similar = similar or (run if shared else None)
    return None, similar


def _has_moved(connections: Connections, old: RunRow, new: RunRow) -> bool:
    """Whether the new run's file is the old run's file at a new path.

    That is so if nothing is at the old path now. It is also so if the whole project was copied, with its
    ledger, and the two files have the same path within their projects.
    """
    before, now = Path(old.source or ""), Path(new.source or "")
    if not before.exists():
        return True
    home, ledger = connections.settings.home, connections.run(connections.ledger())
    root = home.resolve().parent
    has_own_ledger = ledger.is_sqlite and Path(ledger.location).resolve().is_relative_to(root)
    if not (has_own_ledger and now.is_relative_to(root)) or before.is_relative_to(root):
        return False
    within = now.relative_to(root).parts
    return before.parts[-len(within) :] == within and (before.parents[len(within) - 1] / home.name).is_dir()
