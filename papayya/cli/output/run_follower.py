"""Follows submitted runs to their end."""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import typer

from papayya._ledger.reports import summaries as ledger_summaries
from papayya._util.display_text import printable
from papayya._util.threads import in_thread
from papayya.cli.output import advice, status_text, terminal
from papayya.client._local_runs.progress_bar import ProgressBar
from papayya.client.resources.runs import Runs
from papayya.durable._records.client_records import RunRecord
from papayya.worker.connections import Connections

Wait = Annotated[bool, typer.Option("--wait", help="Wait until nothing more can happen without a person.")]

_REDRAW_SECONDS = 1


def follow(
    project: Connections, ids: Sequence[str], *, timeout: float | None = None, json: bool = False
) -> None:
    """Wait for each run, print how it ended, and exit accordingly."""
    out, records = terminal.console(), []
    for id in ids:
        try:
            records.append(_wait(project, id, timeout))
        except TimeoutError as error:
            terminal.console(stderr=True).print(printable(str(error)))
            raise typer.Exit(3) from None
        except KeyboardInterrupt:
            said = f"The run goes on. To stop it: papayya runs cancel {advice.short(id)}"
            terminal.console(stderr=True).print(printable(said))
            raise typer.Exit(3) from None
        if json:
            print(terminal.as_json(records[-1], indent=2))
        else:
            status_text.print_run(out, project, id)
    exit_for_all(records)


def exit_for_all(records: Sequence[RunRecord]) -> None:
    for record in sorted(records, key=lambda record: not record["failed_count"]):
        status_text.exit_for(record["status"], record["counts"])


def _wait(project: Connections, id: str, timeout: float | None) -> RunRecord:
    waiting = in_thread(lambda: Runs(project.settings).wait(id, timeout=timeout), name="papayya-wait")
    summary = project.read(ledger_summaries.summary, id)
    progress = ProgressBar(summary.run.agent if summary else id)
    with progress.shown(summary.total.items if summary else None):
        while progress.is_shown and not waiting.done():
            if summary := project.read(ledger_summaries.summary, id):
                ended = {
                    key: count for key, count in summary.counts.items() if key not in ("queued", "running")
                }
                progress.set(ended, summary.total.cost_usd or 0)
            with contextlib.suppress(TimeoutError):
                waiting.exception(_REDRAW_SECONDS)
        return waiting.result()
