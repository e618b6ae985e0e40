"""Encodes an item's row of its run's file, without repeating the long texts that its input has."""

from collections.abc import Iterable, Iterator
from typing import Any

from papayya._input_files.inputs import InputRow
from papayya._ledger.rows.source_rows import SourceRow
from papayya._serialization import values

_LONG = 50
_PAGE_ROWS, _PAGE_CHARACTERS = 200, 4 * 2**20


def pages(rows: Iterable[tuple[str, int, InputRow]]) -> Iterator[list[SourceRow]]:
    """Encode rows, each given with its item's id and its number, in pages that are quick to store."""
    page, size = [], 0
    for item, number, row in rows:
        page.append(SourceRow(item, number, cells := _encode(row)))
        size += len(cells or "")
        if len(page) >= _PAGE_ROWS or size >= _PAGE_CHARACTERS:
            yield page
            page, size = [], 0
    if page:
        yield page


def _encode(row: InputRow) -> str | None:
    """The row's cells as text, or `None` if the input is the whole row."""
    if not isinstance(row.cells, dict) or (row.cells == row.value and [*row.cells] == [*row.value]):
        return None
    in_input = {id(cell): name for name, cell in row.value.items() if _is_long(cell)}
    triples = [
        [name, None, in_input[id(cell)]] if id(cell) in in_input else [name, cell, None]
        for name, cell in row.cells.items()
    ]
    return values.write(values.encode_lossy(triples), "The row")


def decode(stored: str | None, input: Any) -> Any:
    if stored is None:
        return input
    return {name: cell if same is None else input[same] for name, cell, same in values.loads(stored)}


def _is_long(cell: Any) -> bool:
    return isinstance(cell, list | dict | bytes) or (isinstance(cell, str) and len(cell) > _LONG)
