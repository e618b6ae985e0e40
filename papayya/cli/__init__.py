"""The `papayya` command."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from papayya.cli import (
    approving,
    chatting,
    doctor,
    evaluating,
    inspecting,
    items,
    pruning,
    replaying,
    resuming,
    running,
    runs,
    schedules,
    serving,
    traces,
    triage,
    working,
)
from papayya.cli.terminal import group
from papayya.errors import PapayyaError, RunaError
from papayya.showing import printable

app = group("Run AI agents and LLM batch jobs durably on Temporal.")
for command in (
    running.run,
    chatting.chat,
    working.worker,
    working.dev,
    serving.serve,
    serving.ui,
    inspecting.status,
    inspecting.logs,
    approving.approve,
    approving.reject,
    resuming.resume,
    replaying.replay,
    doctor.doctor,
    pruning.prune,
):
    app.command()(command)
app.command("eval")(evaluating.evaluate)
for module in (triage, runs, items, schedules, traces):
    app.add_typer(module.commands, name=module.__name__.rpartition(".")[2])


def _print_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("papayya"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        app(prog_name="papayya")
    except (PapayyaError, RunaError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
