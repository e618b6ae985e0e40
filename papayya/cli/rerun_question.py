"""Asks a person at a terminal what to do with a file that has already been run to its end."""

import sys
from typing import Literal

from papayya._util.display_text import counted
from papayya.cli.output.advice import short
from papayya.cli.output.terminal import moment, say, shown_cost
from papayya.client._local_runs.table_run import FinishedRun

Answer = Literal["new", "changed", "all", "quit"]


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def ask(finished: FinishedRun, rows: int) -> Answer:
    run, new = finished.summary.run, finished.new_rows
    before = f"run {short(run.id)}, {moment(run.created_at)}, {shown_cost(finished.summary.total)}"
    say(f"{counted(rows - new, 'row')} of this file have already been run ({before}).", stderr=True)
    if finished.has_code_changed:
        say("The code has changed since.", stderr=True)
    choices: dict[Answer, str] = {
        "new": f"Keep those results, and run only the {counted(new, 'new row')}"
        if new
        else "Keep those results",
        "changed": "Run every row, but pay only for the model requests that have changed",
        "all": f"Run and pay for all {counted(rows, 'row')} again",
        "quit": "Do nothing",
    }
    if not finished.has_replies:
        del choices["changed"]
    for name, text in choices.items():
        say(f"  {name:<9}{text}", stderr=True)
    while True:
        print(f"Which? [{'/'.join(choices)}] ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return "quit"
        if len(found := [name for name in choices if name.startswith(line.strip().lower())]) == 1:
            return found[0]
