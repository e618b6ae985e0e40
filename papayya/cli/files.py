"""Reads a file of inputs, and writes a file of results."""

import codecs
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from papayya.cli.terminal import as_json
from papayya.durable.values import MAX_BYTES
from papayya.errors import InputError

RESULT_COLUMNS = ("item_id", "status", "outcome", "reason", "output", "error", "cost_usd")


@dataclass(frozen=True)
class Row:
    place: str
    """Where it is, for messages: `rows.csv, line 7`."""
    value: Any


def read_rows(path: Path) -> list[Row]:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot tell the format of {path}. Name it .csv, .tsv, .json or .jsonl.")
    try:
        data = path.read_bytes()
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if not (rows := list(reader(path, text)) if text.strip() else []):
        raise InputError(
            f"{path} has no rows. A table needs a line of column names, then a line for each item."
        )
    return rows


def _table(path: Path, text: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := next((name for name in header if name and header.count(name) > 1), None):
                    raise InputError(f"{place}: two columns are called {twice!r}. Rename one.")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells under {len(header)} column names. "
                    f"Put quotes around text that holds {delimiter!r}, and the header on the first line."
                )
            else:
                yield Row(place, {name: cell for name, cell in zip(header, cells, strict=False) if name})
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check the quotation marks there.") from None


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: this is not valid JSON ({error.msg}). Correct it.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {first_line}: this JSON cannot be read ({error}).") from None


def _array(path: Path, text: str) -> Iterator[Row]:
    rows = _parse(text, path, 1)
    if not isinstance(rows, list):
        raise InputError(
            f"{path} must hold one JSON array, with an element for each item. Put [ ] around it."
        )
    return (Row(f"{path}, element {number}", value) for number, value in enumerate(rows, 1))


def _lines(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", _parse(line, path, number))


READERS = {".csv": _table, ".tsv": _table, ".json": _array, ".jsonl": _lines, ".ndjson": _lines}


def check_writable(path: Path, source: Path | None) -> None:
    """Refuse, before any money is spent, a results file that could not be written."""
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"Cannot tell which format to write {path} in. Name it .csv or .jsonl.")
    if source is not None and path.resolve() == source.resolve():
        raise InputError(f"--out would overwrite the input file {source}. Choose another name.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Choose a file in a folder that exists and is writable.")


def write_results(path: Path, results: Iterable[dict[str, Any]]) -> None:
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if path.suffix.lower() == ".csv":
                writer = csv.writer(file)
                writer.writerow(RESULT_COLUMNS)
                writer.writerows([_cell(result[name]) for name in RESULT_COLUMNS] for result in results)
            else:
                file.writelines(as_json({name: r[name] for name in RESULT_COLUMNS}) + "\n" for r in results)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(
            f"Cannot write {path}: {error.strerror}. The results are safe in the ledger."
        ) from None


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
