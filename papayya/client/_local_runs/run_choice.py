"""Decides whether a command starts a new run over its rows, or continues an earlier one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from papayya._input_files.file_set import root_of
from papayya._ledger.commands import caller_runs
from papayya._ledger.reports import summaries
from papayya._ledger.rows import reply_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya.errors import BadArgument
from papayya.worker.connections import Connections


@dataclass(frozen=True, kw_only=True)
class RunChoice:
    """What was found of earlier runs over the same rows.

    At most one of `continued`, `finished` and `similar` is set.
    """

    continued: RunRow | None = None
    """An unfinished run over these rows, which is continued."""
    kept_results: int = 0
    """How many of that run's items have completed."""
    finished: RunRow | None = None
    """The last run over this file. It has finished, so a new run is started."""
    similar: RunRow | None = None
    """An unfinished run of another file that has some of the same rows."""


def with_reuse(connections: Connections, new: RunRow, earlier: str) -> RunRow:
    """The new run, set to take the replies of an earlier one. Raises `BadArgument` if there are none."""
    if earlier == new.id:
        raise BadArgument(f"Run {earlier!r} cannot reuse itself. Give the new run another id.")
    sources = connections.read(reply_rows.sources_for, earlier)
    if not connections.read(reply_rows.exist_in, sources):
        raise BadArgument(
            f"Run {earlier!r} has no reply to reuse. It made no model request that papayya could see, or it "
            "was run by a version that did not keep replies."
        )
    return new.reusing(sources)


def choose_run(
    connections: Connections, new: RunRow, fingerprints: Iterable[str] | None
) -> tuple[RunRow, RunChoice]:
    """Look for an unfinished run over the same source. If there is none, store `new` as the run.

    With the `fingerprints` of a file's rows, the run is also found if the file has been moved.
    """
    is_plain_file = fingerprints is not None and not (new.trial or new.reuses)
    moved, similar = _runs_elsewhere(connections, new, fingerprints or ()) if is_plain_file else (None, None)
    run, last = connections.run(connections.ledger()).write(caller_runs.choose_run, new, moved).result()
    if run.id != new.id:
        return replace(new, id=run.id, reuses=run.reuses), _continuing(connections, run)
    if is_plain_file and last is not None and not last.cancelled:
        return run, RunChoice(finished=last)
    return run, RunChoice(similar=similar)


def named_run(connections: Connections, new: RunRow) -> RunChoice:
    """Look for the run whose id the user gave. Raises `BadArgument` if only one of the two is a trial."""
    if (run := connections.read(run_rows.get, new.id)) is None:
        return RunChoice()
    if run.trial and not new.trial:
        raise BadArgument(
            f"Run {run.id!r} has only a sample of the rows. Give the whole run another id, or none. "
            "It will still keep the sample's rows."
        )
    if new.trial and not run.trial:
        raise BadArgument(f"Run {run.id!r} has all the rows. Give the sample another id, or none.")
    return _continuing(connections, run)


def _continuing(connections: Connections, run: RunRow) -> RunChoice:
    counts = connections.read(summaries.summarise, run).counts
    return RunChoice(continued=run, kept_results=counts.get("completed", 0) + counts.get("degraded", 0))


def _runs_elsewhere(
    connections: Connections, new: RunRow, fingerprints: Iterable[str]
) -> tuple[RunRow | None, RunRow | None]:
    """Find an unfinished run of this file under an earlier path, or else one that only shares some rows.

    The file counts as the same if it has most of that run's rows, and the old path is no longer this
    project's. That is judged from a spread of the run's rows.
    """
    candidates = connections.read(caller_runs.unfinished_elsewhere, new.agent, new.source or "")
    started = {run.id: connections.read(caller_runs.some_fingerprints, run.id) for run in candidates}
    wanted = {fingerprint for own in started.values() for fingerprint in own}
    here = wanted.intersection(fingerprints) if wanted else set()
    similar = None
    for run in candidates:
        shared = sum(fingerprint in here for fingerprint in started[run.id])
        if 2 * shared > len(started[run.id]) and _has_moved(connections, run, new):
            return run, None
        similar = similar or (run if shared else None)
    return None, similar


def _has_moved(connections: Connections, old: RunRow, new: RunRow) -> bool:
    """Whether the new run's file is the old run's file at a new path.

    That is so if only the name of its sheet differs, or if nothing is at the old path now. It is also so
    if the whole project was copied, with its ledger, and the two files have the same path within their
    projects.
    """
    before, now = old.source_path or Path(), new.source_path or Path()
    if before == now or not root_of(before).exists():
        return True
    home, ledger = connections.settings.home, connections.run(connections.ledger())
    root = home.resolve().parent
    has_own_ledger = ledger.is_sqlite and Path(ledger.location).resolve().is_relative_to(root)
    if not (has_own_ledger and now.is_relative_to(root)) or before.is_relative_to(root):
        return False
    within = now.relative_to(root).parts
    return before.parts[-len(within) :] == within and (before.parents[len(within) - 1] / home.name).is_dir()
