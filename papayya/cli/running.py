"""`papayya run`."""

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from papayya.cli import apps, files, summaries, terminal
from papayya.cli.files import Row
from papayya.client.batch import Batch, Element
from papayya.client.records import item_record
from papayya.db import items, runs
from papayya.durable import previews, values
from papayya.durable.agents import AgentSpec
from papayya.durable.drive import check_id
from papayya.errors import EncodingError, InputError, SetupError
from papayya.settings import Settings
from papayya.threads import in_thread
from papayya.worker.project import Project

_ID_COLUMNS = ("item_id", "id")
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

    If the last run of this agent on this input did not finish, it is continued.
    """
    if file is not None and input is not None:
        raise typer.BadParameter("give an INPUT or --file, not both")
    if out is not None:
        files.check_writable(out, file)
    agent = apps.load_agent(app)
    rows = files.read_rows(file) if file is not None else [Row("INPUT", _parse_input(agent, input))]
    if file is not None and id_column is None:
        id_column = _default_id_column(rows)
    keys = _check_rows(agent, rows, id_column, tenant_column)

    project, messages = Project.of(Settings.load()), terminal.console(stderr=file is None)
    name = str(file.resolve()) if file else f"input {previews.fingerprint(values.encode(rows[0].value))}"
    if run_id is None and (run_id := project.read(runs.unfinished, agent.name, name)):
        messages.print(terminal.printable(f"Continuing run {run_id}. Pass a new --run-id to start afresh."))
    try:
        batch = Batch(agent, run_id=run_id, call_style="input", name=name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    elements = [
        batch.element(row.value, key, tenant, label=str(number) if file else None)
        for number, (row, (key, tenant)) in enumerate(zip(rows, keys, strict=True), 1)
    ]
    with _stopping_gently(batch), batch.progress.shown(len(elements)) if file else contextlib.nullcontext():
        results = batch.run(elements, concurrency=min(concurrency, len(elements) or 1), keep_going=True)

    if out is not None:
        files.write_results(out, _results(project, elements))
    summary = project.read(runs.summary, batch.id)
    assert summary is not None
    record = None if file else project.read(items.with_values, [elements[0].id])
    if record:
        [(row, stored)] = record
        if row.status == "completed":
            output = values.loads(stored.output)
            print(output if isinstance(output, str) else terminal.as_json(output, indent=2), flush=True)
        summaries.print_item(messages, item_record(row, stored), with_values=False)
    else:
        summaries.print_run(messages, project, summary)
    messages.print()
    if out is not None:
        messages.print(terminal.printable(f"Results: {out}"))
    if summary.status in ("paused", "queued", "running"):
        messages.print(
            "Work is left. Run this command again to continue; paused items need `papayya resume ID`."
        )
    elif summary.counts.get("failed"):
        messages.print(terminal.printable(f"To try the failed items again, add: --run-id {batch.id}"))
    summaries.print_link(
        messages, project, project.ui_url(item=elements[0].id) if record else project.ui_url(run=batch.id)
    )
    if unavailable := next((result for result in results if isinstance(result, SetupError)), None):
        raise unavailable
    failed = summary.counts.keys() & {"failed", "cancelled"}
    raise typer.Exit(1 if failed else 0 if summary.status == "completed" else 3)


def _parse_input(agent: AgentSpec, text: str | None) -> Any:
    """JSON if it reads as JSON and the agent takes that; otherwise the text itself."""
    if text is None:
        try:
            agent.arguments(None, "input")
        except InputError:
            raise typer.BadParameter(f"agent {agent.name!r} needs an INPUT, or --file") from None
        return None
    text = sys.stdin.read() if text == "-" else text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    try:
        agent.arguments(value, "input")
    except InputError:
        with contextlib.suppress(InputError):
            agent.arguments(text, "input")
            return text
    return value


def _default_id_column(rows: list[Row]) -> str | None:
    everywhere = (
        c for c in _ID_COLUMNS if all(isinstance(row.value, dict) and c in row.value for row in rows)
    )
    return next(everywhere, None)


def _check_rows(
    agent: AgentSpec, rows: list[Row], id_column: str | None, tenant_column: str | None
) -> list[tuple[str | None, str | None]]:
    """Each row's key and tenant. Raises for the first bad row, before anything has run."""
    keys, problems = [], []
    places: dict[str | None, str] = {}
    for row in rows:
        try:
            values.dumps(row.value, "The input")
            agent.arguments(row.value, "input")
            key, tenant = _cell(row, id_column, "--id-column"), _cell(row, tenant_column, "--tenant-column")
            if key is not None and places.setdefault(key, row.place) != row.place:
                raise InputError(f"The {id_column} {key!r} is also at {places[key]}. Give each row its own.")
            keys.append((key, tenant))
        except (ValueError, EncodingError) as error:
            problems.append(f"{row.place}: {error}")
    if problems:
        more = f" {len(problems) - 1} more rows have problems." if len(problems) > 1 else ""
        raise InputError(f"{problems[0]}{more} Nothing was run.")
    return keys


def _cell(row: Row, column: str | None, option: str) -> str | None:
    if column is None:
        return None
    if not isinstance(row.value, dict) or column not in row.value:
        known = f" Its columns are {', '.join(row.value)}." if isinstance(row.value, dict) else ""
        raise InputError(f"There is no column {column!r} for {option}.{known}")
    text = "" if row.value[column] is None else str(row.value[column]).strip()
    check_id(f"Column {column!r}", text)
    return text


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
            yield {**records.get(element.id, unstarted), "item_id": element.item_id}
