"""Turns the lines of a table, from a text file or a sheet, into rows with named cells."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from papayya._input_files.columns import Columns
from papayya._input_files.source import Row, Source
from papayya.errors import InputError

_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt):?\s*", re.I)


def named_rows(source: Source, lines: Iterable[tuple[int, list[Any]]], columns: Columns) -> Iterator[Row]:
    """Take the first line as the header. Blank lines and repeats of the header are skipped."""
    header: list[Any] = []
    names: list[str] = []
    total = None
    for line, cells in lines:
        if (len(cells) > 1 and cells == header) or _are_blank(cells):
            continue
        if not header:
            header, names = cells, [str(cell).strip() for cell in cells]
            columns.check_header(names, source.place(line))
            while not names[-1]:
                names.pop()
        elif len(cells) == 1 and len(names) > 2:
            raise InputError(
                f"{source.place(line)}: one cell under {len(names)} column names. If it is a note, remove it."
            )
        elif len(cells) > len(header) and not _are_blank(cells[len(header) :]):
            raise InputError(
                f"{source.place(line)}: {len(cells)} cells under {len(names)} column names. "
                f"Put quotes around text that holds {source.delimiter!r}."
            )
        else:
            cells += [""] * (len(names) - len(cells))  # Some programs leave out the last cells if empty.
            total = line if "" in cells[: len(names)] and _TOTAL.fullmatch(str(cells[0])) else None
            yield Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
    if total is not None:
        raise InputError(f"{source.place(total)}: the last row is a total, not an item. Remove it.")


def _are_blank(cells: list[Any]) -> bool:
    return all(isinstance(cell, str) and (not cell or cell.isspace()) for cell in cells)
