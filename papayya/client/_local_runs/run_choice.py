"""Finds the run that a `papayya run` continues, so that no finished row is paid for twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from papayya._ledger.commands import run_passes
from papayya._ledger.reports import summaries
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya.worker.connections import Connections


@dataclass(frozen=True, kw_only=True)
class RunChoice:
    """The earlier run that bears on a command's rows, if there is one. At most one of the runs is set."""

    continued: RunRow | None = None
    """An unfinished run over these rows, which the command continues."""
    kept_results: int = 0
    """How many of that run's items have completed."""
    finished: RunRow | None = None
    """The last run over this file. It has finished, so the command starts a new run."""
    similar: RunRow | None = None
    """An unfinished run of another file that has some of the same rows."""


def choose_run(connections: Connections, new: RunRow, inputs: Sequence[object]) -> RunChoice:
    """Look for an unfinished run over these inputs. If there is none, store `new` as the run."""
    is_file = new.name is not None
    moved, similar = _runs_elsewhere(connections, new, inputs) if is_file else (None, None)
    run, last = connections.run(connections.ledger()).write(run_passes.choose_run, new, moved).result()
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
    candidates = connections.read(run_passes.unfinished_elsewhere, new.agent, new.source or "")
    candidates = [run for run in candidates if run.name is not None]
    here = {digests.fingerprint(values.encode_lossy(each)) for each in inputs} if candidates else set()
    similar = None
    for run in candidates:
        started = connections.read(run_passes.input_fingerprints, run.id)
        shared = sum(fingerprint in here for fingerprint in started)
        if 2 * shared > len(started) and _has_moved(connections, run, new):
            return run, None
        similar = similar or (run if shared else None)
    return None, similar


def _has_moved(connections: Connections, old: RunRow, new: RunRow) -> bool:
    """Whether the old file has gone, or is this file in the folder that the project was copied from."""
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
