"""`papayya resume` and `replay`."""

from typing import Annotated

import typer

from papayya.cli import ids, problems, waiting
from papayya.cli.ids import Id, Json
from papayya.cli.terminal import as_json, counted, printable
from papayya.client.items import Items
from papayya.client.runs import Runs
from papayya.db import runs
from papayya.durable.records import RunRecord
from papayya.worker.project import Project

Fresh = Annotated[bool, typer.Option("--fresh", help="Reuse no recorded step.")]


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
        who = (
            "A worker that has its agent, or its caller run again,"
            if resumed["redriven"]
            else "Its caller, run again,"
        )
        again = f", and run {counted(resumed['reexecuting'], 'step')} again" if resumed["reexecuting"] else ""
        line = f"Resumed {resumed['run_id']}. {who} will continue it{again}."
    print(as_json(result, indent=2) if json else printable(line))


def replay(
    id: Id,
    from_step: Annotated[
        str | None, typer.Option(help="Of an item: the first step to run again, by label or position from 1.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replay what worked, too.")] = False,
    fresh: Fresh = False,
    tenant: ids.Tenant = None,
    outcome: Annotated[
        str | None, typer.Option(help="Of a run: not_ok (the default), degraded, failed, cancelled or any.")
    ] = None,
    app: waiting.App = None,
    wait: waiting.Wait = False,
    json: Json = False,
) -> None:
    """Run an item, or a run's items that did not work, again under today's code.

    Steps that worked before the first that did not are reused, and not paid for again.
    """
    project = ids.existing_project()
    is_run, id = ids.identify(project, id)
    if is_run and from_step is not None:
        raise typer.BadParameter("--from-step is for an item, and this is a run")
    if not is_run and (tenant or outcome):
        raise typer.BadParameter("--tenant and --outcome are for a run, and this is an item")
    items, their_runs = Items(project.settings), Runs(project.settings)
    with waiting.hosting(project, waiting.load(app, (their_runs if is_run else items).get(id)["agent"])):
        if is_run:
            run = their_runs.replay(
                id, tenant=tenant, outcome=outcome or ("any" if force else "not_ok"), fresh=fresh
            )
        else:
            step = int(from_step) if from_step and from_step.isdecimal() else from_step
            replayed = items.replay(id, from_step=step, force=force, fresh=fresh)
            run = their_runs.get(replayed["run_id"])
        if json and not (wait or app):
            print(as_json(run if is_run else replayed, indent=2))
        else:
            report_replays(project, [run], wait=wait or app is not None, json=json)


def report_replays(project: Project, started: list[RunRecord], *, wait: bool, json: bool = False) -> None:
    started = [run for run in started if run["item_count"]]
    if not started and not json:
        print("There is nothing to replay: each item worked, is unfinished, or has been triaged.")
    for run in started:
        if not json:
            print(printable(f"Replaying {counted(run['item_count'], 'item')} as {run['id']}."), flush=True)
        if not wait:
            if run["reason"]:
                print(printable(f"It is {run['reason']}"))
            print(f"For the report: papayya runs wait {problems.short(run['id'])}")
    if wait:
        waiting.follow(project, [run["id"] for run in started], json=json)
