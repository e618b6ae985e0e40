"""Reads a text file, which may be gzipped, as lines."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from papayya._input_files import source
from papayya._input_files.source import MAX_ROW_CHARACTERS, Source
from papayya._util import text_files
from papayya.errors import InputError

_BLOCK_BYTES = 2**22
_LINES_PER_ROW = 10
"""A file is refused unread if it has this many lines for each row that it may have."""


class TextSource(Source):
    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(str(path))
        self._path, self._is_gzipped = path, path.suffix.lower() == ".gz"
        self._check_size()
        self._encoding = encoding or self._detect_encoding()

    def _check_size(self) -> None:
        if self._path.stat().st_size > source.MAX_BYTES:
            raise source.too_large(self.name, source.MAX_BYTES)
        if self._is_gzipped:  # Its own record of its size may be wrong, and wraps around at 4 GiB.
            size = lines = 0
            with self._open_bytes() as file:
                while block := file.read(_BLOCK_BYTES):
                    size, lines = size + len(block), lines + block.count(b"\n")
                    if size > source.MAX_BYTES:
                        raise source.too_large(self.name, source.MAX_BYTES)
                    if lines > _LINES_PER_ROW * source.MAX_ROWS:
                        raise source.too_many_rows(self.name)

    @contextlib.contextmanager
    def _open_bytes(self) -> Iterator[Any]:
        try:
            with self._path.open("rb") as self._file:
                yield gzip.GzipFile(fileobj=self._file) if self._is_gzipped else self._file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is not a whole gzip file ({error}). Get a new copy.") from None

    def _detect_encoding(self) -> str:
        with self._open_bytes() as file:
            encoding, guess = text_files.detect(file)
            file.seek(0)
            start = file.read(4)
        if start in text_files.OFFICE_SIGNATURES:
            raise InputError(
                f"{self.name} is a workbook, not text. Save it with the ending .xlsx, or as CSV."
            )
        if start.startswith(b"\x1f\x8b"):
            raise InputError(f"{self.name} is gzipped. Add .gz to its name.")
        if encoding is None:
            raise InputError(f"Cannot tell how {self.name} is encoded. Save it as UTF-8, or give --encoding.")
        if guess:
            self.notices.append(f"{self.name} {guess}. If that is wrong, give --encoding.")
        return encoding

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        """Open the file as text. A byte that cannot be decoded becomes a lone surrogate."""
        with self._open_bytes() as file:
            yield io.TextIOWrapper(file, self._encoding, errors="surrogateescape", newline="")

    def _lines(self) -> Iterator[str]:
        """The file's lines. Raises `InputError` at the first that cannot be decoded or is too long."""
        with self._open() as file:
            raw, size = self._file, self._path.stat().st_size
            for number in itertools.count(1):
                try:
                    line = file.readline(MAX_ROW_CHARACTERS + 1)
                    if not line.isascii():
                        line.encode()
                except UnicodeError:
                    raise self._undecodable(number) from None
                if len(line) > MAX_ROW_CHARACTERS:
                    raise source.too_long(f"{self.name}, line {number}")
                if not line:
                    return
                if not number % 500:
                    self.share_read = raw.tell() / max(size, 1)
                yield line.removeprefix("\ufeff")

    def _undecodable(self, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: this is not {self._encoding} text. "
            "Save the file as UTF-8, or give --encoding."
        )
