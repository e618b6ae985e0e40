"""`papayya runs`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from papayya._ledger.commands import run_passes
from papayya._ledger.reports.summaries import summarise
from papayya._ledger.rows import run_rows
from papayya._settings import Settings
from papayya._util.display_text import counted, dollars, printable
from papayya.cli import app_loader, arguments, input_checks
from papayya.cli.arguments import Id, Json
from papayya.cli.commands import status
from papayya.cli.output import advice, result_file, run_follower, status_text, terminal
from papayya.cli.output.terminal import as_json, print_table
from papayya.client.resources.runs import Runs
from papayya.worker.connections import Connections

commands = terminal.group("Submit a file to workers, and follow or stop runs.")


@commands.command()
def submit(
    app: Annotated[
        str,
        typer.Argument(help="A Python file or module, to check the rows against; or just an agent's name."),
    ],
    file: Annotated[Path, typer.Option(help=input_checks.FILE_HELP)],
    id_column: input_checks.IdColumn = None,
    tenant_column: input_checks.TenantColumn = None,
    budget: Annotated[float | None, arguments.budget_option("The run's cap.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="The most items at once, on all workers.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: the file's name.")] = None,
    callback_url: Annotated[str | None, typer.Option(help="Where to POST the run's final record.")] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="With the same key, nothing is submitted twice.")
    ] = None,
    encoding: input_checks.Encoding = None,
    decimal: input_checks.Decimal = None,
    dates: input_checks.Dates = None,
    wait: run_follower.Wait = False,
    json: Json = False,
) -> None:
    """Submit every row of a file as one run, for workers to take."""
    agent = app_loader.load_agent(app) if app_loader.is_app(app) else None
    rows = input_checks.Inputs(
        file,
        agent,
        id_column=id_column,
        tenant_column=tenant_column,
        encoding=encoding,
        decimal=decimal,
        dates=dates,
    )
    project = Connections.of(Settings.load())
    run = Runs(project.settings).create(
        agent.name if agent else app,
        (
            {"input": row.value, "item_id": row.key or str(number), "partition_key": row.tenant}
            for number, row in enumerate(rows, 1)
        ),
        name=name or file.name[:60],
        budget_cents_cap=budget and budget * 100,
        concurrency_cap=concurrency,
        callback_url=callback_url,
        idempotency_key=idempotency_key,
    )
    ledger = project.run(project.ledger())
    ledger.write(run_rows.update, run["id"], source=str(file.resolve()), app=app if agent else None).result()
    if not json:
        print(printable(f"Run {run['id']} has {counted(run['item_count'], 'item')}, and is {run['status']}."))
    if wait:
        run_follower.follow(project, [run["id"]], json=json)
    elif json:
        print(as_json(run, indent=2))
    else:
        if run["reason"]:
            print(printable(f"It is {run['reason']}".replace(" APP", f" {app}" if agent else " APP")))
        print(f"To follow it: papayya runs wait {advice.short(run['id'])}")


@commands.command("list")
def list_runs(
    agent: arguments.Agent = None,
    item_id: Annotated[str | None, typer.Option(help="Only those that have an item with this key.")] = None,
    limit: arguments.Limit = 20,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    found = Runs(arguments.existing_project().settings).list(agent=agent, item_id=item_id, limit=limit)
    if json:
        print(as_json(found, indent=2))
        return
    lines = [
        (
            advice.short(run["id"]),
            run["agent"],
            run["name"] or "",
            run["status"],
            *(str(run[count]) for count in ("item_count", "degraded_count", "failed_count")),
            dollars(run["cost_usd"], run["cost_priced"]),
            terminal.moment(run["created_at"]),
        )
        for run in found
    ]
    header = ("run", "agent", "name", "status", "items", "not ok", "failed", "cost", "created")
    print_table(terminal.console(), lines, header)


@commands.command()
def get(id: Id, json: Json = False) -> None:
    """Show how a run stands."""
    status.show_run(arguments.existing_project(), arguments.run_id(id), json)


@commands.command("wait")
def wait_for_run(
    id: Id,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    json: Json = False,
) -> None:
    """Wait until nothing more can happen in a run without a person."""
    run_follower.follow(arguments.existing_project(), [arguments.run_id(id)], timeout=timeout, json=json)


@commands.command()
def export(
    id: Id,
    out: Annotated[
        Path | None, typer.Option(help=".jsonl or .csv. Default: JSON Lines on standard output.")
    ] = None,
) -> None:
    """Write each item's result, in order. A replay that completed stands in for its source."""
    project, id = arguments.existing_project(), arguments.run_id(id)
    run = project.read(run_rows.get, id)
    if out is not None:
        result_file.check_writable(out, Path(run.source) if run and run.source else None)
    found = _results(project, id)
    if out is None:
        result_file.write_lines(sys.stdout, found)
    else:
        result_file.write(out, found)
    if run and run.planned and (left := run.planned - project.read(summarise, run).total.items) > 0:
        print(f"Left out: {counted(left, 'row')} that the run has not started.", file=sys.stderr)


@commands.command()
def cancel(id: Id, json: Json = False) -> None:
    """Stop a run's unfinished items."""
    project = arguments.existing_project()
    run = Runs(project.settings).cancel(arguments.run_id(id))
    if json:
        print(as_json(run, indent=2))
    else:
        status_text.print_run(terminal.console(), project, run["id"])


def _results(project: Connections, run_id: str) -> Iterator[dict[str, Any]]:
    ids = project.read(run_passes.in_row_order, run_id)
    for start in range(0, len(ids), result_file.PAGE):
        yield from project.read(result_file.read, ids[start : start + result_file.PAGE]).values()
