"""`papayya run`."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from papayya.cli import apps, ids, inputs, problems, results, summaries, terminal
from papayya.client.batch import Batch, Element
from papayya.db import approvals, items, replays, runs
from papayya.db import summaries as ledger_summaries
from papayya.db.summaries import RunSummary
from papayya.durable import digests, values
from papayya.durable.agents import AgentSpec
from papayya.durable.records import ItemRecord, item_record
from papayya.durable.steps import retry_log
from papayya.errors import CreditExhausted, RunCancelled, SetupError, WorkloadPaused
from papayya.fences import APPROVAL
from papayya.settings import Settings
from papayya.showing import counted, printable
from papayya.threads import in_thread
from papayya.worker.project import Project


def run(
    app: Annotated[str, typer.Argument(help="A Python file or module, with :name if it has several agents.")],
    input: Annotated[
        str | None, typer.Argument(help="One input, as JSON or text; - reads standard input.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help=inputs.FILE_HELP)] = None,
    out: Annotated[Path | None, typer.Option(help="Write a result for each row: .jsonl or .csv.")] = None,
    id_column: inputs.IdColumn = None,
    tenant_column: inputs.TenantColumn = None,
    budget: Annotated[
        float | None, ids.budget_option("The run's cap. To raise it, run again with a higher one.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many items run at once.")] = 10,
    run_id: Annotated[str | None, typer.Option(help="Start or continue the run with this id.")] = None,
    encoding: inputs.Encoding = None,
    decimal: inputs.Decimal = None,
    dates: inputs.Dates = None,
) -> None:
    """Run an agent here, on one input or on every row of a file.

    Until a run has completed every row, the same command continues it.
    """
    if file is not None and input is not None:
        raise typer.BadParameter("give an INPUT or --file, not both")
    if out is not None:
        results.check_writable(out, file)
    agent = apps.load_agent(app)
    if file is None:
        rows = [inputs.parse(agent, input)]
    else:
        rows = list(
            inputs.Inputs(
                file,
                agent,
                id_column=id_column,
                tenant_column=tenant_column,
                encoding=encoding,
                decimal=decimal,
                dates=dates,
            )
        )

    project, console = Project.of(Settings.load()), terminal.console(stderr=file is None)
    source = str(file.resolve()) if file else f"input {digests.fingerprint(values.encode(rows[0].value))}"
    if run_id is None:
        run_id = _run_to_continue(console, project, agent, source, announce_new=file is not None)
    try:
        batch = Batch(
            agent,
            run_id=run_id,
            call_style="input",
            budget_usd=budget,
            source=source,
            name=file.name if file else None,
            app=app,
            direct=file is None,
            planned=len(rows),
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    elements = [
        batch.element(row.value, row.key, row.tenant, label=str(number) if file else None)
        for number, row in enumerate(rows, 1)
    ]
    _mention_retries()
    outputs = []
    with (
        stopping_gently(batch),
        batch.progress.shown(len(elements)) if file else contextlib.nullcontext(),
        contextlib.suppress(WorkloadPaused, CreditExhausted, RunCancelled),  # The summary tells of these.
    ):
        outputs = batch.run(elements, concurrency=min(concurrency, len(elements)), keep_going=True)

    if out is not None:
        results.write(out, _results(project, elements))
    summary = project.read(ledger_summaries.summary, batch.id)
    assert summary is not None
    if file is None and (row := project.read(items.get, elements[0].id)):
        found = project.read(items.with_values, [project.read(replays.standing_for, row).id])
        _print_single(
            console, project, item_record(*found[0], None, project.read(approvals.pending, found[0][0].id))
        )
        url = project.ui_url(item=elements[0].id)
        if "paused" in summary.counts and found[0][0].fence != APPROVAL:
            console.print(printable(problems.item_advice(found[0][0], summary)))
    else:
        summaries.print_run(console, project, batch.id)
        url = project.ui_url(run=batch.id)
    console.print()
    for line in filter(None, [f"Results: {out}" if out else "", *_advice(summary)]):
        console.print(printable(line))
    summaries.print_link(console, project, url)
    if unavailable := next((output for output in outputs if isinstance(output, SetupError)), None):
        raise unavailable
    summaries.exit_for(*summary.after_replays)
    project.run(project.ledger()).write(runs.update, batch.id, delivered=True).result()


def _run_to_continue(
    console: Console, project: Project, agent: AgentSpec, source: str, *, announce_new: bool
) -> str | None:
    last = project.read(runs.latest, agent.name, source)
    if last is None or last.cancelled:
        return None
    if not last.delivered:
        counts = project.read(ledger_summaries.summarise, last).counts
        done = counts.get("completed", 0) + counts.get("degraded", 0)
        kept = f" It keeps {counted(done, 'result')}, even if the code has changed." if done else ""
        console.print(printable(f"Continuing run {last.id}.{kept} To start afresh, pass a new --run-id."))
        return last.id
    if announce_new:
        console.print(printable(f"Running every row again. To add to the last run: --run-id {last.id}"))
    return None


def _print_single(console: Console, project: Project, record: ItemRecord) -> None:
    if record["status"] == "completed":
        output = record["output"]
        print(output if isinstance(output, str) else terminal.as_json(output, indent=2), flush=True)
    summaries.print_item(console, record, with_values=False)
    if not record["cost_priced"]:
        summaries.print_unpriced(console, project, record["group_id"])


def _advice(run: RunSummary) -> Iterator[str]:
    if run.status == "budget_exceeded":
        yield "Work is left."
    elif run.status in ("paused", "queued", "running"):
        first = " Once it is resumed or answered, run" if run.run.fence or "paused" in run.counts else " Run"
        yield f"Work is left.{first} this command again to continue."
    elif "failed" in run.after_replays[1]:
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
def stopping_gently(batch: Batch) -> Iterator[None]:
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


def _interrupt(batch: Batch, number: int) -> None:
    print("Stopping once the steps in flight are recorded. Interrupt again to stop now.", file=sys.stderr)
    batch.interrupt(keep_from_workers=number == signal.SIGINT)


def _results(project: Project, elements: list[Element]) -> Iterator[dict[str, Any]]:
    for start in range(0, len(elements), results.PAGE):
        page = elements[start : start + results.PAGE]
        found = project.read(results.read, [element.id for element in page])
        unstarted = {**dict.fromkeys(results.COLUMNS), "status": "queued", "reason": "not started"}
        yield from ({**found.get(element.id, unstarted), "item_id": element.item_id} for element in page)
