"""Reads a knowledge document as text, and splits it into overlapping chunks."""

import csv
import io
import itertools
from pathlib import Path

from papayya._input_files.headers import HEAD_LINES, find_header
from papayya._util import text_files

SUFFIXES = (".md", ".markdown", ".txt", ".csv", ".pdf")
MAX_FILE_BYTES = 256 * 2**20
CHUNK_CHARACTERS, OVERLAP = 1000, 200


def chunks_of(path: Path, data: bytes, encoding: str | None = None) -> list[str]:
    """Split a file's content into chunks. Raises `ValueError`, saying why, if it cannot be read."""
    suffix = path.suffix.lower()
    text = text_files.pdf_text(data) if suffix == ".pdf" else text_files.decode(data, encoding, name=path)
    text = (_table(text) if suffix == ".csv" else text).strip()
    starts = range(0, max(len(text) - OVERLAP, 1), CHUNK_CHARACTERS - OVERLAP)
    return [chunk for start in starts if (chunk := text[start : start + CHUNK_CHARACTERS].strip())]


def _table(text: str) -> str:
    """Rewrite each row of a CSV file as `column: value; ...`, since most chunks are far from the header."""
    lines = io.StringIO(text, newline="\n").readlines()
    delimiter, header_line = find_header(lines[:HEAD_LINES], ",;\t|", set())
    title, table = lines[: header_line - 1], lines[header_line - 1 :]
    try:
        rows = list(csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:  # A malformed table is still worth searching as plain text.
        return text
    # A first row that holds a number is data, so the table has no header.
    if len(rows) < 2 or any(cell.strip().replace(".", "").replace(",", "").isdigit() for cell in rows[0]):
        return text
    above = [line.strip(f"{delimiter} \n") for line in title if not line.lower().startswith("sep=")]
    described = (
        "; ".join(
            f"{name.strip()}: {cell.strip()}" if name.strip() else cell.strip()
            for name, cell in itertools.zip_longest(rows[0], cells, fillvalue="")
            if cell.strip()
        )
        for cells in rows[1:]
    )
    return "\n".join(filter(None, [*above, *described])) or text
