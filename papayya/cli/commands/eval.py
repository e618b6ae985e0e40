"""`papayya eval`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from papayya._util.display_text import dollars
from papayya.cli import app_loader, arguments
from papayya.cli.output.advice import short
from papayya.cli.output.terminal import print_json, say
from papayya.errors import CreditExhausted, InputError, WorkloadPaused

if TYPE_CHECKING:
    from papayya.evals import Report

Budget = Annotated[float | None, arguments.budget_option("The cap, for the agent and the judge together.")]


def command(
    app: arguments.AgentApp,
    file: Annotated[Path, Argument(help="JSON Lines: a case, or just its input, on each line.")],
    judge: Annotated[str | None, Option(metavar="MODEL", help="Default: the agent's model.")] = None,
    threshold: Annotated[float | None, Option(min=0, max=1, help="For every judged metric.")] = None,
    budget: Budget = None,
    concurrency: Annotated[int, Option(min=1, help="How many cases run at once.")] = 8,
    batch: arguments.Batch = False,
    batch_deadline: arguments.BatchDeadline = None,
    run_id: arguments.RunId = None,
    encoding: arguments.Encoding = None,
    json: arguments.Json = False,
) -> None:
    """Grade an Agent on a dataset. It exits 1 if any case fails.

    Until it has given its report, the same command continues it.
    """
    from papayya.evals import Dataset  # It is slow to import, and `papayya --help` loads this module.

    batching = arguments.batch_options(batch, batch_deadline)
    if not (dataset := Dataset.from_jsonl(file, encoding=encoding)):
        raise InputError(f'{file} has no cases. Put one on each line, such as {{"input": "Hi"}}.')
    work = app_loader.build_agent(app, "eval").evaluate(
        dataset,
        judge=judge,
        threshold=threshold,
        concurrency=concurrency,
        budget_usd=budget,
        run_id=run_id,
        **batching,
    )
    try:
        report = asyncio.run(work)
    except (WorkloadPaused, CreditExhausted) as paused:
        run = getattr(paused, "run_id", None)
        look = f" See: papayya status {short(run)}" if run else ""
        advice = "Run this command again to continue, with a higher --budget if that was reached."
        say(f"The evaluation is paused ({paused}). {advice}{look}", stderr=True)
        raise Exit(3) from None
    if json:
        print_json(_as_data(report))
    else:
        print(report)
        items = f"papayya items list --run {short(report.run_id or '')}"
        say(f"Cost {dollars(report.cost_usd)}. Its items: {items}")
    raise Exit(1 if report.failed else 0)


def _as_data(report: "Report") -> dict[str, Any]:
    regressed = {each.index for each in report.regressions}
    cases = [
        {
            "id": each.id,
            "input": each.case.input,
            "output": each.run.output,
            "run_id": each.run.run_id,
            "passed": each.passed,
            "regressed": each.index in regressed,
            "results": each.results,
        }
        for each in report.cases
    ]
    totals = ("agent_name", "run_id", "cost_usd", "pass_rate", "score", "metrics")
    return {**{name: getattr(report, name) for name in totals}, "cases": cases}
