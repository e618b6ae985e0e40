"""The `papayya` command."""

import sys

import typer

from papayya.cli import inspecting, running, serving
from papayya.cli.terminal import printable
from papayya.errors import PapayyaError

app = typer.Typer(
    help="Run AI agents and LLM batch jobs durably on Temporal.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    running.run,
    serving.worker,
    serving.dev,
    inspecting.status,
    inspecting.logs,
    inspecting.resume,
):
    app.command()(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        app(prog_name="papayya")
    except PapayyaError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
