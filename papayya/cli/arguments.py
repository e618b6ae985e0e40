"""The arguments that many commands share, and what an ID on the command line stands for."""

import os
from typing import Annotated

import typer

from papayya._fences import to_nanos
from papayya._ledger.rows import item_rows, run_rows
from papayya._settings import Settings
from papayya.errors import PapayyaAPIError, SetupError
from papayya.worker.connections import Connections


def _check_budget(dollars: float | None) -> float | None:
    try:
        to_nanos("a budget", dollars)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return dollars


Id = Annotated[str, typer.Argument(metavar="ID", help="An id, the start of one, or your own item_id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, with every value in full.")]
Agent = Annotated[str | None, typer.Option(help="Only this agent's.")]
Run = Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run's.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
Metrics = Annotated[str | None, typer.Option(metavar="IP:PORT", help="Serve Prometheus's metrics there.")]
Limit = Annotated[int, typer.Option(min=1, max=10**9, help="The most to show.")]


def budget_option(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="DOLLARS", callback=_check_budget, help=help)
    return option


def is_unused(project: Connections) -> bool:
    is_local = project.embedded and not os.environ.get("PAPAYYA_DATABASE_URL")
    return is_local and not project.settings.home.is_dir()


def existing_project() -> Connections:
    """For a command that only makes sense where something has been run."""
    project = Connections.of(Settings.load())
    if is_unused(project):
        raise SetupError(
            f"Nothing has been run here: there is no {project.settings.home}. "
            "Change to the project's folder, or set PAPAYYA_HOME or PAPAYYA_DATABASE_URL."
        )
    return project


def identify(project: Connections, given: str) -> tuple[bool, str]:
    """Whether the id is a run's, and the id in full. One that matches nothing is returned as it is."""
    if project.read(run_rows.get, given):
        return True, given
    if row := project.read(item_rows.find, given):
        return False, row.id
    matches = [(True, id) for id in project.read(run_rows.ids_starting, given, 3)]
    matches += [(False, id) for id in project.read(item_rows.ids_starting, given, 3)]
    if len(matches) > 1 or not given:
        some = ", ".join(id for _, id in matches[:3])
        raise PapayyaAPIError(400, f"Several ids start with {given!r}, such as {some}. Give more of it.")
    return matches[0] if matches else (False, given)


def run_id(given: str) -> str:
    project = existing_project()
    matches = [given] if project.read(run_rows.get, given) else project.read(run_rows.ids_starting, given, 2)
    is_run, id = (True, matches[0]) if len(matches) == 1 and given else identify(project, given)
    row = None if is_run else project.read(item_rows.get, id)
    if not is_run and (row is None or row.run_id != id):
        hint = f"It is an item of run {row.run_id}." if row else "`papayya runs list` shows them."
        raise PapayyaAPIError(404, f"There is no run {given!r}. {hint}")
    return id


def item_id(given: str) -> str:
    is_run, id = identify(project := existing_project(), given)
    if is_run:
        run, members = project.read(run_rows.get, id), project.read(item_rows.of_run, id, 0, 2)
        if run and run.planned == len(members) == 1:  # As `papayya run` makes for one input.
            return members[0][1]
        raise PapayyaAPIError(
            400, f"{id!r} is a run, not an item. See its items: papayya items list --run {id}"
        )
    return id
