"""`papayya resume`."""

from typing import Annotated

from papayya.cli import ids, problems
from papayya.cli.ids import Id, Json
from papayya.cli.terminal import as_json
from papayya.client.items import Items
from papayya.client.runs import Runs
from papayya.db import runs
from papayya.showing import counted, printable


def resume(
    id: Id,
    budget: Annotated[float | None, ids.budget_option("The run's new cap, or the item's new budget.")] = None,
    json: Json = False,
) -> None:
    """Let a paused item, or a paused run and its items, go on."""
    project = ids.existing_project()
    is_run, id = ids.identify(project, id)
    if is_run:
        result: object = Runs(project.settings).resume(id, budget_usd=budget)
        submitted = (run := project.read(runs.get, id)) is not None and run.task_queue is not None
        following = f"To follow it: papayya runs wait {problems.short(id)}"
        line = (
            f"Resumed run {id}. {following if submitted else 'Run its command or code again to continue it.'}"
        )
    else:
        result = resumed = Items(project.settings).resume(id, budget_usd=budget)
        again = f", and run {counted(resumed['reexecuting'], 'step')} again" if resumed["reexecuting"] else ""
        line = f"Resumed {resumed['run_id']}. {problems.who_continues(resumed['redriven'])}{again}."
    print(as_json(result, indent=2) if json else printable(line))
