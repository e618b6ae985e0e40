"""`papayya items`."""

from typing import Annotated

import typer

from papayya._ledger.rows.item_rows import FINISHED
from papayya._util.display_text import dollars, printable
from papayya.cli import arguments
from papayya.cli.arguments import Id, Json
from papayya.cli.commands import status
from papayya.cli.output import advice, status_text, terminal
from papayya.cli.output.terminal import as_json, brief, print_table
from papayya.client.resources.items import Items
from papayya.models.reply_reader import read_reply

commands = terminal.group("List, follow or stop single items.")


@commands.command("list")
def list_items(
    run: arguments.Run = None,
    agent: arguments.Agent = None,
    tenant: arguments.Tenant = None,
    status: Annotated[str | None, typer.Option(help="Only those with this status.")] = None,
    item_id: Annotated[str | None, typer.Option(help="Only those with this key.")] = None,
    item_id_prefix: Annotated[str | None, typer.Option(help="Only those whose key starts so.")] = None,
    limit: arguments.Limit = 50,
    after: Annotated[str | None, typer.Option(metavar="ID", help="The page that follows this item.")] = None,
    json: Json = False,
) -> None:
    """List items, newest first."""
    found = Items(arguments.existing_project().settings).list(
        run_id=run and arguments.run_id(run),
        agent=agent,
        partition_key=tenant,
        status=status,
        item_id=item_id,
        item_id_prefix=item_id_prefix,
        limit=limit,
        after=after and arguments.item_id(after),
    )
    if json:
        print(as_json(found, indent=2))
        return
    lines = [
        (
            advice.short(item["id"]),
            printable(item["item_id"] or "", 30),
            item["agent"],
            "superseded" if item["superseded"] else item["status"],
            item["outcome"] if item["step_count"] or item["status"] in ("completed", "failed") else "",
            dollars(item["cost_usd"], item["cost_priced"]),
            printable(item["reason"] or "", 100),
        )
        for item in found
    ]
    print_table(
        terminal.console(), lines, ("item", "item_id", "agent", "status", "outcome", "cost", "reason")
    )
    if len(found) == limit:
        print(printable(f"For the next page, add: --after {advice.short(found[-1]['id'])}"))


@commands.command()
def get(id: Id, json: Json = False) -> None:
    """Show how an item stands."""
    status.show_item(arguments.existing_project(), arguments.item_id(id), json)


@commands.command()
def stream(
    id: Id,
    from_step: Annotated[int, typer.Option(min=0, help="Leave out this many steps.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Print an item's steps as they are recorded, until it finishes or waits for a person."""
    for event in Items(arguments.existing_project().settings).stream(
        arguments.item_id(id), from_step=from_step
    ):
        data = event["data"]
        if json:
            line = as_json(event)
        elif event["event"] == "step":
            shown = data["outcome_reason"] or brief(read_reply(data["result"]).text or data["result"], 200)
            line = printable(f"{event['id']}  {data['label']}  {data['outcome_status']}  {shown}", 500)
        else:
            line = printable(": ".join(filter(None, [data["status"], data["reason"]])), 500)
        print(line, flush=True)
    status_text.exit_for(data["status"], {data["status"]: 1} if data["status"] in FINISHED else {})


@commands.command()
def cancel(id: Id, json: Json = False) -> None:
    """Stop an unfinished item."""
    record = Items(arguments.existing_project().settings).cancel(arguments.item_id(id))
    print(as_json(record, indent=2) if json else printable(f"Cancelled {record['id']}."))
