"""`papayya erase`."""

from typing import Annotated

from typer import Option

from papayya._util.display_text import counted
from papayya.cli.arguments import Json, seconds_in
from papayya.cli.output.terminal import print_json, say
from papayya.client.operator_client import OperatorClient
from papayya.errors import BadArgument

_NOUNS = {
    "items": "item",
    "runs": "run",
    "steps": "step",
    "events": "event",
    "traces": "trace",
    "sessions": "session",
    "messages": "message",
    "memories": "remembered fact",
    "cache_entries": "cached value",
    "eval_cases": "evaluation case",
    "schedules": "schedule",
    "workflows": "workflow",
}
_LISTED = 20


def command(
    user: Annotated[str | None, Option(help="The person's user_id.")] = None,
    tenant: Annotated[str | None, Option(help="The tenant's partition_key.")] = None,
    item_id: Annotated[
        str | None, Option(help="Your own key for items, in any run, or an item's id.")
    ] = None,
    session: Annotated[str | None, Option(help="A session's id.")] = None,
    timeout: Annotated[
        str, Option(metavar="TIME", help="How long to wait for steps and for Temporal.")
    ] = "2m",
    yes: Annotated[bool, Option("--yes", help="Erase it. Without this it is only counted.")] = False,
    json: Json = False,
) -> None:
    """Delete a person's or a tenant's items, sessions, memories, traces and workflows, for good.

    Only anonymous cost totals are kept. Several ids narrow each other. If it is interrupted, repeat it.
    """
    from papayya.client._erasure.eraser import Eraser  # It imports Temporal's client, which is slow.

    if (user, tenant, item_id, session) == (None,) * 4:
        raise BadArgument("Nothing was named to erase. Give --user, --tenant, --item-id or --session.")
    seconds, eraser = seconds_in("--timeout", timeout), Eraser(OperatorClient.existing().settings)
    erased = eraser.erase(
        user_id=user,
        partition_key=tenant,
        item_id=item_id,
        session_id=session,
        dry_run=not yes,
        timeout=seconds,
    )
    if json:
        return print_json(erased)
    counts = {
        noun: count for key, noun in _NOUNS.items() if isinstance(count := erased.get(key), int) and count
    }
    what = ", ".join(counted(count, noun) for noun, count in counts.items())
    if not what:
        say("There is nothing to erase.")
    else:
        say(f"Erased {what}." if yes else f"This would erase {what}. To do so, add --yes.")
    if erased["open_items"]:
        unfinished = counted(erased["open_items"], "unfinished item")
        say(f"That {'cancelled' if yes else 'would cancel'} {unfinished}.")
    if erased["workflows_pending"]:
        pending = counted(erased["workflows_pending"], "workflow")
        say(f"Temporal is still deleting {pending}. Repeat this command in a minute.")
    _list("These items are kept because they are not theirs alone", erased["shared_items"], "--item-id")
    return _list("These sessions keep their other turns", erased["shared_sessions"], "--session")


def _list(heading: str, ids: list[str], flag: str) -> None:
    if ids:
        say(f"{heading}, and may still hold the text. To erase one whole, use {flag}:")
        for id in ids[:_LISTED]:
            say(f"  {id}")
        if len(ids) > _LISTED:
            say(f"  and {len(ids) - _LISTED:,} more, which --json lists")
