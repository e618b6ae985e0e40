"""Reads a CSV or TSV file."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from papayya._input_files import source, tables
from papayya._input_files.columns import Columns
from papayya._input_files.headers import HEAD_LINES, find_header
from papayya._input_files.source import ReadOptions, Row
from papayya._input_files.text_source import TextSource
from papayya.errors import InputError

_KEPT_ZEROS = re.compile(r'="([0-9]+)"')
"""Matches `="007"`, which makes a spreadsheet keep a number's leading zeros."""


class DelimitedFile(TextSource):
    def __init__(self, path: Path, columns: Columns, options: ReadOptions, *, is_tsv: bool) -> None:
        super().__init__(path, options.encoding)
        csv.field_size_limit(source.MAX_ROW_CHARACTERS)
        self._columns, head = columns, list(itertools.islice(self._lines(), HEAD_LINES))
        self._delimiter, self._header_line = find_header(head, "\t,;|" if is_tsv else ",;\t|", columns.known)
        self.delimiter = self._delimiter
        skipped = [line for line in head[: self._header_line - 1] if line.strip(" \t,;\r\n")]
        if skipped and not skipped[0].lower().startswith("sep="):
            self.notices.append(
                f"{self.name}: line {self._header_line} is the header. What is above it is skipped."
            )
        header = (head[self._header_line - 1] if head else "").split(self._delimiter)
        self._padded = all(cell.startswith(" ") for cell in header[1:] or [""])
        self._width, self._quoted = len(header), options.quoted

    def __iter__(self) -> Iterator[Row]:
        quoted = self._delimiter != "\t" or self._looks_quoted() if self._quoted is None else self._quoted
        return tables.named_rows(self, self._cells(quoted=quoted), self._columns)

    def _table_lines(self) -> Iterator[str]:
        return itertools.islice(self._lines(), self._header_line - 1, None)

    def _cells(self, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            self._table_lines(),
            delimiter=self._delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self._padded,
        )
        line = self._header_line
        try:
            for cells in reader:
                yield line, [_unwrapped(cell) if cell.startswith('="') else cell for cell in cells]
                line = self._header_line + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise source.too_long(self.place(line)) from None
            remedy = "Check the quotation marks there. If they are all only text, give --no-quoted."
            raise InputError(f"{self.place(line)}: {error}. {remedy}") from None

    def _looks_quoted(self) -> bool:
        """Whether a TSV file's quotation marks enclose cells, as a spreadsheet's do, or are only text.

        A file is plain if each line can be a whole row, and some mark is where no spreadsheet would put it.
        """
        first_line: dict[str, int] = {}
        is_open = False
        for number, line in enumerate(self._table_lines(), self._header_line):
            cells = line.rstrip("\r\n").split("\t")
            is_part_of_row = len(cells) < self._width and (is_open or '"' in line)
            if is_part_of_row or "".join(cells[self._width :]).strip():
                return True
            is_open = cells[-1].startswith('"') and cells[-1].count('"') % 2 == 1
            for cell in cells if '"' in line else ():
                first_line.setdefault(_use_of_marks(cell.lstrip(" ") if self._padded else cell), number)
            if number == self._header_line and first_line.keys() & {"wrapped", "escaped"}:
                return True
        if "broken" in first_line:  # With one column, the lines of a quoted cell look like rows.
            is_quoted = self._width == 1 and self._has_only_whole_quotes()
        else:
            is_quoted = "escaped" in first_line or "inside" not in first_line
        is_plain_to_see = is_quoted and "escaped" in first_line
        if not is_plain_to_see and (line_number := first_line.get("wrapped") or first_line.get("escaped")):
            what = (
                "dropped. If they are part of the text, give --no-quoted"
                if is_quoted
                else "kept as text. To drop them, give --quoted"
            )
            self.notices.append(f"{self.place(line_number)}: the quotation marks around a cell are {what}.")
        return is_quoted

    def _has_only_whole_quotes(self) -> bool:
        """Whether the file has a quoted cell of several lines, and is well formed if it is read that way."""
        reader = csv.reader(self._table_lines(), delimiter="\t", strict=True)
        try:
            return sum(1 for _ in reader) < reader.line_num
        except csv.Error:
            return False


def _use_of_marks(cell: str) -> str:
    """How a cell has quotation marks. No spreadsheet writes one that is `broken`, and few write `inside`."""
    if '"' not in cell or _KEPT_ZEROS.fullmatch(cell):
        return "none"
    if cell[0] != '"':
        return "inside"
    if len(cell) < 2 or cell[-1] != '"' or '"' in cell[1:-1].replace('""', ""):
        return "broken"
    return "escaped" if '""' in cell[1:-1] else "wrapped"


def _unwrapped(cell: str) -> str:
    return digits[1] if (digits := _KEPT_ZEROS.fullmatch(cell)) else cell
