"""`papayya eval`."""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from papayya._util.display_text import dollars, printable
from papayya.cli import app_loader, arguments
from papayya.cli.output import terminal
from papayya.cli.output.advice import short
from papayya.errors import CreditExhausted, InputError, WorkloadPaused

if TYPE_CHECKING:
    from papayya.evals import Report


def evaluate(
    app: Annotated[str, typer.Argument(help="A Python file or module, with :name to pick an agent.")],
    file: Annotated[Path, typer.Argument(help="JSON Lines: a case, or just its input, on each line.")],
    judge: Annotated[str | None, typer.Option(metavar="MODEL", help="Default: the agent's model.")] = None,
    threshold: Annotated[float | None, typer.Option(min=0, max=1, help="For every judged metric.")] = None,
    budget: Annotated[
        float | None, arguments.budget_option("The cap, for the agent and the judge together.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many cases run at once.")] = 8,
    run_id: Annotated[str | None, typer.Option(help="Start or continue the run with this id.")] = None,
    json: arguments.Json = False,
) -> None:
    """Grade an Agent on a dataset. It exits 1 if any case fails.

    Until it has given its report, the same command continues it.
    """
    from papayya.evals import Dataset  # The other commands need no agents loaded.

    if not (dataset := Dataset.from_jsonl(file)):
        raise InputError(f'{file} has no cases. Put one on each line, such as {{"input": "Hi"}}.')
    work = app_loader.build_agent(app, "eval").evaluate(
        dataset, judge=judge, threshold=threshold, concurrency=concurrency, budget_usd=budget, run_id=run_id
    )
    try:
        report = asyncio.run(work)
    except (WorkloadPaused, CreditExhausted) as paused:
        run = getattr(paused, "run_id", None)
        look = f" See: papayya status {short(run)}" if run else ""
        advice = "Run this command again to continue, with a higher --budget if that was reached."
        print(printable(f"The evaluation is paused ({paused}). {advice}{look}"), file=sys.stderr)
        raise typer.Exit(3) from None
    if json:
        print(terminal.as_json(_as_data(report), indent=2))
    else:
        print(report)
        items = f"papayya items list --run {short(report.run_id or '')}"
        print(printable(f"Cost {dollars(report.cost_usd)}. Its items: {items}"))
    raise typer.Exit(1 if report.failed else 0)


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
    return {
        **{
            name: getattr(report, name)
            for name in ("agent_name", "run_id", "cost_usd", "pass_rate", "score", "metrics")
        },
        "cases": cases,
    }
