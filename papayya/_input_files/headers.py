"""Finds a table's delimiter and header among its first lines."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence, Set

HEAD_LINES = 200
"""How many of a table's first lines to look at."""
_WITHIN_ROWS = 30


def plain_name(name: str) -> str:
    """The form in which names are compared, so that `Customer Name` matches `customer_name`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def find_header(lines: Sequence[str], delimiters: str, known: Set[str]) -> tuple[str, int]:
    """Return the table's delimiter, and the number of the header's line, counting from 1.

    The header is the row that names the most `known` columns. Failing that, it is the row that starts a
    regular table, or else the first row.
    """
    if lines and (declared := re.fullmatch(r"sep=([^\w\"\r\n])\s*", lines[0], re.I)):  # Excel's convention.
        lines, delimiters = ["\n", *lines[1:]], declared[1]
    candidates = [
        (merit, delimiter, line)
        for delimiter in delimiters
        for merit, line in _candidates(list(_filled_rows(lines, delimiter)), known)
    ]
    _, delimiter, line = max(candidates, key=lambda each: each[0], default=((), delimiters[0], 1))
    return delimiter, line


def find_header_row(rows: Sequence[list[str]], known: Set[str]) -> int:
    """Do as `find_header` does, for the first rows of a sheet."""
    used = sorted({index for cells in rows for index, cell in enumerate(cells) if cell.strip()})
    table = (["".join(cells[index : index + 1]) for index in used] for cells in rows)
    filled = [(number, cells) for number, cells in enumerate(table, 1) if "".join(cells).strip()]
    return max(_candidates(filled, known), default=((), 1))[1]


def _candidates(rows: list[tuple[int, list[str]]], known: Set[str]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield the merit and the line of each row that could be the header."""
    widths, above = [len(cells) for _, cells in rows], 0
    for index, (line, cells) in enumerate(rows[:_WITHIN_ROWS]):
        named = len({plain_name(cell) for cell in cells} & known)
        filled, below = sum(bool(cell.strip()) for cell in cells), widths[index + 1 :]
        fits = max(below, default=0) <= len(cells)
        full = filled > 1 and filled * 2 > len(cells) and above * 2 <= len(cells)
        above = max(above, filled)
        # A regular table starts at a mostly filled row that is far wider than any title above it.
        regular = full and fits and below.count(len(cells)) >= max(0.8 * len(below), 1)
        if named or regular or index == 0:
            yield (named, regular, -line, filled, fits), line


def _filled_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line that it starts on."""
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # The error is reported when the rows are read.
        return
