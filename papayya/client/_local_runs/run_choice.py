"""Finds the run that a `papayya run` continues, so that no finished row is paid for twice."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from papayya._ledger.commands import run_passes
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.rows import run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya._util.display_text import counted
from papayya.cli.input_checks import Input
from papayya.worker.connections import Connections

Say = Callable[[str], None]

_WAIT_SECONDS = 0.3


def choose_run(project: Connections, new: RunRow, rows: Sequence[Input], say: Say) -> str:
    """The id of the unfinished run over these rows. If there is none, `new` is stored and is the run."""
    is_file = new.name is not None
    moved, similar = _runs_elsewhere(project, new, rows) if is_file else (None, None)
    run, last = project.run(project.ledger()).write(run_passes.choose_run, new, moved).result()
    if run.id != new.id:
        counts = project.read(summaries.summarise, run).counts
        done = counts.get("completed", 0) + counts.get("degraded", 0)
        origin = f", which began with {run.source}" if run.source != new.source else ""
        kept = f" It keeps {counted(done, 'result')}, even if the code has changed." if done else ""
        say(f"Continuing run {run.id}{origin}.{kept} To start afresh, pass a new --run-id.")
    elif is_file and last is not None and not last.cancelled:
        say(f"Running every row again. To add to the last run: --run-id {last.id}")
    elif similar is not None:
        say(f"Some of these rows are also in a run of {similar.source}. To add to it: --run-id {similar.id}")
    return run.id


def _runs_elsewhere(
    project: Connections, new: RunRow, rows: Sequence[Input]
) -> tuple[RunRow | None, RunRow | None]:
    """An unfinished run of this very file under an earlier path, and one that only shares some rows.

    It is the same file if it has most of that run's rows, and its old path is no longer this project's.
    """
    candidates = project.read(run_passes.unfinished_elsewhere, new.agent, new.source or "")
    candidates = [run for run in candidates if run.name is not None]
    here = {digests.fingerprint(values.encode_lossy(row.value)) for row in rows} if candidates else set()
    similar = None
    for run in candidates:
        started = project.read(run_passes.input_fingerprints, run.id)
        shared = sum(fingerprint in here for fingerprint in started)
        if 2 * shared > len(started) and _has_moved(project, run, new):
            return run, None
        similar = similar or (run if shared else None)
    return None, similar


def _has_moved(project: Connections, old: RunRow, new: RunRow) -> bool:
    """Whether the old file has gone, or is this file in the folder that the project was copied from."""
    before, now = Path(old.source or ""), Path(new.source or "")
    root, ledger = project.settings.home.resolve().parent, project.run(project.ledger())
    if not before.exists():
        return True
    has_own_ledger = ledger.is_sqlite and Path(ledger.location).resolve().is_relative_to(root)
    if not (has_own_ledger and now.is_relative_to(root)) or before.is_relative_to(root):
        return False
    within = now.relative_to(root).parts
    return (
        before.parts[-len(within) :] == within
        and (before.parents[len(within) - 1] / project.settings.home.name).is_dir()
    )


def wait_for_run(project: Connections, run: RunRow, say: Say) -> None:
    """Become the one command that feeds the run, once any other has stopped."""
    ledger, told = project.run(project.ledger()), None
    while other := ledger.write(run_rows.claim_for_caller, run).result():
        if other != told:
            told = other
            say(f"Run {run.id} is being run by {other}. Waiting for that command, to do what it leaves.")
        while (now := project.read(run_rows.get, run.id)) and now.host_id == other:
            if not project.read(hosts.is_alive, other):
                break
            time.sleep(_WAIT_SECONDS)
