"""`papayya reject`."""

from typing import Annotated

from typer import Option

from papayya.cli.arguments import Always, By, CallId, Id, Json
from papayya.cli.output.status_text import print_decision
from papayya.client.operator_client import OperatorClient


def command(
    id: Id,
    call_id: CallId = None,
    always: Always = False,
    message: Annotated[str | None, Option(help="What the model reads as the call's result.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Skip a tool call that waits for a person. The run goes on without it."""
    client = OperatorClient.existing()
    record = client.items.reject(client.ids.item(id), call_id, always=always, message=message, by=by)
    print_decision(client, "Rejected", record, json)
