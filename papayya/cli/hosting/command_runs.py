"""Runs what `papayya run` was given, in the foreground, and reports on it."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from typer import Exit

from papayya._fences import Fence
from papayya._input_files.inputs import Inputs
from papayya._result_files import result_file
from papayya._statuses import RUN_FINISHED, ItemStatus, RunStatus
from papayya._util.display_text import counted
from papayya.cli import rerun_question
from papayya.cli.hosting.foreground_run import run_until_stopped
from papayya.cli.output import advice, status_text, trial_text
from papayya.cli.output.task_progress import TaskProgress
from papayya.cli.output.terminal import as_json, say
from papayya.client._local_runs.command_run import CommandRun, SingleInputRun
from papayya.client._local_runs.table_run import TableRun, find_finished
from papayya.client.ledger_values import PART_MARK, ItemRow, RunRow, RunSummary
from papayya.client.operator_client import OperatorClient
from papayya.durable._records.record_types import ItemRecord
from papayya.durable._steps.execution import retry_log
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of `papayya run` that are not stored with the run."""

    is_named: bool
    """Whether the user gave the run's id."""
    concurrency: int
    out: Path | None
    join: bool


def source_fields(file: Path, inputs: Inputs) -> dict[str, Any]:
    """A run's `source` and `name`. Each sheet of a workbook is a source of its own."""
    path = file.resolve()
    if sheet := inputs.source.part:
        return {"source": f"{path}{PART_MARK}{sheet}", "name": f"{path.name} ({sheet})"}
    return {"source": str(path), "name": path.name}


def run_one(agent: AgentSpec, value: Any, new: RunRow, options: RunOptions) -> None:
    """Standard output is kept for the agent's output, so all else goes to standard error."""
    run, client = SingleInputRun(agent, value, new, is_named=options.is_named), OperatorClient()
    _begin(run, stderr=True)
    errors = run_until_stopped(run, [run.element], 1)
    notices = (
        result_file.write(options.out, [(value, run.result())], join=options.join) if options.out else []
    )
    summary = client.displays.run_summary(run.id)
    if item := run.item():
        _print_single(client, *item, summary)
    else:
        with contextlib.redirect_stdout(sys.stderr):
            status_text.print_run(client, run.id)
    url = client.ui_url(item=run.element.id) if item else client.ui_url(run=run.id)
    _print_end(run, summary, options, notices, stderr=True)
    status_text.print_link(client, url, stderr=True)
    _exit(run, summary, errors)


def run_rows(agent: AgentSpec, inputs: Inputs, new: RunRow, options: RunOptions, sample: int | None) -> None:
    is_asked = not (options.is_named or new.trial or new.reuses) and rerun_question.can_ask()
    if is_asked and (finished := find_finished(agent, inputs, new)):
        match rerun_question.ask(finished, inputs.count):
            case "new":
                new, options = replace(new, id=finished.summary.run.id), replace(options, is_named=True)
            case "changed":
                new = new.reusing([finished.summary.run.id])
            case "quit":
                say("Nothing was run.", stderr=True)
                raise Exit(1)
    run, client = TableRun(agent, inputs, new, is_named=options.is_named, sample=sample), OperatorClient()
    _begin(run, stderr=False)
    with TaskProgress("Finding the rows that are done") as progress:
        run.match_rows(progress.update)
    if run.sampled and not run.choice.continued:
        say("Rows that were in a sample are kept, unless their model requests have changed.")
    with run.progress.shown(run.size, run.outlook):
        errors = run_until_stopped(run, run.elements(), min(options.concurrency, run.size))

    notices = []
    if options.out is not None:
        with TaskProgress(f"Writing {options.out}"):
            rows = ((row.cells, result) for row, result in run.results())
            notices = result_file.write(options.out, rows, join=options.join)
    summary = client.displays.run_summary(run.id)
    if new.trial:
        trial_text.print_rows(run.results(), run.size, inputs.used_part)
    status_text.print_run(client, run.id)
    if sample and (projection := client.displays.projection(run.id, inputs.count, options.concurrency)):
        trial_text.print_projection(projection, inputs.count, options.concurrency)
    if new.trial and summary.status in RUN_FINISHED:
        run.mark_delivered()  # Whatever became of its rows, the next one is to try the code as it is then.
        notices.append(
            f"To run every row, leave out --{new.trial}. These are kept, unless their requests change."
        )
    _print_end(run, summary, options, notices, stderr=False)
    status_text.print_link(client, client.ui_url(run=run.id))
    _exit(run, summary, errors)


def _begin(run: CommandRun, *, stderr: bool) -> None:
    if notice := _describe_choice(run):
        say(notice, stderr=stderr)
    for other in run.wait_for_other_callers():
        waiting = "Waiting for that command, to do what it leaves."
        say(f"Run {run.id} is being run by {other}. {waiting}", stderr=stderr)
    _mention_retries()


def _print_end(
    run: CommandRun, summary: RunSummary, options: RunOptions, notices: list[str], *, stderr: bool
) -> None:
    written = [f"Results: {options.out}"] if options.out else []
    for line in ["", *written, *notices, *_next_steps(summary, len(run.dismissed))]:
        say(line, stderr=stderr)


def _exit(run: CommandRun, summary: RunSummary, errors: list[SetupError]) -> None:
    if errors:
        raise errors[0]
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
        if run.has_code_changed and choice.kept_results:
            kept = f" It keeps {counted(choice.kept_results, 'result')}, although the code has changed."
            afresh = f"To run them again and pay only for what has changed: --reuse {advice.short(run.id)}"
        return f"Continuing run {run.id}{origin}.{kept if choice.kept_results else ''} {afresh}"
    if last := choice.finished:
        changed = f" To pay only for the requests that have changed: --reuse {advice.short(last.id)}"
        return f"Running every row again. To add to the last run: --run-id {last.id}  {changed}"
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
    elif summary.after_replays[1].get(ItemStatus.FAILED, 0) > dismissed and not summary.run.trial:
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
