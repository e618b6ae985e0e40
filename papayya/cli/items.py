"""`papayya items`."""

from typing import Annotated

import typer

from papayya.cli import ids, inspecting, problems, summaries, terminal
from papayya.cli.ids import Id, Json
from papayya.cli.terminal import as_json, brief, print_table
from papayya.client.items import Items
from papayya.db.items import FINISHED
from papayya.models.replies import read_reply
from papayya.showing import dollars, printable

commands = terminal.group("List, follow or stop single items.")


@commands.command("list")
def list_items(
    run: ids.Run = None,
    agent: ids.Agent = None,
    tenant: ids.Tenant = None,
    status: Annotated[str | None, typer.Option(help="Only those with this status.")] = None,
    item_id: Annotated[str | None, typer.Option(help="Only those with this key.")] = None,
    item_id_prefix: Annotated[str | None, typer.Option(help="Only those whose key starts so.")] = None,
    limit: ids.Limit = 50,
    after: Annotated[str | None, typer.Option(metavar="ID", help="The page that follows this item.")] = None,
    json: Json = False,
) -> None:
    """List items, newest first."""
    found = Items(ids.existing_project().settings).list(
        run_id=run and ids.run_id(run),
        agent=agent,
        partition_key=tenant,
        status=status,
        item_id=item_id,
        item_id_prefix=item_id_prefix,
        limit=limit,
        after=after and ids.item_id(after),
    )
    if json:
        print(as_json(found, indent=2))
        return
    lines = [
        (
            problems.short(item["id"]),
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
        print(printable(f"For the next page, add: --after {problems.short(found[-1]['id'])}"))


@commands.command()
def get(id: Id, json: Json = False) -> None:
    """Show how an item stands."""
    inspecting.show_item(ids.existing_project(), ids.item_id(id), json)


@commands.command()
def stream(
    id: Id,
    from_step: Annotated[int, typer.Option(min=0, help="Leave out this many steps.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Print an item's steps as they are recorded, until it finishes or waits for a person."""
    for event in Items(ids.existing_project().settings).stream(ids.item_id(id), from_step=from_step):
        data = event["data"]
        if json:
            line = as_json(event)
        elif event["event"] == "step":
            shown = data["outcome_reason"] or brief(read_reply(data["result"]).text or data["result"], 200)
            line = printable(f"{event['id']}  {data['label']}  {data['outcome_status']}  {shown}", 500)
        else:
            line = printable(": ".join(filter(None, [data["status"], data["reason"]])), 500)
        print(line, flush=True)
    summaries.exit_for(data["status"], {data["status"]: 1} if data["status"] in FINISHED else {})


@commands.command()
def cancel(id: Id, json: Json = False) -> None:
    """Stop an unfinished item."""
    record = Items(ids.existing_project().settings).cancel(ids.item_id(id))
    print(as_json(record, indent=2) if json else printable(f"Cancelled {record['id']}."))
