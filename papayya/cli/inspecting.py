"""`papayya status`, `logs` and `resume`."""

import dataclasses
import os
from typing import Annotated

import typer

from papayya.cli import summaries, terminal
from papayya.cli.terminal import as_json, dollars, print_table, printable
from papayya.client import reading
from papayya.client.items import Items
from papayya.db import items, runs
from papayya.durable import entries, rows
from papayya.durable.entries import noted
from papayya.durable.types import TaskEntry
from papayya.errors import PapayyaAPIError, SetupError
from papayya.models.replies import read_reply
from papayya.settings import Settings
from papayya.worker.project import Project

Id = Annotated[str, typer.Argument(help="An id, the start of one, or your own item_id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, with every value in full.")]


def status(id: Id, json: Json = False) -> None:
    """Show how a run or an item stands, and what it is waiting for."""
    project, out = Project.of(Settings.load()), terminal.console()
    is_run, id = _identify(project, id)
    if not is_run:
        record = Items(project.settings).get(id)
        url = project.ui_url(item=record["id"])
        if json:
            print(as_json({**record, "url": url}, indent=2))
            return
        summaries.print_item(out, record)
    else:
        open_items = project.read(items.search, run_id=id, statuses=items.OPEN, limit=reading.MAX_RECONCILED)
        project.run(reading.refresh(project, open_items))
        run, url = project.read(runs.summary, id), project.ui_url(run=id)
        assert run is not None
        if json:
            print(as_json({**dataclasses.asdict(run), "url": url}, indent=2))
            return
        summaries.print_run(out, project, run)
    summaries.print_link(out, project, url)


def logs(id: Id, json: Json = False) -> None:
    """Show the steps of an item, or of every item of a run."""
    project, out = Project.of(Settings.load()), terminal.console()
    is_run, id = _identify(project, id)
    client = Items(project.settings)
    ids = [row.id for row in reversed(project.read(items.search, run_id=id))] if is_run else [id]
    if json:
        print(as_json([{"run_id": item, **step} for item in ids for step in client.steps(item)], indent=2))
        return
    for item in ids:
        record = client.get(item)
        key = f" ({record['item_id']})" if record["item_id"] else ""
        out.print(
            printable(f"Item {record['id']}{key} of {record['agent']}: {record['status']}"), style="bold"
        )
        recorded = entries.split(project.read(rows.load_entries, record["id"]))[0]
        if recorded:
            print_table(
                out, map(_step_line, recorded), ("step", "outcome", "time", "cost", "input", "result")
            )
        if record["status"] != "completed":
            for line in (record["traceback"] or record["reason"] or "").splitlines():
                out.print(printable(line, 500))
        if is_run:
            out.print()


def resume(id: Id) -> None:
    """Let a paused item, or the paused items of a run, go on."""
    project = Project.of(Settings.load())
    is_run, id = _identify(project, id)
    ids = [id]
    if is_run:
        ids = [
            row.id for row in project.read(items.search, run_id=id, statuses=["paused"]) if not row.detached
        ]
    if not ids:
        raise PapayyaAPIError(
            409, f"No item of run {id!r} needs resuming. To continue the run, start it again."
        )
    for item in ids:
        resumed = Items(project.settings).resume(item)
        who = (
            "A worker that has its agent, or its caller run again,"
            if resumed["redriven"]
            else "Its caller, run again,"
        )
        print(printable(f"Resumed {resumed['run_id']}. {who} will continue it."))


def _identify(project: Project, given: str) -> tuple[bool, str]:
    """Whether the id is a run's, and the id in full. One that matches nothing is returned as it is."""
    settings = project.settings
    if project.embedded and not os.environ.get("PAPAYYA_DATABASE_URL") and not settings.home.is_dir():
        raise SetupError(
            f"Nothing has been run here: there is no {settings.home}. "
            "Change to the project's folder, or set PAPAYYA_HOME or PAPAYYA_DATABASE_URL."
        )
    if project.read(runs.summary, given):
        return True, given
    if row := project.read(items.find, given):
        return False, row.id
    matches = [(True, id) for id in project.read(runs.ids_starting, given, 3)]
    matches += [(False, id) for id in project.read(items.ids_starting, given, 3)]
    if len(matches) > 1:
        some = ", ".join(id for _, id in matches[:3])
        raise PapayyaAPIError(400, f"Several ids start with {given!r}, such as {some}. Give more of it.")
    return matches[0] if matches else (False, given)


def _step_line(entry: TaskEntry) -> tuple[str, ...]:
    result = (read_reply(entry.result).text if entry.kind == "llm" else None) or entry.result
    notes = [
        entry.outcome_reason and printable(entry.outcome_reason, 200),
        entry.retry_count and f"(retried {entry.retry_count}x)",
        not noted(entry, "error") and terminal.brief(result, 120),
    ]
    cost = dollars(entry.cost_usd) if entry.llm_provider_shape else ""
    shown = printable(as_json(noted(entry, "arguments") or {}), 80)
    seconds = f"{entry.duration_ms / 1000:.2f}s"
    return entry.label, entry.outcome_status, seconds, cost, shown, " ".join(str(n) for n in notes if n)
