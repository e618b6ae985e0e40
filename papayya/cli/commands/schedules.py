"""`papayya schedules` and its subcommands."""

import contextlib
from json import loads
from typing import Annotated

from typer import Argument, Option

from papayya._settings import Settings
from papayya.cli import app_loader, arguments, input_checks
from papayya.cli.output import terminal
from papayya.client.operator_client import OperatorClient
from papayya.client.resources.schedules import ScheduleRecord, Schedules
from papayya.errors import BadArgument

commands = terminal.group("Run an agent on a cron schedule.")

Id = Annotated[str, Argument(metavar="ID", help="A schedule's id, or the start of one.")]


@commands.command()
def create(
    app: Annotated[str, Argument(help="A Python file or module, or just an agent's name.")],
    cron: Annotated[str, Argument(help='Minute, hour, day, month and weekday: "30 6 * * MON".')],
    timezone: Annotated[str, Option(help="Such as Europe/Paris.")] = "UTC",
    input: Annotated[str | None, Option(help="The input of each fire, as JSON or text.")] = None,
    budget: Annotated[float | None, arguments.budget_option("The budget of each fire.")] = None,
    json: arguments.Json = False,
) -> None:
    """Submit an item at each time that CRON matches. A worker must be up to run it."""
    value: object = input
    if agent := app_loader.load_agent(app) if app_loader.is_app(app) else None:
        value = input_checks.parse(agent, input, missing="--input")
    elif input is not None:
        with contextlib.suppress(ValueError, RecursionError):
            value = loads(input)
    name, cents = agent.name if agent else app, budget and budget * 100
    record = Schedules(Settings.load()).create(name, cron, timezone=timezone, input=value, budget_cents=cents)
    _print([record], record if json else None)


@commands.command("list")
def list_schedules(agent: arguments.Agent = None, json: arguments.Json = False) -> None:
    """List schedules, with when each fires next."""
    found = _schedules().list(agent)
    _print(found, found if json else None)


@commands.command()
def delete(id: Id) -> None:
    """Delete a schedule."""
    record = _schedules().delete(_in_full(id))
    back = " Its @schedule will bring it back when a worker starts." if record["in_code"] else ""
    terminal.say(f"Deleted {record['id']}.{back}")


@commands.command()
def enable(id: Id) -> None:
    """Let a schedule fire again."""
    _print([_schedules().enable(_in_full(id))], None)


@commands.command()
def disable(id: Id) -> None:
    """Keep a schedule, but stop it firing."""
    _print([_schedules().disable(_in_full(id))], None)


def _schedules() -> Schedules:
    return Schedules(OperatorClient.existing().settings)


def _in_full(given: str) -> str:
    """Complete an id that was given as a prefix, with or without its leading `schedule-`."""
    every = (record["id"] for record in _schedules().list())
    matches = [id for id in every if id.startswith((given, f"schedule-{given}"))]
    if len(matches) > 1 or not given:
        raise BadArgument(f"Several schedules start with {given!r}. Give more of the id.")
    return matches[0] if matches else given


def _print(records: list[ScheduleRecord], as_data: object) -> None:
    if as_data is not None:
        terminal.print_json(as_data)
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
    terminal.print_table(lines, ("schedule", "agent", "cron", "zone", "next", ""))
