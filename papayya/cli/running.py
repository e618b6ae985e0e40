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

from papayya.cli import apps, files, inputs, summaries, terminal
from papayya.cli.files import Row
from papayya.client.batch import Batch, Element
from papayya.client.records import ItemRecord, item_record
from papayya.db import items, runs
from papayya.db.runs import RunSummary
from papayya.durable import previews, values
from papayya.durable.agents import AgentSpec
from papayya.durable.steps import retry_log
from papayya.errors import SetupError
from papayya.settings import Settings
from papayya.threads import in_thread
from papayya.worker.project import Project

_PAGE = 200


def run(
    app: Annotated[str, typer.Argument(help="A Python file or module, with :name if it has several agents.")],
    input: Annotated[
        str | None, typer.Argument(help="One input, as JSON or text; - reads standard input.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="Inputs, one a row: .csv, .tsv, .json or .jsonl.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write a result for each row: .jsonl or .csv.")] = None,
    id_column: Annotated[str | None, typer.Option(help="Each row's key. Default: item_id or id.")] = None,
    tenant_column: Annotated[str | None, typer.Option(help="Each row's tenant.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many items run at once.")] = 10,
    run_id: Annotated[str | None, typer.Option(help="Start or continue the run with this id.")] = None,
) -> None:
    """Run an agent here, on one input or on every row of a file.

    Until a run has completed every row, the same command continues it.
    """
    if file is not None and input is not None:
        raise typer.BadParameter("give an INPUT or --file, not both")
    if out is not None:
        files.check_writable(out, file)
    agent = apps.load_agent(app)
    rows = files.read_rows(file) if file is not None else [Row("INPUT", inputs.parse(agent, input))]
    if file is not None and id_column is None:
        id_column = inputs.default_id_column(rows)
    keys = inputs.check_rows(agent, rows, id_column, tenant_column)

    project, console = Project.of(Settings.load()), terminal.console(stderr=file is None)
    name = str(file.resolve()) if file else f"input {previews.fingerprint(values.encode(rows[0].value))}"
    if run_id is None:
        run_id = _run_to_continue(console, project, agent, name, announce_new=file is not None)
    try:
        batch = Batch(agent, run_id=run_id, call_style="input", name=name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    elements = [
        batch.element(row.value, key, tenant, label=str(number) if file else None)
        for number, (row, (key, tenant)) in enumerate(zip(rows, keys, strict=True), 1)
    ]
    _mention_retries()
    with _stopping_gently(batch), batch.progress.shown(len(elements)) if file else contextlib.nullcontext():
        results = batch.run(elements, concurrency=min(concurrency, len(elements)), keep_going=True)

    if out is not None:
        files.write_results(out, _results(project, elements))
    summary = project.read(runs.summary, batch.id)
    assert summary is not None
    if file is None and (found := project.read(items.with_values, [elements[0].id])):
        _print_single(console, project, item_record(*found[0]))
        url = project.ui_url(item=elements[0].id)
    else:
        summaries.print_run(console, project, summary, len(elements))
        url = project.ui_url(run=batch.id)
    console.print()
    for line in filter(None, [f"Results: {out}" if out else "", *_advice(summary)]):
        console.print(terminal.printable(line))
    summaries.print_link(console, project, url)
    if unavailable := next((result for result in results if isinstance(result, SetupError)), None):
        raise unavailable
    if summary.status != "completed":
        raise typer.Exit(1 if summary.counts.keys() & {"failed", "cancelled"} else 3)
    project.run(project.ledger()).write(runs.deliver, batch.id).result()


def _run_to_continue(
    console: Console, project: Project, agent: AgentSpec, name: str, *, announce_new: bool
) -> str | None:
    last, delivered = project.read(runs.latest, agent.name, name)
    if last is not None and not delivered:
        console.print(terminal.printable(f"Continuing run {last}. To start afresh, pass a new --run-id."))
        return last
    if last is not None and announce_new:
        console.print(terminal.printable(f"Running every row again. To add to the last run: --run-id {last}"))
    return None


def _print_single(console: Console, project: Project, record: ItemRecord) -> None:
    if record["status"] == "completed":
        output = record["output"]
        print(output if isinstance(output, str) else terminal.as_json(output, indent=2), flush=True)
    summaries.print_item(console, record, with_values=False)
    if not record["cost_priced"]:
        summaries.print_unpriced(console, project, record["group_id"])


def _advice(run: RunSummary) -> Iterator[str]:
    if "paused" in run.counts:
        yield f"Once the cause of the pause is dealt with: papayya resume {run.id}"
    if run.status in ("paused", "queued", "running"):
        yield "Work is left. Run this command again to continue."
    elif "failed" in run.counts:
        yield "Run this command again to retry what failed. Steps that returned a result do not run again."


def _mention_retries() -> None:
    """Say why the run is slow, once for each step and kind of error."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) not in said:
            said.add(message)
            print(terminal.printable(message), file=sys.stderr)
        return False

    retry_log.setLevel(logging.INFO)
    retry_log.addFilter(is_new)


@contextlib.contextmanager
def _stopping_gently(batch: Batch) -> Iterator[None]:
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
    for start in range(0, len(elements), _PAGE):
        page = elements[start : start + _PAGE]
        stored = project.read(items.with_values, [element.id for element in page])
        records = {row.id: item_record(row, found) for row, found in stored}
        for element in page:
            unstarted = {**dict.fromkeys(files.RESULT_COLUMNS), "status": "queued", "reason": "not started"}
            result: dict[str, Any] = {**records.get(element.id, unstarted), "item_id": element.item_id}
            yield result if result["status"] in ("completed", "failed") else {**result, "outcome": None}
