"""Waits for submitted runs, and prints how they ended."""

import contextlib
from collections.abc import Sequence

import typer

from papayya._statuses import ACTIVE
from papayya._util.display_text import counted
from papayya._util.threads import in_thread
from papayya.cli.output import advice, status_text
from papayya.cli.output.terminal import print_json, say
from papayya.client._local_runs.progress_bar import ProgressBar
from papayya.client.operator_client import OperatorClient
from papayya.durable._records.record_types import RunRecord

_REDRAW_SECONDS = 1


def follow(client: OperatorClient, ids: Sequence[str], *, json: bool, timeout: float | None = None) -> None:
    """Wait for each run, print how it ended, and exit accordingly."""
    records = []
    for id in ids:
        try:
            records.append(_wait(client, id, timeout))
        except TimeoutError as error:
            say(str(error), stderr=True)
            raise typer.Exit(3) from None
        except KeyboardInterrupt:
            say(f"The run goes on. To stop it: papayya runs cancel {advice.short(id)}", stderr=True)
            raise typer.Exit(3) from None
        if json:
            print_json(records[-1])
        else:
            status_text.print_run(client, id)
    exit_for_all(records)


def report_replays(client: OperatorClient, runs: Sequence[RunRecord], *, wait: bool, json: bool) -> None:
    """Say which runs the replays have become. Then either wait for them, or say how to."""
    for run in runs:
        if not json:
            say(f"Replaying {counted(run['item_count'], 'item')} as {run['id']}.")
        if json and not wait:
            print_json(run)
        elif not wait:
            if run["reason"]:
                say(f"It is {run['reason']}")
            say(f"For the report: papayya runs wait {advice.short(run['id'])}")
    if wait:
        follow(client, [run["id"] for run in runs], json=json)


def exit_for_all(records: Sequence[RunRecord]) -> None:
    """Exit as the first run that did not complete requires. Runs with failed items go first."""
    for record in sorted(records, key=lambda record: not record["failed_count"]):
        status_text.exit_for(record["status"], record["counts"])


def _wait(client: OperatorClient, id: str, timeout: float | None) -> RunRecord:
    waiting = in_thread(lambda: client.runs.wait(id, timeout=timeout), name="papayya-wait")
    summary = client.displays.run_summary(id)
    progress = ProgressBar(summary.run.agent)
    with progress.shown(summary.total.items, lambda: summary.outlook):
        while progress.is_shown and not waiting.done():
            summary = client.displays.run_summary(id)
            ended = {status: count for status, count in summary.counts.items() if status not in ACTIVE}
            progress.set(ended, summary.total.cost_usd or 0)
            with contextlib.suppress(TimeoutError):
                waiting.exception(_REDRAW_SECONDS)
        return waiting.result()
