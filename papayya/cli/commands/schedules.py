"""`papayya schedules`."""

import contextlib
import json as json_module
from typing import Annotated

import typer

from papayya._settings import Settings
from papayya._util.display_text import printable
from papayya.cli import app_loader, arguments, input_checks
from papayya.cli.arguments import Json
from papayya.cli.output import terminal
from papayya.cli.output.terminal import as_json, print_table
from papayya.client.resources.schedules import ScheduleRecord, Schedules
from papayya.errors import PapayyaAPIError

commands = terminal.group("Run an agent on a cron schedule.")

Id = Annotated[str, typer.Argument(metavar="ID", help="A schedule's id, or the start of one.")]


@commands.command()
def create(
    app: Annotated[str, typer.Argument(help="A Python file or module, or just an agent's name.")],
    cron: Annotated[str, typer.Argument(help='Minute, hour, day, month and weekday: "30 6 * * MON".')],
    timezone: Annotated[str, typer.Option(help="Such as Europe/Paris.")] = "UTC",
    input: Annotated[str | None, typer.Option(help="The input of each fire, as JSON or text.")] = None,
    budget: Annotated[float | None, arguments.budget_option("The budget of each fire.")] = None,
    json: Json = False,
) -> None:
    """Submit an item at each time that CRON matches. A worker must be up to run it."""
    value: object = input
    if agent := app_loader.load_agent(app) if app_loader.is_app(app) else None:
        value = input_checks.parse(agent, input, missing="--input").value
    elif input is not None:
        with contextlib.suppress(ValueError, RecursionError):
            value = json_module.loads(input)
    record = Schedules(Settings.load()).create(
        agent.name if agent else app,
        cron,
        timezone=timezone,
        input=value,
        budget_cents=budget and budget * 100,
    )
    _print([record], record if json else None)


@commands.command("list")
def list_schedules(agent: arguments.Agent = None, json: Json = False) -> None:
    """List schedules, with when each fires next."""
    found = Schedules(arguments.existing_project().settings).list(agent)
    _print(found, found if json else None)


@commands.command()
def delete(id: Id) -> None:
    """Delete a schedule."""
    record = Schedules(arguments.existing_project().settings).delete(_in_full(id))
    back = " Its @schedule will bring it back when a worker starts." if record["in_code"] else ""
    print(printable(f"Deleted {record['id']}.{back}"))


@commands.command()
def enable(id: Id) -> None:
    """Let a schedule fire again."""
    _print([Schedules(arguments.existing_project().settings).enable(_in_full(id))], None)


@commands.command()
def disable(id: Id) -> None:
    """Keep a schedule, but stop it firing."""
    _print([Schedules(arguments.existing_project().settings).disable(_in_full(id))], None)


def _in_full(given: str) -> str:
    every = (record["id"] for record in Schedules(arguments.existing_project().settings).list())
    matches = [id for id in every if id.startswith((given, f"schedule-{given}"))]
    if len(matches) > 1 or not given:
        raise PapayyaAPIError(400, f"Several schedules start with {given!r}. Give more of the id.")
    return matches[0] if matches else given


def _print(records: list[ScheduleRecord], as_data: object) -> None:
    if as_data is not None:
        print(as_json(as_data, indent=2))
        return
    lines = [
        (
            record["id"],
            record["agent_id"],
            record["cron"],
            record["timezone"],
            terminal.moment(record["next_run_at"]) if record["next_run_at"] else "disabled",
            "@schedule" if record["in_code"] else "",
        )
        for record in records
    ]
    print_table(terminal.console(), lines, ("schedule", "agent", "cron", "zone", "next", ""))
