"""Reads a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from papayya._input_files import source
from papayya._input_files.columns import Columns
from papayya._input_files.native_values import from_native
from papayya._input_files.source import Row, Source
from papayya._util.extras import import_extra
from papayya.errors import InputError

_BATCH_ROWS, _BUFFER_BYTES = 200, 2**20


class ParquetFile(Source):
    cell_types, unit = "native", "row"

    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(str(path))
        self._arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
        parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
        try:
            self._file = parquet.ParquetFile(path.open("rb"), buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (self._arrow.ArrowException, OSError) as error:
            raise self._unreadable(error) from None
        metadata = self._file.metadata
        if metadata.num_rows > source.MAX_ROWS:
            raise source.too_many_rows(path)
        if (
            sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
            > source.MAX_BYTES
        ):
            raise source.too_large(path, source.MAX_BYTES)
        # pandas stores an index that has no name under such a name as this.
        self._names = [
            name for name in self._file.schema_arrow.names if not name.startswith("__index_level_")
        ]
        columns.check_header(self._names, self.name)

    def __iter__(self) -> Iterator[Row]:
        number = 0
        try:
            for batch in self._file.iter_batches(_BATCH_ROWS, use_threads=False):
                cells = (self._values(batch.column(name)) for name in self._names)
                for row in zip(*cells, strict=True):
                    number += 1
                    yield Row(number, dict(zip(self._names, row, strict=True)))
                self.share_read = number / self._file.metadata.num_rows
        except (self._arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise self._unreadable(error) from None
        finally:
            self._file.close(force=True)

    def _values(self, column: Any) -> list[Any]:
        types = self._arrow.types
        if types.is_timestamp(column.type) and column.type.unit == "ns":  # Python has no nanoseconds.
            column = column.cast(self._arrow.timestamp("us", column.type.tz), safe=False)
        elif types.is_float32(column.type):  # Otherwise 0.1 would become 0.10000000149.
            column = column.cast("string").cast("float64")
        return [from_native(cell) for cell in column.to_pylist(maps_as_pydicts="lossy")]

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"{self.name} cannot be read as Parquet ({error}). Get a new copy.")
