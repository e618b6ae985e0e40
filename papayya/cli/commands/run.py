"""`papayya run`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Exit, Option

from papayya._input_files.source import ReadOptions
from papayya._result_files import result_file
from papayya.cli import app_loader, arguments, input_checks
from papayya.cli.hosting import command_runs
from papayya.cli.output import trial_text
from papayya.client._local_runs.dry_run import rehearse
from papayya.client._local_runs.local_run import new_run
from papayya.client.operator_client import OperatorClient
from papayya.durable.item_creation import check_id

_BUDGET_HELP = "The run's cap. To raise it, run again with a higher one."
_SAMPLE_HELP = "Run only N rows, spread over the file, and project the cost and time of them all."
_REUSE_HELP = "Start a new run that takes the reply to each identical model request from this one."
_DRY_RUN_HELP = "Check the input, show the first model request, and send nothing."


def command(
    context: Context,
    app: Annotated[str, Argument(help="A Python file or module, with :name if it has several agents.")],
    input: Annotated[str | None, Argument(help="One input, as JSON or text; - reads standard input.")] = None,
    file: Annotated[Path | None, Option(help=input_checks.FILE_HELP)] = None,
    out: Annotated[Path | None, Option(help=f"Write a result for each row: {arguments.OUT_FORMATS}.")] = None,
    join: arguments.Join = False,
    columns: input_checks.ColumnNames = None,
    id_column: input_checks.IdColumn = None,
    tenant_column: input_checks.TenantColumn = None,
    sample: Annotated[int | None, Option(min=1, metavar="N", help=_SAMPLE_HELP)] = None,
    limit: Annotated[
        int | None, Option(min=1, max=10**9, metavar="N", help="Run only the first N rows.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help=_DRY_RUN_HELP)] = False,
    reuse: Annotated[str | None, Option(metavar="RUN", help=_REUSE_HELP)] = None,
    budget: Annotated[float | None, arguments.budget_option(_BUDGET_HELP)] = None,
    concurrency: Annotated[int, Option(min=1, help="How many items run at once.")] = 10,
    batch: arguments.Batch = False,
    batch_deadline: arguments.BatchDeadline = None,
    run_id: arguments.RunId = None,
    sheet: input_checks.Sheet = None,
    encoding: arguments.Encoding = None,
    quoted: input_checks.Quoted = None,
    decimal: input_checks.Decimal = None,
    dates: input_checks.Dates = None,
) -> None:
    """Run an agent here, on one input or on every row of a file.

    Until a run has completed every row, the same command continues it.
    """
    if file is not None and input is not None:
        hint = ". If that is a pattern, put quotes around it" * Path(input[:200]).is_file()
        raise BadParameter(f"give an INPUT or --file, not both{hint}")
    if file is None and (
        given := [name for name in ("sample", "limit", "columns", "sheet") if context.params[name]]
    ):
        raise BadParameter(f"--{given[0]} needs --file")
    if sample and limit:
        raise BadParameter("give --sample or --limit, not both")
    if join and out is None:
        raise BadParameter("--join needs --out")
    if run_id is not None:
        check_id("--run-id", run_id, BadParameter)
    batching = arguments.batch_options(batch, batch_deadline)
    if out is not None:
        input_checks.check_out(out, file)
    agent = app_loader.load_agent(app)
    run = dataclasses.replace(new_run(agent, run_id=run_id, budget_usd=budget, **batching), app=app)
    if reuse is not None:
        run = run.reusing([OperatorClient.existing().ids.run(reuse)])
    run_options = command_runs.RunOptions(
        is_named=run_id is not None, concurrency=concurrency, out=out, join=join
    )

    if file is None:
        value = input_checks.parse(agent, input)
        if not dry_run:
            return command_runs.run_one(agent, value, run, run_options)
        rehearsal, what, count = rehearse(agent, value), "this input", 1
    else:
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
        inputs = input_checks.read_file(file, agent, options, limit)
        if out is not None:
            result_file.check_writable(out, file, min(sample or inputs.count, inputs.count))
        if not dry_run:
            run = dataclasses.replace(run, **command_runs.source_fields(file, inputs))
            run = dataclasses.replace(run, trial="sample" if sample else "limit" if limit else None)
            return command_runs.run_rows(agent, inputs, run, run_options, sample)
        rehearsal, what, count = rehearse(agent, inputs.row(1).value), inputs.place(1), inputs.count
    trial_text.print_rehearsal(rehearsal, what, count)
    raise Exit(rehearsal.has_failed)
