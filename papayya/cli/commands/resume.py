"""`papayya resume`."""

from typing import Annotated

from papayya._ledger.rows import run_rows
from papayya._util.display_text import counted, printable
from papayya.cli import arguments
from papayya.cli.arguments import Id, Json
from papayya.cli.output import advice
from papayya.cli.output.terminal import as_json
from papayya.client.resources.items import Items
from papayya.client.resources.runs import Runs


def resume(
    id: Id,
    budget: Annotated[
        float | None, arguments.budget_option("The run's new cap, or the item's new budget.")
    ] = None,
    json: Json = False,
) -> None:
    """Let a paused item, or a paused run and its items, go on."""
    project = arguments.existing_project()
    is_run, id = arguments.identify(project, id)
    if is_run:
        result: object = Runs(project.settings).resume(id, budget_usd=budget)
        submitted = (run := project.read(run_rows.get, id)) is not None and run.task_queue is not None
        following = f"To follow it: papayya runs wait {advice.short(id)}"
        line = (
            f"Resumed run {id}. {following if submitted else 'Run its command or code again to continue it.'}"
        )
    else:
        result = resumed = Items(project.settings).resume(id, budget_usd=budget)
        again = f", and run {counted(resumed['reexecuting'], 'step')} again" if resumed["reexecuting"] else ""
        line = f"Resumed {resumed['run_id']}. {advice.who_continues(resumed['redriven'])}{again}."
    print(as_json(result, indent=2) if json else printable(line))
