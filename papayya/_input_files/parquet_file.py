"""Reads a Parquet file."""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from papayya._input_files import parquet_decoder, source
from papayya._input_files.columns import Columns
from papayya._input_files.native_values import from_native
from papayya._input_files.source import Row, Source
from papayya._util.extras import require_extra
from papayya.errors import InputError


class ParquetFile(Source):
    cell_types, unit = "native", "row"

    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(str(path))
        require_extra("pyarrow", "parquet", f"Reading {path}")
        self._path, self._columns = path, columns

    def __iter__(self) -> Iterator[Row]:
        command = [sys.executable, "-P", parquet_decoder.__file__]
        with (
            self._path.open("rb") as file,
            subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE) as decoder,
        ):
            try:
                yield from self._rows(decoder.stdout)
            finally:
                decoder.kill()

    def _rows(self, decoded: Any) -> Iterator[Row]:
        names, count, size = self._next(decoded)
        if count > source.MAX_ROWS:
            raise source.too_many_rows(self.name)
        if size > source.MAX_BYTES:
            raise source.too_large(self.name, source.MAX_BYTES)
        self._columns.check_header(names, self.name)
        number = 0
        while (columns := self._next(decoded)) is not None:
            for cells in zip(*columns, strict=True):
                number += 1
                yield Row(number, dict(zip(names, map(from_native, cells), strict=True)))
            self.share_read = number / max(count, 1)

    def _next(self, decoded: Any) -> Any:
        try:
            message = pickle.load(decoded)  # It comes from our own program.
        except (EOFError, pickle.UnpicklingError):
            message = "its decoder crashed"
        if isinstance(message, str):
            raise InputError(f"{self.name} cannot be read as Parquet ({message}). Get a new copy.")
        return message
