"""`papayya approve` and `reject`."""

import contextlib
import getpass
import json as jsonlib
import sys
from typing import Annotated, Any

import typer

from papayya.cli import ids, problems, summaries, terminal
from papayya.cli.ids import Id, Json
from papayya.cli.terminal import as_json
from papayya.client import edits
from papayya.client.items import Items
from papayya.db import items
from papayya.durable.records import ItemRecord
from papayya.showing import printable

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
    edit, project = _edit(arguments), ids.existing_project()
    client = Items(project.settings)
    record = client.approve(ids.item_id(id), call_id, always=always, arguments=edit, by=by or _login())
    ledger = project.run(project.ledger())
    if edit is not None and not project.run(edits.is_accepted(ledger, record["id"], call_id)):
        print(edits.UNCHECKED, file=sys.stderr)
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
    client = Items(ids.existing_project().settings)
    record = client.reject(ids.item_id(id), call_id, always=always, message=message, by=by or _login())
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
    row = ids.existing_project().read(items.get, record["id"])
    more = (
        "It still waits on:"
        if record["interruptions"]
        else f"{problems.who_continues(bool(row and row.call_style))}."
    )
    print(printable(f"{verb}, on item {record['id']}. {more}"))
    summaries.print_interruptions(terminal.console(), record)
