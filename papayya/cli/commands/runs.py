"""`papayya runs` and its subcommands."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from papayya._input_files.source import ReadOptions
from papayya._result_files import result_file
from papayya._util.display_text import counted, dollars
from papayya.cli import app_loader, arguments, input_checks
from papayya.cli.arguments import Id, Json
from papayya.cli.output import advice, diff_text, run_follower, status_text, terminal
from papayya.cli.output.task_progress import TaskProgress
from papayya.cli.output.terminal import print_json, print_table, say
from papayya.client.operator_client import OperatorClient

commands = terminal.group("Submit a file to workers, and follow, compare or stop runs.")

_APP_HELP = "A Python file or module, to check the rows against; or just an agent's name."
_DIFF_ROWS = 20
_DIFF_LIMIT_HELP = f"The most changed rows to show. Default: {_DIFF_ROWS}, or all with --json."
_EXPECTED_HELP = "Give each run's accuracy against this column of the input."
_FIELD_HELP = "The result's field to grade. Default: the one named like the column."
Out = Annotated[Path | None, Option(help=f"{arguments.OUT_FORMATS}. Default: JSON Lines on standard output.")]
Key = Annotated[str | None, Option(help="With the same key, nothing is submitted twice.")]


@commands.command()
def submit(
    app: Annotated[str, Argument(help=_APP_HELP)],
    file: Annotated[Path, Option(help=input_checks.FILE_HELP)],
    columns: input_checks.ColumnNames = None,
    id_column: input_checks.IdColumn = None,
    tenant_column: input_checks.TenantColumn = None,
    budget: Annotated[float | None, arguments.budget_option("The run's cap.")] = None,
    concurrency: Annotated[int | None, Option(min=1, help="The most items at once, on all workers.")] = None,
    batch: arguments.Batch = False,
    batch_deadline: arguments.BatchDeadline = None,
    name: Annotated[str | None, Option(help="Default: the file's name.")] = None,
    callback_url: Annotated[str | None, Option(help="Where to POST the run's final record.")] = None,
    idempotency_key: Key = None,
    sheet: input_checks.Sheet = None,
    encoding: arguments.Encoding = None,
    quoted: input_checks.Quoted = None,
    decimal: input_checks.Decimal = None,
    dates: input_checks.Dates = None,
    wait: arguments.Wait = False,
    json: Json = False,
) -> None:
    """Submit every row of a file as one run, for workers to take."""
    batching = arguments.batch_options(batch, batch_deadline)
    agent = app_loader.load_agent(app) if app_loader.is_app(app) else None
    options = ReadOptions(
        id_column=id_column,
        tenant_column=tenant_column,
        columns=input_checks.column_names(columns),
        sheet=sheet,
        encoding=encoding,
        quoted=quoted,
        decimal=decimal,
        dates=dates,
    )
    rows = input_checks.read_file(file, agent, options)
    client = OperatorClient()
    run = client.runs.create(
        agent.name if agent else app,
        (
            {"input": row.value, "item_id": row.key or str(number), "partition_key": row.tenant}
            for number, row in enumerate(rows, 1)
        ),
        name=name or file.resolve().name[:60],
        budget_cents_cap=budget and budget * 100,
        concurrency_cap=concurrency,
        callback_url=callback_url,
        idempotency_key=idempotency_key,
        **batching,
    )
    client.record_source(run["id"], file, app if agent else None, rows)
    if not json:
        say(f"Run {run['id']} has {counted(run['item_count'], 'item')}, and is {run['status']}.")
    if wait:
        run_follower.follow(client, [run["id"]], json=json)
    elif json:
        print_json(run)
    else:
        if run["reason"]:
            say(f"It is {run['reason']}".replace(" APP", f" {app}" if agent else " APP"))
        say(f"To follow it: papayya runs wait {advice.short(run['id'])}")


@commands.command("list")
def list_runs(
    agent: arguments.Agent = None,
    item_id: Annotated[str | None, Option(help="Only those that have an item with this key.")] = None,
    limit: arguments.Limit = 20,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    found = OperatorClient.existing().runs.list(agent=agent, item_id=item_id, limit=limit)
    if json:
        print_json(found)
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
    print_table(lines, ("run", "agent", "name", "status", "items", "not ok", "failed", "cost", "created"))


@commands.command()
def get(id: Id, json: Json = False) -> None:
    """Show how a run stands."""
    client = OperatorClient.existing()
    status_text.show_run(client, client.ids.run(id), json)


@commands.command("wait")
def wait_for_run(
    id: Id,
    timeout: Annotated[float | None, Option(min=0, help="Give up after this many seconds.")] = None,
    json: Json = False,
) -> None:
    """Wait until nothing more can happen in a run without a person."""
    client = OperatorClient.existing()
    run_follower.follow(client, [client.ids.run(id)], timeout=timeout, json=json)


@commands.command()
def export(id: Id, out: Out = None, join: arguments.Join = False) -> None:
    """Write each item's result, in order. A replay that completed stands in for its source."""
    client = OperatorClient.existing()
    run = client.displays.run(client.ids.run(id))
    rows = client.displays.results_with_rows(run.id)
    if out is None:
        result_file.write_lines(sys.stdout, rows, join=join)
    else:
        input_checks.check_out(out, run.source_path)
        with TaskProgress(f"Writing {out}"):
            notices = result_file.write(out, rows, join=join)
        for notice in notices:
            say(notice, stderr=True)
    if run.planned and (left := client.displays.run_summary(run.id).unstarted):
        say(f"Left out: {counted(left, 'row')} that the run has not started.", stderr=True)


@commands.command()
def diff(
    a: Annotated[str, Argument(help="The first run, which is usually the earlier.")],
    b: Annotated[str, Argument(help="The second run.")],
    expected: Annotated[str | None, Option(metavar="COLUMN", help=_EXPECTED_HELP)] = None,
    field: Annotated[str | None, Option(metavar="NAME", help=_FIELD_HELP)] = None,
    limit: Annotated[int | None, Option(min=0, max=10**9, help=_DIFF_LIMIT_HELP)] = None,
    json: Json = False,
) -> None:
    """Compare two runs: which rows changed and how, and their outcomes, cost and time."""
    client, limit = OperatorClient.existing(), _DIFF_ROWS if limit is None and not json else limit
    with TaskProgress("Comparing"):
        found = client.runs.diff(
            client.ids.run(a), client.ids.run(b), expected=expected, field=field, limit=limit
        )
    (print_json if json else diff_text.print_diff)(found)


@commands.command()
def cancel(id: Id, by: arguments.By = None, json: Json = False) -> None:
    """Stop a run's unfinished items."""
    client = OperatorClient.existing()
    run = client.runs.cancel(client.ids.run(id), by=by)
    if json:
        print_json(run)
    else:
        status_text.print_run(client, run["id"])
