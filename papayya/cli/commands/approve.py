"""`papayya approve` and `reject`."""

import contextlib
import getpass
import json as jsonlib
import sys
from typing import Annotated, Any

import typer

from papayya._ledger.rows import item_rows
from papayya._util.display_text import printable
from papayya.cli.arguments import Id, Json, existing_project, item_id
from papayya.cli.output import advice, status_text, terminal
from papayya.cli.output.terminal import as_json
from papayya.client._queries import edit_check
from papayya.client.resources.items import Items
from papayya.durable._records.client_records import ItemRecord

CallId = Annotated[str | None, typer.Argument(help="Needed once the item has asked more than once.")]
Always = Annotated[bool, typer.Option("--always", help="The same for the tool's other calls in this run.")]
By = Annotated[str | None, typer.Option(help="Who decides, for the record. Default: your login name.")]


def approve(
    id: Id,
    call_id: CallId = None,
    always: Always = False,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Run it with these, in place of all its own.")
    ] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Let a tool call that waits for a person run."""
    edit, project = _edit(arguments), existing_project()
    client = Items(project.settings)
    record = client.approve(item_id(id), call_id, always=always, arguments=edit, by=by or _login())
    ledger = project.run(project.ledger())
    if edit is not None and not project.run(edit_check.is_accepted(ledger, record["id"], call_id)):
        print(edit_check.UNCHECKED, file=sys.stderr)
    _report("Approved", record, json)


def reject(
    id: Id,
    call_id: CallId = None,
    always: Always = False,
    message: Annotated[str | None, typer.Option(help="What the model reads as the call's result.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Skip a tool call that waits for a person. The run goes on without it."""
    client = Items(existing_project().settings)
    record = client.reject(item_id(id), call_id, always=always, message=message, by=by or _login())
    _report("Rejected", record, json)


def _edit(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(edit := jsonlib.loads(text), dict):
            return edit
    raise typer.BadParameter("""--arguments takes a JSON object, such as '{"amount": 20}'""")


def _login() -> str | None:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return None


def _report(verb: str, record: ItemRecord, json: bool) -> None:
    if json:
        print(as_json(record, indent=2))
        return
    row = existing_project().read(item_rows.get, record["id"])
    more = (
        "It still waits on:"
        if record["interruptions"]
        else f"{advice.who_continues(bool(row and row.call_style))}."
    )
    print(printable(f"{verb}, on item {record['id']}. {more}"))
    status_text.print_interruptions(terminal.console(), record)
