"""`papayya prune`."""

import re
import time
from typing import Annotated

import typer

from papayya._ledger.commands import retention
from papayya._util.clock import timestamp
from papayya._util.display_text import counted
from papayya.cli import arguments
from papayya.cli.output.terminal import moment

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Such as 30d. The units are s, m, h, d and w.")
    ],
    sessions: Annotated[
        bool, typer.Option("--sessions", help="Also sessions that have been idle so long.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Delete them. Without it they are only counted.")
    ] = False,
) -> None:
    """Delete finished runs with their items, steps and traces, and old reports.

    Unfinished work, memories, knowledge and each agent's last report are always kept.
    """
    if not (age := re.fullmatch(r"([0-9]{1,9})([smhdw])", older_than)):
        raise typer.BadParameter("--older-than takes a number and a unit, such as 30d or 12h")
    project, cutoff = arguments.existing_project(), max(time.time() - int(age[1]) * _UNITS[age[2]], 0)
    ledger, runs = project.run(project.ledger()), project.read(retention.old_runs, cutoff)
    others = project.read(retention.old_rows, cutoff, sessions=sessions)
    untriaged = project.read(retention.untriaged, runs)
    counts = {noun: project.read(retention.count, *rows) for noun, rows in others.items()}
    if yes:
        listed = list(runs)
        for start in range(0, len(listed), retention.PAGE):
            while ledger.write(
                retention.delete_runs, listed[start : start + retention.PAGE], cutoff
            ).result():
                pass
        for rows in others.values():
            while ledger.write(retention.delete_some, *rows).result():
                pass
    parts = [f"{counted(len(runs), 'run')} with {counted(sum(runs.values()), 'item')}"]
    if untriaged:
        parts[0] += f" ({untriaged:,} still in triage)"
    parts += [counted(count, noun) for noun, count in counts.items() if count]
    what = f"{', '.join(parts)}, last changed before {moment(timestamp(cutoff))}"
    print(f"Deleted {what}." if yes else f"This would delete {what}. To do so, add --yes.")
