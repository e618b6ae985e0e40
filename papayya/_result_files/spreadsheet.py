"""Writes a table as an Excel workbook, in which every text stays text."""

import datetime as dt
import math
from decimal import Decimal
from pathlib import Path
from typing import Any

from papayya._result_files.cells import text_of
from papayya._result_files.tables import Table
from papayya._util.display_text import counted
from papayya._util.extras import require_extra
from papayya.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_575, 16_384, 32_767
"""Excel's limits. The header takes one more row."""
_CUT_MARK = "… [cut]"
_EXACT_DIGITS = 15
_FORMATS = {dt.date: "yyyy-mm-dd", dt.datetime: "yyyy-mm-dd hh:mm:ss", dt.time: "hh:mm:ss"}
_FIRST_DAY = (1900, 3)
"""Excel has no dates before 1900, and is a day out in its first two months."""


def check(name: object, rows: int, columns: int = 0) -> None:
    """Raise `InputError` if such a table cannot be written."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        limit = f"{MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns"
        raise InputError(
            f"{name} cannot hold the results: a sheet has {limit} at most. Use .csv or .parquet."
        )
    require_extra("xlsxwriter", "excel", f"Writing {name}")


def write(path: Path, table: Table, name: object) -> list[str]:
    """Returns a notice if any text had to be cut."""
    check(name, table.size, len(table.names))
    import xlsxwriter

    cut = 0
    with path.open("wb") as file:
        book = xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True})
        sheet = book.add_worksheet("Results")
        formats = {kind: book.add_format({"num_format": shown}) for kind, shown in _FORMATS.items()}
        as_text, bold = book.add_format({"num_format": "@"}), book.add_format({"bold": True})
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(table.names) - 1, 20)
        sheet.autofilter(0, 0, table.size, len(table.names) - 1)
        for column, title in enumerate(table.names):
            sheet.write_string(0, column, _fitted(text_of(title)), bold)
        for row, cells in enumerate(table, 1):
            for column, cell in enumerate(cells):
                if isinstance(cell, bool):
                    sheet.write_boolean(row, column, cell)
                elif _is_exact_number(cell):
                    sheet.write_number(row, column, cell)
                elif _is_plain_moment(cell):
                    sheet.write_datetime(row, column, cell, formats[type(cell)])
                elif cell not in (None, ""):
                    cut += (shown := _fitted(text := text_of(cell))) != text
                    # With this format, a cell that someone edits stays text. Excel shows long ones as ###.
                    sheet.write_string(row, column, shown, as_text if len(shown) < 256 else None)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
    limit = f"Excel's limit of {MAX_CHARACTERS:,} characters"
    return [
        f"{name}: {counted(cut, 'cell')} had to be cut to {limit}. Other formats keep them whole."
    ] * bool(cut)


def _fitted(text: str) -> str:
    if len(text) <= MAX_CHARACTERS // 2 or len(units := text.encode("utf-16-le")) <= 2 * MAX_CHARACTERS:
        return text
    return units[: 2 * (MAX_CHARACTERS - len(_CUT_MARK))].decode("utf-16-le", "ignore") + _CUT_MARK


def _is_exact_number(cell: Any) -> bool:
    if isinstance(cell, Decimal):
        return (
            cell.is_finite() and len(cell.as_tuple().digits) <= _EXACT_DIGITS and abs(cell.adjusted()) < 300
        )
    return math.isfinite(cell) if type(cell) is float else type(cell) is int and abs(cell) < 10**_EXACT_DIGITS


def _is_plain_moment(cell: Any) -> bool:
    if type(cell) not in _FORMATS or getattr(cell, "tzinfo", None) is not None:
        return False
    return isinstance(cell, dt.time) or (cell.year, cell.month) >= _FIRST_DAY
