"""`papayya traces`."""

import asyncio
from typing import Annotated, Literal

import typer

from papayya._util.clock import timestamp
from papayya._util.display_text import printable, readable
from papayya.cli import arguments
from papayya.cli.output import terminal
from papayya.cli.output.terminal import as_json, print_table
from papayya.errors import PapayyaAPIError
from papayya.tracing import trace_store
from papayya.tracing.spans import Trace, display_status

commands = terminal.group("Look at the traces of agents' runs.")


@commands.command("list")
def list_traces(
    agent: arguments.Agent = None,
    status: Annotated[
        Literal["ok", "error"] | None, typer.Option(help="With or without a failed span.")
    ] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this session's.")] = None,
    limit: arguments.Limit = 20,
    json: arguments.Json = False,
) -> None:
    """List traces, latest first."""
    arguments.existing_project()
    found = asyncio.run(
        trace_store.traces().list(limit=limit, agent=agent, status=status, session_id=session)
    )
    if json:
        print(as_json([trace_store.as_data(trace) for trace in found], indent=2))
    elif found:
        header = ("TRACE", "AGENT", "RUN", "SPANS", "SECONDS", "STARTED", "SESSION")
        print_table(terminal.console(), map(_row, found), header)
    else:
        print("No traces.")


@commands.command()
def show(
    id: Annotated[str, typer.Argument(metavar="ID", help="A trace's id or an item's, or the start of one.")],
    json: arguments.Json = False,
) -> None:
    """Draw a trace's spans. The JSON has their inputs and outputs."""
    project = arguments.existing_project()
    if len(found := project.read(trace_store.with_id_prefix, id, 2)) > 1:
        raise PapayyaAPIError(400, f"Several traces' ids start with {id!r}. Give more of it.")
    if not (found := found or project.read(trace_store.of_item, arguments.identify(project, id)[1])):
        raise PapayyaAPIError(404, f"There is no trace {id!r}. `papayya traces list` shows them.")
    for trace in found:
        print(as_json(trace_store.as_data(trace), indent=2) if json else readable(str(trace)))
    if not json and (item := found[0].metadata.get("run_id")):
        print(printable(f"Item {item}"))


def _row(trace: Trace) -> list[str]:
    failed = f", {len(trace.errors)} failed" if trace.errors else ""
    return [
        trace.id[:12],
        str(trace.metadata.get("agent", trace.name)),
        display_status(trace),
        f"{len(trace.spans)}{failed}",
        f"{trace.duration or 0:.2f}",
        terminal.moment(timestamp(trace.start_time)),
        trace.session_id or "",
    ]
