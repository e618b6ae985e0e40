"""`papayya prune`."""

import time
from datetime import timedelta
from typing import Annotated

from typer import Option

from papayya._util.display_text import counted
from papayya.cli.arguments import seconds_in
from papayya.cli.output.terminal import moment
from papayya.client.operator_client import OperatorClient

Sessions = Annotated[bool, Option("--sessions", help="Also sessions that have been idle so long.")]


def command(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d. The units are s, m, h, d and w.")],
    sessions: Sessions = False,
    yes: Annotated[bool, Option("--yes", help="Delete them. Without it they are only counted.")] = False,
) -> None:
    """Delete finished runs with their items, steps and traces, and old reports.

    Unfinished work, memories, knowledge and each agent's last report are always kept.
    """
    age = timedelta(seconds=min(seconds_in("--older-than", older_than), time.time()))
    old = OperatorClient.existing().runs.prune(older_than=age, sessions=sessions, dry_run=not yes)
    what = f"{counted(old['runs'], 'run')} with {counted(old['items'], 'item')}"
    if old["items_in_triage"]:
        what += f" ({old['items_in_triage']:,} still in triage)"
    others = {"stray trace": old["stray_traces"], "report": old["reports"], "session": old["sessions"]}
    what += "".join(f", {counted(count, noun)}" for noun, count in others.items() if count)
    what += f", last changed before {moment(old['cutoff'])}"
    print(f"Deleted {what}." if yes else f"This would delete {what}. To do so, add --yes.")
