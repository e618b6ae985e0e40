"""Reads the rows of a file of inputs, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from papayya._input_files.columns import Columns
from papayya._input_files.headers import find_header
from papayya._serialization.values import MAX_DEPTH
from papayya._util import text_files
from papayya.errors import InputError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
MAX_ROW_CHARACTERS = 64 * 2**20

_HEAD_LINES = 200
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt):?\s*", re.I)


@dataclass(frozen=True)
class Row:
    """One row of a table, or one value of a JSON file."""

    place: str
    """Where the row is, for messages: `rows.csv, line 7`."""
    value: Any


class InputFile:
    """The rows of a CSV, TSV, JSON or JSON Lines file. Any problem with the file raises `InputError`.

    Each iteration reads the file again. Only a `.json` array is held in memory whole.
    """

    def __init__(self, path: Path, columns: Columns, encoding: str | None) -> None:
        self.path, self._columns, self._suffix = path, columns, path.suffix.lower()
        self.notices: list[str] = []
        """Messages about what was guessed, so that the user can correct a wrong guess."""
        self.delimiter: str | None = None
        if self._suffix not in SUFFIXES:
            raise InputError(f"Cannot tell the format of {path}. Save it as .csv, .tsv, .json or .jsonl.")
        try:
            named = encoding and text_files.codec_name(encoding)
        except ValueError:
            raise InputError(f"There is no encoding {encoding!r}. Use a name like utf-8 or cp1252.") from None
        try:
            self._encoding = named or self._detect_encoding()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if self._suffix in (".csv", ".tsv"):
            csv.field_size_limit(MAX_ROW_CHARACTERS)
            self._find_header()

    def __iter__(self) -> Iterator[Row]:
        if self.delimiter:
            return self._table(self.delimiter)
        return self._array() if self._suffix == ".json" else self._json_lines()

    def _detect_encoding(self) -> str:
        with self.path.open("rb") as file:
            encoding, guess = text_files.detect(file)
            file.seek(0)
            if encoding is None and file.read(4) in text_files.OFFICE_SIGNATURES:
                raise InputError(f"{self.path} is a workbook, not text. Save its sheet as CSV.")
        if encoding is None:
            raise InputError(f"Cannot tell how {self.path} is encoded. Save it as UTF-8, or give --encoding.")
        if guess:
            self.notices.append(f"{self.path} {guess}. If that is wrong, give --encoding.")
        return encoding

    def _lines(self) -> Iterator[str]:
        """The file's lines. Raises `InputError` at the first that cannot be decoded or is too long."""
        with self.path.open(encoding=self._encoding, errors="surrogateescape", newline="") as file:
            for number in itertools.count(1):
                try:
                    line = file.readline(MAX_ROW_CHARACTERS + 1)
                    line.encode()
                except UnicodeError:
                    raise InputError(
                        f"{self.path}, line {number}: this is not {self._encoding} text. "
                        "Save the file as UTF-8, or give --encoding."
                    ) from None
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self._too_long(number)
                if not line:
                    return
                yield line.removeprefix("\ufeff")

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.path}, line {line}: a row is limited to {MAX_ROW_CHARACTERS // 2**20} Mi characters. "
            "Put large content in a file of its own, and its path in the row."
        )

    def _find_header(self) -> None:
        head = list(itertools.islice(self._lines(), _HEAD_LINES))
        delimiters = "\t,;|" if self._suffix == ".tsv" else ",;\t|"
        self.delimiter, self._header_line = find_header(head, delimiters, self._columns.known)
        skipped = [line for line in head[: self._header_line - 1] if line.strip(" \t,;\r\n")]
        if skipped and not skipped[0].lower().startswith("sep="):
            self.notices.append(
                f"{self.path}: line {self._header_line} is the header. What is above it is skipped."
            )
        header = head[self._header_line - 1] if head else ""
        self._padded = all(cell.startswith(" ") for cell in header.split(self.delimiter)[1:] or [""])

    def _table(self, delimiter: str) -> Iterator[Row]:
        """The rows under the header. Blank rows and repeats of the header are skipped."""
        lines = itertools.islice(self._lines(), self._header_line - 1, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=self._padded)
        header: list[str] = []
        names: list[str] = []
        line, total = self._header_line, None
        try:
            for cells in reader:
                place, line = f"{self.path}, line {line}", self._header_line + reader.line_num
                if (len(cells) > 1 and cells == header) or not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header, names = cells, self._columns.names_for(cells, place)
                    while not names[-1]:
                        names.pop()
                elif len(cells) == 1 and len(names) > 2:
                    raise InputError(
                        f"{place}: one cell under {len(names)} column names. If it is a note, remove it."
                    )
                elif any(cell.strip() for cell in cells[len(header) :]):
                    raise InputError(
                        f"{place}: {len(cells)} cells under {len(names)} column names. "
                        f"Put quotes around text that holds {delimiter!r}."
                    )
                else:
                    # Some programs leave out the empty cells at the end of a row.
                    cells += [""] * (len(names) - len(cells))
                    total = place if _TOTAL.fullmatch(cells[0]) and "" in cells[: len(names)] else None
                    values = {name: _text(cell) for name, cell in zip(names, cells, strict=False) if name}
                    yield Row(place, values)
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._too_long(line) from None
            raise InputError(f"{self.path}, line {line}: {error}. Check the quotation marks there.") from None
        if total is not None:
            raise InputError(f"{total}: the last row is a total, not an item. Remove it.")

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(
                f"{self.path}, line {line}: this is not valid JSON ({error.msg}). Correct it."
            ) from None
        except RecursionError:
            raise InputError(
                f"{self.path}, line {first_line}: a row may be nested {MAX_DEPTH} deep at most. Flatten it."
            ) from None
        except ValueError as error:
            raise InputError(f"{self.path}, line {first_line}: this JSON cannot be read ({error}).") from None

    def _array(self) -> Iterator[Row]:
        try:
            text = self.path.read_text(self._encoding).removeprefix("\ufeff")
        except UnicodeError:
            text = "".join(self._lines())  # This raises an error that names the line.
        rows = self._parse(text, 1) if text.strip() else []
        if not isinstance(rows, list):
            raise InputError(
                f"{self.path} must hold one JSON array, with an element for each item. Put [ ] around it."
            )
        return (self._keyed(f"{self.path}, element {number}", value) for number, value in enumerate(rows, 1))

    def _json_lines(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                yield self._keyed(f"{self.path}, line {number}", self._parse(line.rstrip(), number))

    def _keyed(self, place: str, value: Any) -> Row:
        """The row for a JSON value, with an object's keys matched to the agent's columns."""
        return Row(place, self._columns.renamed(value) if isinstance(value, dict) else value)


def _text(cell: str) -> str:
    """A cell's text, without the `="007"` wrapper that makes a spreadsheet keep leading zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') and cell[2:-1].isdigit() else cell
