"""`papayya resume`."""

from typing import Annotated

from typer import BadParameter, Option

from papayya._util.display_text import counted, printable
from papayya.cli.arguments import By, Id, Json, budget_option
from papayya.cli.output import advice
from papayya.cli.output.terminal import as_json
from papayya.client.operator_client import OperatorClient

Budget = Annotated[float | None, budget_option("The run's new cap, or the item's new budget.")]
Live = Annotated[bool, Option("--live", help="Put no more of the run's requests in batches.")]


def command(id: Id, budget: Budget = None, live: Live = False, by: By = None, json: Json = False) -> None:
    """Let a paused item, or a paused run and its items, go on."""
    client = OperatorClient.existing()
    is_run, id = client.ids.identify(id)
    if live and not is_run:
        raise BadParameter("--live applies to a whole run, so give the run's id")
    if is_run:
        result: object = client.runs.resume(id, budget_usd=budget, live=live, by=by)
        if client.displays.run(id).task_queue is None:
            line = f"Resumed run {id}. Run its command or code again to continue it."
        else:
            line = f"Resumed run {id}. To follow it: papayya runs wait {advice.short(id)}"
    else:
        result = resumed = client.items.resume(id, budget_usd=budget, by=by)
        again = f", and run {counted(resumed['reexecuting'], 'step')} again" if resumed["reexecuting"] else ""
        line = f"Resumed {resumed['run_id']}. {advice.who_continues(resumed['redriven'])}{again}."
    print(as_json(result, indent=2) if json else printable(line))
