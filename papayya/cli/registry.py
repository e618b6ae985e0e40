"""Where each command is, so that only the one that was asked for need be imported."""

import importlib
from typing import Annotated

import typer

from papayya.cli.output.terminal import group

COMMANDS = {
    "run": "run.run",
    "chat": "chat.chat",
    "eval": "eval.evaluate",
    "worker": "worker.worker",
    "dev": "worker.dev",
    "serve": "serve.serve",
    "ui": "serve.ui",
    "status": "status.status",
    "logs": "status.logs",
    "approve": "approve.approve",
    "reject": "approve.reject",
    "resume": "resume.resume",
    "replay": "replay.replay",
    "doctor": "doctor.doctor",
    "prune": "prune.prune",
    **{name: f"{name}.commands" for name in ("triage", "runs", "items", "schedules", "traces")},
}


def app_for(wanted: str) -> typer.Typer:
    """With that command, or with all of them if it is none."""
    app = group("Run AI agents and LLM batch jobs durably on Temporal.")
    app.callback()(_options)
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module, _, attribute = COMMANDS[name].partition(".")
        command = getattr(importlib.import_module(f"papayya.cli.commands.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("papayya"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
