"""Prints users' text and numbers so that a terminal shows them and nothing more."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from papayya.db.summaries import Tally
from papayya.durable import previews, values

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
COLOURS = {
    "completed": "green",
    "ok": "green",
    "degraded": "yellow",
    "failed": "red",
    "partial": "yellow",
    "paused": "cyan",
    "quarantine": "cyan",
}


def printable(text: str, limit: int | None = None) -> str:
    """One line, with control characters spelled out."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return _CONTROL.sub(lambda match: " " if match[0] in "\r\n\t" else ascii(match[0])[1:-1], text)


def readable(text: str) -> str:
    """The same, but with its lines and tabs."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in "\n\t" else printable(match[0]), text)


def as_json(value: Any, *, indent: int | None = None) -> str:
    text = json.dumps(previews.plain(values.sketch(value)), ensure_ascii=False, indent=indent)
    return _CONTROL.sub(lambda match: "\n" if match[0] == "\n" else f"\\u{ord(match[0]):04x}", text)


def dollars(amount: float | None, priced: bool = True) -> str:
    if amount is None:
        return "unpriced"
    digits = 2 if amount >= 1 or amount == 0 else 4 if amount >= 0.001 else 6
    return f"${amount:,.{digits}f}" + ("" if priced else " + unpriced")


def cost_of(tally: Tally) -> str:
    return dollars(tally.cost_usd, not tally.unpriced_steps)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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
    return printable(as_json(previews.preview(values.sketch(value), "output")), limit)
