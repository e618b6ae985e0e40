"""Writes items' results to a file, in the format that its name ends in."""

import csv
import decimal
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from papayya._result_files import parquet, spreadsheet
from papayya._result_files.cells import as_json, text_of
from papayya._result_files.tables import RESULT_COLUMNS, JoinedTable, Result, plain_table
from papayya.errors import InputError

SUFFIXES = (".csv", ".jsonl", ".parquet", ".xlsx")

_NUMBER = re.compile(r"[+-][0-9][0-9.,]*")

Rows = Iterable[tuple[Any, Result]]
"""Each row of a run's input, with its result."""


def check_writable(path: Path, source: Path | None, rows: int = 0) -> None:
    """Refuse, before any money is spent, a results file that could not be written."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(
            f"Cannot tell which format to write {path} in. Name it .csv, .jsonl, .parquet or .xlsx."
        )
    if source is not None and path.resolve() == source.resolve():
        raise InputError(f"--out would overwrite the input file {source}. Choose another name.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Choose a file in a folder that exists and is writable.")
    if suffix == ".xlsx":
        spreadsheet.check(path, rows)
    elif suffix == ".parquet":
        parquet.check(path)


def write(path: Path, rows: Rows, *, join: bool) -> list[str]:
    """Write the file under another name first, so that a failure leaves the old results whole.

    Returns notices about anything that the format could not hold.
    """
    draft, suffix, notices = path.with_name(f".{path.name}.part"), path.suffix.lower(), []
    try:
        if suffix in (".csv", ".jsonl"):
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                (_write_csv if suffix == ".csv" else write_lines)(file, rows, join=join)
        else:
            table = JoinedTable(rows) if join else plain_table(result for _, result in rows)
            if suffix == ".xlsx":
                notices = spreadsheet.write(draft, table, path)
            else:
                parquet.write(draft, table)
        draft.replace(path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}. The results are safe in the ledger."
        raise InputError(message) from None
    finally:
        draft.unlink(missing_ok=True)
    return notices


def write_lines(file: TextIO, rows: Rows, *, join: bool) -> None:
    records: Iterator[Any] = (result for _, result in rows)
    if join:
        table = JoinedTable(rows)
        records = (dict(zip(table.names, cells, strict=True)) for cells in table)
    file.writelines(as_json(record) + "\n" for record in records)


def _write_csv(file: TextIO, rows: Rows, *, join: bool) -> None:
    writer = csv.writer(file)
    if join:
        table = JoinedTable(rows)
        writer.writerow(map(_csv_cell, table.names))
        writer.writerows(map(_joined_cell, row) for row in table)
    else:
        writer.writerow(RESULT_COLUMNS)
        writer.writerows([_csv_cell(result[name]) for name in RESULT_COLUMNS] for _, result in rows)


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str) and not (text := as_json(value)).startswith('"'):
        return text
    text = text_of(value)
    if isinstance(value, decimal.Decimal) and value.is_finite():
        return text
    # A leading apostrophe stops a spreadsheet from running the cell as a formula.
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
    return f"'{text}" if is_formula else text


def _joined_cell(value: Any) -> str:
    """A negative number that was text in the input file is no formula, and comes out as it went in."""
    text = _csv_cell(value)
    return text[1:] if text[:1] == "'" and text != value and _NUMBER.fullmatch(text, 1) else text
