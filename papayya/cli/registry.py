"""Lists the commands, and imports only the one that was asked for.

The module `commands/NAME.py` has either a function called `command`, or a group called `commands`.
"""

import importlib
from typing import Annotated

import typer

from papayya.cli.output.terminal import group

COMMANDS = (
    *("run", "chat", "eval", "worker", "dev", "serve", "ui", "status", "logs", "approve", "reject"),
    *("answer", "send", "resume", "replay", "doctor", "prune", "erase", "triage", "runs", "items"),
    *("schedules", "traces"),
)


def app_for(wanted: str) -> typer.Typer:
    """Build an application with only that command, or with all of them if there is no such command."""
    app = group("Run AI agents and LLM batch jobs durably on Temporal.")
    app.callback()(_options)
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module = importlib.import_module(f"papayya.cli.commands.{name}")
        if hasattr(module, "commands"):
            app.add_typer(module.commands, name=name)
        else:
            app.command(name)(module.command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("papayya"))
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")]


def _options(version: _Version = False) -> None:
    pass
