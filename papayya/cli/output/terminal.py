"""Prints text, tables and JSON. Users' text is escaped, so that it cannot control the terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from papayya._result_files.cells import as_json as as_json
from papayya._serialization import previews, values
from papayya._util.display_text import dollars, printable
from papayya.client.ledger_values import Tally

COLOURS = {
    **dict.fromkeys(("completed", "ok"), "green"),
    **dict.fromkeys(("degraded", "partial"), "yellow"),
    **dict.fromkeys(("paused", "quarantine"), "cyan"),
    "failed": "red",
}


def say(text: str = "", *, stderr: bool = False, limit: int | None = None) -> None:
    """Print one line, cut to `limit` characters if that is given."""
    print(printable(text, limit), file=sys.stderr if stderr else sys.stdout, flush=True)


def print_json(value: Any) -> None:
    print(as_json(value, indent=2), flush=True)


def print_ready(facts: Mapping[str, str | None]) -> None:
    """Print the addresses and settings of a process that has started, leaving out those that are empty."""
    for name, value in facts.items():
        if value:
            say(f"{name + ':':<12}{value}")
    say("Ready. Press Ctrl-C to stop.")


def print_table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), *, stderr: bool = False) -> None:
    out = console(stderr=stderr)
    table = Table(*header, box=None, show_header=bool(header), pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*(Text(printable(cell), COLOURS.get(cell, ""), overflow="fold") for cell in row))
    with out.capture() as captured:
        out.print(table, soft_wrap=False)
    out.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def print_conversation(heading: str, messages: Iterable[Mapping[str, Any]], *, limit: int | None) -> None:
    """Print a model call's messages under their roles. Each is cut to `limit` characters, if given."""
    say()
    print_heading(heading)
    for message in messages:
        text = message["text"]
        if limit is not None and len(text) > limit:
            text = f"{text[:limit]}… ({len(text):,} characters; --full shows them all)"
        role, text = ("", f"({text})") if message["role"] == "note" else (f"{message['role'][:9]}:", text)
        for line in text.splitlines() or [""]:
            say(f"  {role:<11}{line}".rstrip())
            role = ""


def print_heading(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text), style="bold")


def console(*, stderr: bool = False) -> Console:
    out = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not out.is_terminal:
        out.width = 10_000
    return out


def brief(value: Any, limit: int) -> str:
    """Show a value as redacted JSON of at most `limit` characters."""
    return printable(as_json(previews.preview(values.encode_lossy(value), "output")), limit)


def shown_cost(tally: Tally) -> str:
    return dollars(tally.cost_usd, not tally.unpriced_steps)


def moment(timestamp: str) -> str:
    """Show an ISO timestamp to the minute."""
    return f"{timestamp[:10]} {timestamp[11:16]}Z"


def group(help: str, *, needs_command: bool = True) -> typer.Typer:
    """Make a group of commands with plain help and plain tracebacks."""
    return typer.Typer(
        help=help,
        no_args_is_help=needs_command,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
