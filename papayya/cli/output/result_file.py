"""Writes items' results to a file."""

import csv
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from papayya.cli.output.terminal import as_json
from papayya.client._queries.item_results import COLUMNS
from papayya.errors import InputError


def check_writable(path: Path, source: Path | None) -> None:
    """Refuse, before any money is spent, a results file that could not be written."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"Cannot tell which format to write {path} in. Name it .csv or .jsonl.")
    if source is not None and path.resolve() == source.resolve():
        raise InputError(f"--out would overwrite the input file {source}. Choose another name.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Choose a file in a folder that exists and is writable.")


def write(path: Path, results: Iterable[Mapping[str, Any]]) -> None:
    """Write the file under another name first, so that a failure leaves the old results whole."""
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            (_write_csv if path.suffix.lower() == ".csv" else write_lines)(file, results)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        message = f"Cannot write {path}: {error.strerror}. The results are safe in the ledger."
        raise InputError(message) from None


def write_lines(file: TextIO, results: Iterable[Mapping[str, Any]]) -> None:
    file.writelines(as_json(result) + "\n" for result in results)


def _write_csv(file: TextIO, results: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(result[name]) for name in COLUMNS] for result in results)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        value = json.loads(text := as_json(value))
        if not isinstance(value, str):
            return text
    # A leading apostrophe stops a spreadsheet from running the cell as a formula.
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")
    return f"'{value}" if is_formula else value
