"""`papayya send`."""

from json import loads
from typing import Annotated

from typer import Argument, BadParameter, Option

from papayya.cli.arguments import By, Id, Json
from papayya.cli.output.terminal import print_json, say
from papayya.client.operator_client import OperatorClient


def command(
    id: Id,
    name: Annotated[str, Argument(help="The name that the item's wait_for gives.")],
    data: Annotated[str | None, Argument(help="The event's data, as JSON.")] = None,
    text: Annotated[bool, Option("--text", help="Send DATA as text, and not as JSON.")] = False,
    idempotency_key: Annotated[str | None, Option(help="The item takes one event for each key.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Send an event to an item. If the item is not waiting for it yet, it is kept."""
    try:
        value = data if text or data is None else loads(data)
    except (ValueError, RecursionError):
        raise BadParameter(
            """DATA must be JSON, such as '{"amount": 20}'. To send text, add --text"""
        ) from None
    client = OperatorClient.existing()
    sent = client.items.send(client.ids.item(id), name, value, idempotency_key=idempotency_key, by=by)
    if json:
        print_json(sent)
    elif sent["delivered"]:
        say(f"Delivered {name!r} to item {sent['run_id']}.")
    else:
        awaited = ", ".join(repr(wait["name"]) for wait in client.items.get(sent["run_id"])["waits"])
        now = f" It now waits for {awaited}." if awaited else ""
        say(f"Item {sent['run_id']} is not waiting for {name!r}, so the event is kept until it does.{now}")
