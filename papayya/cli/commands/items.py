"""`papayya items` and its subcommands."""

from typing import Annotated

from typer import Option

from papayya._statuses import FINISHED, RAN_TO_END
from papayya._util.display_text import dollars, printable
from papayya.cli import arguments
from papayya.cli.output import advice, status_text, terminal
from papayya.cli.output.terminal import as_json, brief, print_json, print_table, say
from papayya.client.operator_client import OperatorClient
from papayya.models._protocols.recognition import read_reply

commands = terminal.group("List, follow or stop single items.")


@commands.command("list")
def list_items(
    run: arguments.Run = None,
    agent: arguments.Agent = None,
    tenant: arguments.Tenant = None,
    status: Annotated[str | None, Option(help="Only those with this status.")] = None,
    item_id: Annotated[str | None, Option(help="Only those with this key.")] = None,
    item_id_prefix: Annotated[str | None, Option(help="Only those whose key starts so.")] = None,
    limit: arguments.Limit = 50,
    after: Annotated[str | None, Option(metavar="ID", help="The page that follows this item.")] = None,
    json: arguments.Json = False,
) -> None:
    """List items, newest first."""
    client = OperatorClient.existing()
    found = client.items.list(
        run_id=run and client.ids.run(run),
        agent=agent,
        partition_key=tenant,
        status=status,
        item_id=item_id,
        item_id_prefix=item_id_prefix,
        limit=limit,
        after=after and client.ids.item(after),
    )
    if json:
        print_json(found)
        return
    lines = [
        (
            advice.short(item["id"]),
            printable(item["item_id"] or "", 30),
            item["agent"],
            "superseded" if item["superseded"] else item["status"],
            item["outcome"] if item["step_count"] or item["status"] in RAN_TO_END else "",
            dollars(item["cost_usd"], item["cost_priced"]),
            printable(item["reason"] or "", 100),
        )
        for item in found
    ]
    print_table(lines, ("item", "item_id", "agent", "status", "outcome", "cost", "reason"))
    if len(found) == limit:
        say(f"For the next page, add: --after {advice.short(found[-1]['id'])}")


@commands.command()
def get(id: arguments.Id, json: arguments.Json = False) -> None:
    """Show how an item stands."""
    client = OperatorClient.existing()
    status_text.show_item(client, client.ids.item(id), json)


@commands.command()
def stream(
    id: arguments.Id,
    from_step: Annotated[int, Option(min=0, help="Leave out this many steps.")] = 0,
    json: Annotated[bool, Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Print an item's steps as they are recorded, until it finishes or waits for a person."""
    client = OperatorClient.existing()
    for event in client.items.stream(client.ids.item(id), from_step=from_step):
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
def cancel(id: arguments.Id, by: arguments.By = None, json: arguments.Json = False) -> None:
    """Stop an unfinished item."""
    client = OperatorClient.existing()
    record = client.items.cancel(client.ids.item(id), by=by)
    print(as_json(record, indent=2) if json else printable(f"Cancelled {record['id']}."))
