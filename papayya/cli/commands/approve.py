"""`papayya approve`."""

import contextlib
from json import loads
from typing import Annotated, Any

from typer import BadParameter, Option

from papayya.cli.arguments import Always, By, CallId, Id, Json
from papayya.cli.output.status_text import print_decision
from papayya.cli.output.terminal import say
from papayya.client._queries.edit_check import UNCHECKED
from papayya.client.operator_client import OperatorClient

Edit = Annotated[str | None, Option(metavar="JSON", help="Run it with these, in place of all its own.")]


def command(
    id: Id,
    call_id: CallId = None,
    always: Always = False,
    arguments: Edit = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Let a tool call that waits for a person run."""
    edit, client = None if arguments is None else _parse_edit(arguments), OperatorClient.existing()
    record = client.items.approve(client.ids.item(id), call_id, always=always, arguments=edit, by=by)
    if edit is not None and not client.is_edit_accepted(record["id"], call_id):
        say(UNCHECKED, stderr=True)
    print_decision(client, "Approved", record, json)


def _parse_edit(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(edit := loads(text), dict):
            return edit
    raise BadParameter("""--arguments takes a JSON object, such as '{"amount": 20}'""")
