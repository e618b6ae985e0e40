"""`papayya run`."""

import contextlib
import dataclasses
import logging
import signal
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from papayya._fences import APPROVAL, to_nanos
from papayya._ledger.commands import replays
from papayya._ledger.reports import summaries as ledger_summaries
from papayya._ledger.reports.summaries import RunSummary
from papayya._ledger.rows import approval_rows, item_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya._settings import Settings
from papayya._util.display_text import counted, printable
from papayya._util.threads import in_thread
from papayya.cli import app_loader, arguments, continuation, input_checks
from papayya.cli.output import advice, result_file, status_text, terminal
from papayya.client._local_runs.element_ids import Element
from papayya.client._local_runs.local_run import LocalRun
from papayya.durable._records.client_records import ItemRecord, item_record
from papayya.durable._steps.step_runner import retry_log
from papayya.durable.item_creation import check_id
from papayya.errors import CreditExhausted, RunCancelled, SetupError, WorkloadPaused
from papayya.worker.connections import Connections


def run(
    app: Annotated[str, typer.Argument(help="A Python file or module, with :name if it has several agents.")],
    input: Annotated[
        str | None, typer.Argument(help="One input, as JSON or text; - reads standard input.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help=input_checks.FILE_HELP)] = None,
    out: Annotated[Path | None, typer.Option(help="Write a result for each row: .jsonl or .csv.")] = None,
    id_column: input_checks.IdColumn = None,
    tenant_column: input_checks.TenantColumn = None,
    budget: Annotated[
        float | None, arguments.budget_option("The run's cap. To raise it, run again with a higher one.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many items run at once.")] = 10,
    run_id: Annotated[str | None, typer.Option(help="Start or continue the run with this id.")] = None,
    encoding: input_checks.Encoding = None,
    decimal: input_checks.Decimal = None,
    dates: input_checks.Dates = None,
) -> None:
    """Run an agent here, on one input or on every row of a file.

    Until a run has completed every row, the same command continues it.
    """
    if file is not None and input is not None:
        raise typer.BadParameter("give an INPUT or --file, not both")
    if out is not None:
        result_file.check_writable(out, file)
    agent = app_loader.load_agent(app)
    if file is None:
        rows = [input_checks.parse(agent, input)]
    else:
        rows = list(
            input_checks.Inputs(
                file,
                agent,
                id_column=id_column,
                tenant_column=tenant_column,
                encoding=encoding,
                decimal=decimal,
                dates=dates,
            )
        )

    project, console = Connections.of(Settings.load()), terminal.console(stderr=file is None)
    source = str(file.resolve()) if file else f"input {digests.fingerprint(values.encode(rows[0].value))}"
    try:
        cap = to_nanos("--budget", budget)
        if run_id is not None:
            check_id("--run-id", run_id)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    wanted = RunRow(
        id=run_id or str(uuid.uuid4()),
        agent=agent.name,
        name=file.name if file else None,
        source=source,
        app=app,
        host_id=project.run(project.host()).id,
        planned=len(rows),
        cap_nanos=cap,
        given_cap_nanos=cap,
    )

    def say(text: str) -> None:
        console.print(printable(text))

    if run_id is None:
        wanted = dataclasses.replace(wanted, id=continuation.choose_run(project, wanted, rows, say))
    continuation.wait_for_run(project, wanted, say)
    batch = LocalRun(
        agent,
        run_id=wanted.id,
        call_style="input",
        budget_usd=budget,
        direct=file is None,
        planned=len(rows),
        skips_dismissed=file is not None,
    )
    elements = batch.plan(
        (row.value, row.key, row.tenant, str(number) if file else None) for number, row in enumerate(rows, 1)
    )
    _mention_retries()
    outputs = []
    with (
        stopping_gently(batch),
        batch.progress.shown(len(elements)) if file else contextlib.nullcontext(),
        contextlib.suppress(WorkloadPaused, CreditExhausted, RunCancelled),  # The summary tells of these.
    ):
        outputs = batch.run(elements, concurrency=min(concurrency, len(elements)), keep_going=True)

    if out is not None:
        result_file.write(out, _results(project, elements))
    summary = project.read(ledger_summaries.summary, batch.id)
    assert summary is not None
    if file is None and (row := project.read(item_rows.get, elements[0].id)):
        found = project.read(item_rows.with_values, [project.read(replays.current_version, row).id])
        _print_single(
            console,
            project,
            item_record(*found[0], None, project.read(approval_rows.pending, found[0][0].id)),
        )
        url = project.ui_url(item=elements[0].id)
        if "paused" in summary.counts and found[0][0].fence != APPROVAL:
            console.print(printable(advice.item_advice(found[0][0], summary)))
    else:
        status_text.print_run(console, project, batch.id)
        url = project.ui_url(run=batch.id)
    console.print()
    for line in filter(None, [f"Results: {out}" if out else "", *_advice(summary, len(batch.dismissed))]):
        console.print(printable(line))
    status_text.print_link(console, project, url)
    if unavailable := next((output for output in outputs if isinstance(output, SetupError)), None):
        raise unavailable
    status_text.exit_for(*summary.after_replays)
    project.run(project.ledger()).write(run_rows.update, batch.id, delivered=True).result()


def _print_single(console: Console, project: Connections, record: ItemRecord) -> None:
    if record["status"] == "completed":
        output = record["output"]
        print(output if isinstance(output, str) else terminal.as_json(output, indent=2), flush=True)
    status_text.print_item(console, record, with_values=False)
    if not record["cost_priced"]:
        status_text.print_unpriced(console, project, record["group_id"])


def _advice(run: RunSummary, dismissed: int) -> Iterator[str]:
    if dismissed:
        yield f"Not tried again: {counted(dismissed, 'dismissed row')}. To try one, use papayya replay ID."
    if run.status == "budget_exceeded":
        yield "Work is left."
    elif run.status in ("paused", "queued", "running"):
        first = " Once it is resumed or answered, run" if run.run.fence or "paused" in run.counts else " Run"
        yield f"Work is left.{first} this command again to continue."
    elif run.after_replays[1].get("failed", 0) > dismissed:
        yield "Run this command again to retry what failed. Steps that returned a result do not run again."


def _mention_retries() -> None:
    """Say why the run is slow, once for each step and kind of error."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) not in said:
            said.add(message)
            print(printable(message), file=sys.stderr)
        return False

    retry_log.setLevel(logging.INFO)
    retry_log.addFilter(is_new)


@contextlib.contextmanager
def stopping_gently(batch: LocalRun) -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_DFL)
        in_thread(lambda: _interrupt(batch, number), name="papayya-stop")

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _interrupt(batch: LocalRun, number: int) -> None:
    print("Stopping once the steps in flight are recorded. Interrupt again to stop now.", file=sys.stderr)
    batch.interrupt(keep_from_workers=number == signal.SIGINT)


def _results(project: Connections, elements: list[Element]) -> Iterator[dict[str, Any]]:
    for start in range(0, len(elements), result_file.PAGE):
        page = elements[start : start + result_file.PAGE]
        found = project.read(result_file.read, [element.id for element in page])
        unstarted = {**dict.fromkeys(result_file.COLUMNS), "status": "queued", "reason": "not started"}
        yield from ({**found.get(element.id, unstarted), "item_id": element.item_id} for element in page)
