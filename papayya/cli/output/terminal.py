"""Prints users' text and numbers so that a terminal shows them and nothing more."""

from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from papayya._ledger.reports.summaries import Tally
from papayya._serialization import previews, values
from papayya._util.display_text import dollars, printable, visible_json

COLOURS = {
    "completed": "green",
    "ok": "green",
    "degraded": "yellow",
    "failed": "red",
    "partial": "yellow",
    "paused": "cyan",
    "quarantine": "cyan",
}


def as_json(value: Any, *, indent: int | None = None) -> str:
    return visible_json(previews.plain(values.encode_lossy(value)), indent)


def shown_cost(tally: Tally) -> str:
    return dollars(tally.cost_usd, not tally.unpriced_steps)


def moment(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:16]}Z"


def group(help: str, *, needs_command: bool = True) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=needs_command,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def console(*, stderr: bool = False) -> Console:
    out = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not out.is_terminal:
        out.width = 10_000
    return out


def print_table(out: Console, rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
    table = Table(*header, box=None, show_header=bool(header), pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*(Text(printable(cell), COLOURS.get(cell, ""), overflow="fold") for cell in row))
    with out.capture() as captured:
        out.print(table, soft_wrap=False)
    out.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def brief(value: Any, limit: int) -> str:
    return printable(as_json(previews.preview(values.encode_lossy(value), "output")), limit)
