"""`papayya traces` and its subcommands."""

import asyncio
from typing import Annotated, Literal

from typer import Argument, Option

from papayya._util.clock import timestamp
from papayya._util.display_text import readable
from papayya.cli import arguments
from papayya.cli.output.terminal import (
    as_json,
    group,
    moment,
    print_conversation,
    print_json,
    print_table,
    say,
)
from papayya.client.operator_client import OperatorClient
from papayya.models._protocols.fields import field
from papayya.tracing import trace_store
from papayya.tracing.spans import Trace, display_status

commands = group("Look at the traces of agents' runs.")


@commands.command("list")
def list_traces(
    agent: arguments.Agent = None,
    status: Annotated[Literal["ok", "error"] | None, Option(help="With or without a failed span.")] = None,
    session: Annotated[str | None, Option(metavar="ID", help="Only this session's.")] = None,
    limit: arguments.Limit = 20,
    json: arguments.Json = False,
) -> None:
    """List traces, latest first."""
    OperatorClient.existing()  # Opening the store would create a ledger in a folder that has none.
    store = trace_store.traces()
    found = asyncio.run(store.list(limit=limit, agent=agent, status=status, session_id=session))
    if json:
        print_json([trace_store.as_data(trace) for trace in found])
    elif found:
        print_table(map(_row, found), ("TRACE", "AGENT", "RUN", "SPANS", "SECONDS", "STARTED", "SESSION"))
    else:
        print("No traces.")


@commands.command()
def show(
    id: Annotated[str, Argument(metavar="ID", help="A trace's id or an item's, or the start of one.")],
    json: arguments.Json = False,
    full: arguments.Full = False,
) -> None:
    """Draw a trace's spans, and show its model calls. The JSON has every span's input and output."""
    found = OperatorClient.existing().ids.traces(id)
    for trace in found:
        print(as_json(trace_store.as_data(trace), indent=2) if json else readable(str(trace)))
        for span in () if json else trace.spans:
            reply = field(span.output, "reply")
            if span.type == "llm" and (span.input or reply):
                messages = [*(span.input or ()), *([{"role": "assistant", "text": reply}] if reply else ())]
                heading, limit = (
                    f"{span.attributes.get('step')}, to {span.name}",
                    None if full else arguments.MESSAGE_CHARACTERS,
                )
                print_conversation(heading, messages, limit=limit)
    if not json and (item := found[0].metadata.get("run_id")):
        say(f"Item {item}")


def _row(trace: Trace) -> list[str]:
    failed = f", {len(trace.errors)} failed" if trace.errors else ""
    return [
        trace.id[:12],
        str(trace.metadata.get("agent", trace.name)),
        display_status(trace),
        f"{len(trace.spans)}{failed}",
        f"{trace.duration or 0:.2f}",
        moment(timestamp(trace.start_time)),
        trace.session_id or "",
    ]
