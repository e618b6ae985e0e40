"""Reads one sheet of an Excel workbook."""

import contextlib
import datetime as dt
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from papayya._input_files import source, tables
from papayya._input_files.columns import Columns
from papayya._input_files.headers import HEAD_LINES, find_header_row, plain_name
from papayya._input_files.native_values import as_text
from papayya._input_files.source import Row, Source
from papayya._util.extras import require_extra
from papayya._util.scratch import Scratch
from papayya.errors import InputError, PapayyaError

MAX_BYTES = 2 * 2**30
"""The most that a workbook's parts may hold, unzipped."""

_PADDED = re.compile(r"[-() ]*0[-() ]*0[-0() ]*")
"""Matches a format that gives a number leading zeros, such as `00000` or `000-00-0000`."""
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_EXACT_DIGITS = 15


class Workbook(Source):
    cell_types, unit = "displayed", "row"

    def __init__(self, path: Path, columns: Columns, sheet: str | None) -> None:
        super().__init__(str(path))
        self._path, self._columns, self._strings = path, columns, _SharedStrings()
        require_extra("openpyxl", "excel", f"Reading {path}")
        self._formulas: Iterator[tuple[int, Any]] | None = None
        self._formula_row: tuple[int, Any] = 0, ()
        with self._reading():
            self._check_archive()
            self._sheet = self._choose_sheet(self._open(values=True).worksheets, sheet)
            self._header_row, head = self._find_header(self._sheet)
        self.part = self._sheet.title if len(self._sizes) > 1 else None
        self.name = f"{path}, sheet {self._sheet.title!r}"
        if any("".join(cells).strip() for cells in head[: self._header_row - 1]):
            self.notices.append(
                f"{self.name}: row {self._header_row} is the header. What is above it is skipped."
            )

    def __iter__(self) -> Iterator[Row]:
        with self._reading():
            yield from tables.named_rows(self, self._lines(), self._columns)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            # openpyxl warns of features that it would not save.
            with warnings.catch_warnings(action="ignore"):
                yield
        except PapayyaError:
            raise
        except Exception as error:  # A damaged file can break the parser anywhere.
            raise InputError(
                f"{self._path} cannot be read as a workbook ({error}). If it has a password or is in an "
                "older format, save a plain .xlsx copy."
            ) from None

    def _check_archive(self) -> None:
        with zipfile.ZipFile(self._path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                raise source.too_large(self._path, MAX_BYTES)
            # A program that cannot calculate asks Excel to, and stores 0 or nothing for each formula.
            settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
            self._is_uncalculated = b'fullCalcOnLoad="1"' in settings

    def _open(self, *, values: bool) -> Any:
        from openpyxl.reader.excel import ExcelReader

        reader = ExcelReader(self._path, read_only=True, data_only=values, keep_links=False)
        reader.read_strings = lambda: self._strings.load(reader)
        reader.shared_strings = self._strings
        reader.read()
        return reader.wb

    def _choose_sheet(self, sheets: list[Any], wanted: str | None) -> Any:
        self._sizes = {sheet.title: sheet.max_row for sheet in sheets}
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state a wrong size, and the rest would be left out.
        if wanted is not None:
            found = [each for each in sheets if each.title.strip().casefold() == wanted.strip().casefold()]
            if not found:
                raise InputError(
                    f"{self._path} has no sheet {wanted!r}. Give --sheet one of: {_titles(sheets)}."
                )
            return found[0]
        visible = [each for each in sheets if each.sheet_state == "visible"]
        filled = [each for each in visible if any(map("".join, self._find_header(each)[1]))] or sheets[:1]
        fitting = [each for each in filled if self._has_agents_columns(each)] if len(filled) > 1 else filled
        if len(fitting) != 1:
            raise InputError(f"{self._path} has several sheets. Give --sheet one of: {_titles(filled)}.")
        if len(filled) > 1:
            self.notices.append(
                f"{self._path}: sheet {fitting[0].title!r} is read, since only it has the agent's columns."
            )
        return fitting[0]

    def _has_agents_columns(self, sheet: Any) -> bool:
        number, head = self._find_header(sheet)
        return bool({*map(plain_name, head[number - 1])} & {*map(plain_name, self._columns.typed)})

    def _find_header(self, sheet: Any) -> tuple[int, list[list[str]]]:
        """Return the number of the header's row, and the sheet's first rows as text."""
        head = [[as_text(cell) for cell in row] for row in itertools.islice(sheet.values, HEAD_LINES)]
        return find_header_row(head, self._columns.known), head

    def _lines(self) -> Iterator[tuple[int, list[Any]]]:
        width, size = 0, self._sizes[self._sheet.title]
        for number, row in enumerate(self._sheet.iter_rows(min_row=self._header_row), self._header_row):
            cells = [self._value(cell) for cell in row[: width or None]]  # Beyond the header are only notes.
            self.share_read = min(number / size, 1) if size else 0
            if not width:
                cells, width = [as_text(cell) for cell in cells], len(cells)
            yield number, cells + [""] * (width - len(cells))

    def _value(self, cell: Any) -> Any:
        value = cell.value
        if isinstance(value, str):
            return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value) if "_x" in value else value
        if not value and self._may_lack_result(cell) and self._is_formula(cell):
            raise InputError(
                f"{self.name}, cell {cell.coordinate}: this formula has never been calculated. "
                "Open the workbook in a spreadsheet, and save it."
            )
        if value is None or isinstance(value, bool):
            return "" if value is None else value
        shown = re.sub(r'[\\"]', "", (cell.number_format or "").split(";")[0])
        if isinstance(value, dt.datetime):
            return value.date() if value.time() == dt.time() and "h" not in shown.lower() else value
        if isinstance(value, float):
            value = float(f"{value:.{_EXACT_DIGITS}g}")  # A spreadsheet shows 0.1 + 0.2 as 0.3.
        if isinstance(value, int | float) and value >= 0 and not value % 1 and _PADDED.fullmatch(shown):
            return _padded(int(value), shown)
        return value

    def _may_lack_result(self, cell: Any) -> bool:
        is_in_file = hasattr(cell, "coordinate")
        return is_in_file and cell.data_type == "n" and (cell.value is None or self._is_uncalculated)

    def _is_formula(self, cell: Any) -> bool:
        """Look the cell up in a second reading of the sheet, which goes only as far as it has to."""
        if self._formulas is None:
            (sheet := self._open(values=False)[self._sheet.title]).reset_dimensions()
            self._formulas = enumerate(sheet.iter_rows(), 1)
        while self._formula_row[0] < cell.row:
            self._formula_row = next(self._formulas)
        return bool(self._formula_row[1][cell.column - 1].data_type == "f")


class _SharedStrings:
    """Stands in for openpyxl's list of all the texts in a workbook, and keeps them on disk."""

    def __init__(self) -> None:
        self._table: Scratch | None = None

    def load(self, reader: Any) -> None:
        from openpyxl.xml.constants import SHARED_STRINGS

        if self._table is None and (part := reader.package.find(SHARED_STRINGS)) is not None:
            self._table = Scratch("CREATE TABLE texts (number INTEGER PRIMARY KEY, text)")
            with reader.archive.open(part.PartName[1:]) as file:
                self._table.execute_many("INSERT INTO texts VALUES (?, ?)", enumerate(_texts_in(file)))

    def __getitem__(self, number: int) -> Any:
        assert self._table is not None
        return self._table.execute("SELECT text FROM texts WHERE number = ?", number)[0][0]


def _texts_in(file: Any) -> Iterator[str]:
    from openpyxl.xml.constants import SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    nodes, prefix = iterparse(file, events=("start", "end")), f"{{{SHEET_MAIN_NS}}}"
    _, root = next(nodes)
    for event, node in nodes:
        if event == "end" and node.tag == f"{prefix}si":
            parts = [*node.findall(f"{prefix}t"), *node.findall(f"{prefix}r/{prefix}t")]
            yield "".join(part.text or "" for part in parts)
            root.clear()


def _padded(number: int, pattern: str) -> str:
    """Fill the pattern's zeros with the number's digits. Any further digits go in front."""
    places = pattern.count("0")
    digits = str(number).zfill(places)
    rest = iter(digits[-places:])
    return digits[:-places] + re.sub("0", lambda _: next(rest), pattern)


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)
