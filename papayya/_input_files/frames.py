"""Reads the rows of a pandas or Polars frame."""

from collections.abc import Iterator
from typing import Any

from papayya._input_files.columns import Columns
from papayya._input_files.native_values import from_native
from papayya._input_files.source import Row, Source
from papayya._serialization import arrays

_BATCH_ROWS = 1000


def is_frame(value: Any) -> bool:
    return any(arrays.is_instance(value, library, "DataFrame") for library in ("pandas", "polars"))


class Frame(Source):
    cell_types = "native"

    def __init__(self, frame: Any, columns: Columns, *, index_as: str | None) -> None:
        """A pandas frame's index is read as a column only if it has the name `index_as`."""
        super().__init__("The frame")
        self._is_polars = arrays.is_instance(frame, "polars", "DataFrame")
        has_index = not self._is_polars and index_as is not None and index_as in frame.index.names
        self._frame = frame.reset_index(index_as) if has_index and index_as not in frame.columns else frame
        self._names = [str(name) for name in self._frame.columns]
        columns.check_header(self._names, self.name)

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self._frame), _BATCH_ROWS):
            columns = ([from_native(cell) for cell in column] for column in self._columns_from(start))
            for position, cells in enumerate(zip(*columns, strict=True), start):
                yield Row(position, dict(zip(self._names, cells, strict=True)))

    def place(self, position: int | str) -> str:
        return f"The frame's row at position {position}"

    def _columns_from(self, start: int) -> Iterator[Any]:
        if not self._is_polars:
            part = self._frame.iloc[start : start + _BATCH_ROWS]
            yield from (part.iloc[:, number].array for number in range(len(self._names)))
            return
        for column in self._frame.slice(start, _BATCH_ROWS).get_columns():
            yield column.to_numpy() if str(column.dtype) == "Float32" else column.to_list()
