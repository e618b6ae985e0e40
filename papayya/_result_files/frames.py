"""Adds a run's results to the pandas or Polars frame that it was run on."""

import sys
from typing import Any

from papayya._result_files.cells import are_uniform, survives, text_of
from papayya._result_files.tables import JoinedTable
from papayya._serialization import arrays

_PANDAS_TYPES = {"int": "Int64", "bool": "boolean"}
"""With a cell missing, pandas would otherwise turn whole numbers into floats."""


def with_columns(frame: Any, table: JoinedTable) -> Any:
    """A copy of the frame with the table's columns after its own. Its index and its types are kept."""
    columns = list(zip(*table, strict=True)) or [()] * len(table.names)
    named = zip(table.names, columns, table.kinds, strict=True)
    if arrays.is_instance(frame, "polars", "DataFrame"):
        return frame.hstack([_polars_column(name, list(cells), kinds) for name, cells, kinds in named])
    added = {name: _pandas_column(list(cells), kinds) for name, cells, kinds in named}
    joined = frame.copy()
    for name, column in added.items():
        joined.insert(len(joined.columns), name, column.set_axis(frame.index))
    return joined


def _pandas_column(cells: list[Any], kinds: set[str]) -> Any:
    pandas, filled = sys.modules["pandas"], kinds - {"NoneType"}
    if not are_uniform(kinds) or "large int" in kinds:
        return pandas.Series(cells, dtype=object)
    has_gaps = len(filled) == 1 and any(cell is None for cell in cells)
    return pandas.Series(cells, dtype=_PANDAS_TYPES.get(filled.pop()) if has_gaps else None)


def _polars_column(name: str, cells: list[Any], kinds: set[str]) -> Any:
    """Polars needs one type for a column, so cells that it could not hold unchanged become text."""
    polars = sys.modules["polars"]
    own_errors = polars.exceptions.PolarsError, polars.exceptions.PanicException
    if are_uniform(kinds) and kinds - {"NoneType", "str"}:
        try:
            column = polars.Series(name, cells, dtype=polars.Float64 if "float" in kinds else None)
        except (TypeError, ValueError, OverflowError, RuntimeError, *own_errors):
            column = None
        if column is not None and (
            not kinds & {"list", "dict", "Decimal"} or survives(cells, column.to_list())
        ):
            return column
    if name.endswith("cost_usd") and kinds <= {"NoneType"}:
        return polars.Series(name, cells, dtype=polars.Float64)
    return polars.Series(
        name, [None if cell is None else text_of(cell) for cell in cells], dtype=polars.String
    )
