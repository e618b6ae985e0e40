"""`papayya run`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from papayya._fences import Fence
from papayya._statuses import ItemStatus, RunStatus
from papayya._util.display_text import counted
from papayya.cli import app_loader, arguments, input_checks
from papayya.cli.hosting.foreground_run import run_until_stopped
from papayya.cli.output import advice, result_file, status_text
from papayya.cli.output.terminal import as_json, say
from papayya.client._local_runs.command_run import CommandRun
from papayya.client.ledger_values import ItemRow, RunSummary
from papayya.client.operator_client import OperatorClient
from papayya.durable._records.record_types import ItemRecord
from papayya.durable._steps.execution import retry_log
from papayya.durable.item_creation import check_id
from papayya.errors import SetupError

_BUDGET_HELP = "The run's cap. To raise it, run again with a higher one."


def command(
    app: Annotated[str, Argument(help="A Python file or module, with :name if it has several agents.")],
    input: Annotated[str | None, Argument(help="One input, as JSON or text; - reads standard input.")] = None,
    file: Annotated[Path | None, Option(help=input_checks.FILE_HELP)] = None,
    out: Annotated[Path | None, Option(help="Write a result for each row: .jsonl or .csv.")] = None,
    id_column: input_checks.IdColumn = None,
    tenant_column: input_checks.TenantColumn = None,
    budget: Annotated[float | None, arguments.budget_option(_BUDGET_HELP)] = None,
    concurrency: Annotated[int, Option(min=1, help="How many items run at once.")] = 10,
    batch: arguments.Batch = False,
    batch_deadline: arguments.BatchDeadline = None,
    run_id: arguments.RunId = None,
    encoding: arguments.Encoding = None,
    decimal: input_checks.Decimal = None,
    dates: input_checks.Dates = None,
) -> None:
    """Run an agent here, on one input or on every row of a file.

    Until a run has completed every row, the same command continues it.
    """
    if file is not None and input is not None:
        raise BadParameter("give an INPUT or --file, not both")
    batching = arguments.batch_options(batch, batch_deadline)
    if out is not None:
        result_file.check_writable(out, file)
    agent = app_loader.load_agent(app)
    if file is None:
        rows = [input_checks.parse(agent, input)]
    else:
        rows = list(input_checks.Inputs(file, agent, id_column, tenant_column, encoding, decimal, dates))
    if run_id is not None:
        check_id("--run-id", run_id, BadParameter)

    stderr = file is None  # With one input, standard output is kept for the agent's output.
    run = CommandRun(agent, rows, app=app, file=file, run_id=run_id, budget_usd=budget, **batching)
    if notice := _describe_choice(run):
        say(notice, stderr=stderr)
    for other in run.wait_for_other_callers():
        waiting = "Waiting for that command, to do what it leaves."
        say(f"Run {run.id} is being run by {other}. {waiting}", stderr=stderr)
    _mention_retries()
    with run.progress.shown(len(rows), run.outlook) if file else contextlib.nullcontext():
        outputs = run_until_stopped(run, run.elements, min(concurrency, len(rows)))

    if out is not None:
        result_file.write(out, run.results())
    client = OperatorClient()
    summary = client.displays.run_summary(run.id)
    if file is None and (item := run.first_item()):
        _print_single(client, *item, summary)
        url = client.ui_url(item=run.elements[0].id)
    else:
        with contextlib.redirect_stdout(sys.stderr if stderr else sys.stdout):
            status_text.print_run(client, run.id)
        url = client.ui_url(run=run.id)
    for line in ["", *([f"Results: {out}"] if out else []), *_next_steps(summary, len(run.dismissed))]:
        say(line, stderr=stderr)
    status_text.print_link(client, url, stderr=stderr)
    if unavailable := next((output for output in outputs if isinstance(output, SetupError)), None):
        raise unavailable
    status_text.exit_for(*summary.after_replays)
    run.mark_delivered()


def _describe_choice(run: CommandRun) -> str | None:
    choice = run.choice
    if choice.continued and choice.continued.cancelled:
        return f"Run {run.id} was cancelled. Collecting what its batches had finished; nothing more is sent."
    if choice.continued:
        origin = f", which began with {choice.continued.source}" * (choice.continued.source != run.source)
        kept = f" It keeps {counted(choice.kept_results, 'result')}, even if the code has changed."
        afresh = "To start afresh, pass a new --run-id."
        return f"Continuing run {run.id}{origin}.{kept if choice.kept_results else ''} {afresh}"
    if choice.finished:
        return f"Running every row again. To add to the last run: --run-id {choice.finished.id}"
    if other := choice.similar:
        return f"Some of these rows are also in a run of {other.source}. To add to it: --run-id {other.id}"
    return None


def _print_single(client: OperatorClient, row: ItemRow, record: ItemRecord, summary: RunSummary) -> None:
    if record["status"] == ItemStatus.COMPLETED:
        output = record["output"]
        print(output if isinstance(output, str) else as_json(output, indent=2), flush=True)
    status_text.print_item(record, with_values=False, stderr=True)
    if not record["cost_priced"]:
        say(client.displays.why_unpriced(record["group_id"]), stderr=True)
    if ItemStatus.PAUSED in summary.counts and row.fence not in (Fence.APPROVAL, Fence.QUESTION):
        say(advice.item_advice(row, summary), stderr=True)


def _next_steps(summary: RunSummary, dismissed: int) -> Iterator[str]:
    if dismissed:
        yield f"Not tried again: {counted(dismissed, 'dismissed row')}. To try one, use papayya replay ID."
    if summary.status == RunStatus.BUDGET_EXCEEDED:
        yield "Work is left."
    elif summary.status in (RunStatus.PAUSED, RunStatus.QUEUED, RunStatus.RUNNING):
        is_paused = summary.run.fence or ItemStatus.PAUSED in summary.counts
        if summary.run.fence in (Fence.OUTAGE, Fence.BATCH):
            return
        first = "Once it is resumed or answered, run" if is_paused else "Run"
        yield f"Work is left. {first} this command again to continue."
    elif summary.after_replays[1].get(ItemStatus.FAILED, 0) > dismissed:
        yield "Run this command again to retry what failed. Steps that returned a result do not run again."


def _mention_retries() -> None:
    """Say why the run is slow, once for each step and kind of error."""
    said: set[str] = set()

    def print_once(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) not in said:
            said.add(message)
            say(message, stderr=True)
        return False  # No handler logs the record.

    retry_log.setLevel(logging.INFO)
    retry_log.addFilter(print_once)
