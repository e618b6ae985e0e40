"""Writes items' results to a file."""

import csv
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import sqlalchemy as sa

from papayya._ledger.commands import replays
from papayya._ledger.rows import item_rows
from papayya.cli.output.terminal import as_json
from papayya.durable._records.client_records import item_record
from papayya.errors import InputError

COLUMNS = ("item_id", "status", "outcome", "reason", "output", "error", "cost_usd")
PAGE = 200


def check_writable(path: Path, source: Path | None) -> None:
    """Refuse, before any money is spent, a results file that could not be written."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"Cannot tell which format to write {path} in. Name it .csv or .jsonl.")
    if source is not None and path.resolve() == source.resolve():
        raise InputError(f"--out would overwrite the input file {source}. Choose another name.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Choose a file in a folder that exists and is writable.")


def read(db: sa.Connection, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The result of each of these items that exists. A replay stands in for its source."""
    found = {}
    for row, stored in item_rows.with_values(db, ids):
        latest = replays.current_version(db, row)
        record: dict[str, Any] = {
            **item_record(latest, stored if latest is row else item_rows.values_of(db, latest.id))
        }
        found[row.id] = record if latest.status in ("completed", "failed") else {**record, "outcome": None}
    return found


def write(path: Path, results: Iterable[dict[str, Any]]) -> None:
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            (_write_csv if path.suffix.lower() == ".csv" else write_lines)(file, results)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(
            f"Cannot write {path}: {error.strerror}. The results are safe in the ledger."
        ) from None


def write_lines(file: TextIO, results: Iterable[dict[str, Any]]) -> None:
    file.writelines(as_json({name: result[name] for name in COLUMNS}) + "\n" for result in results)


def _write_csv(file: TextIO, results: Iterable[dict[str, Any]]) -> None:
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
    # A spreadsheet would run these as formulas.
    return (
        f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value
    )
