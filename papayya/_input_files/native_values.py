"""Converts cells that have types of their own, as those of a workbook, a Parquet file or a frame do."""

import datetime as dt
from decimal import Decimal
from typing import Any
from uuid import UUID

from papayya._serialization import arrays

_PLAIN = (str, int, bool, type(None))


def from_native(cell: Any) -> Any:
    """A cell as an ordinary Python value. Every way of saying that it is missing becomes `None`."""
    kind = type(cell)
    if kind in _PLAIN:
        return cell
    if kind is list or arrays.is_instance(cell, "numpy", "ndarray"):
        return [from_native(part) for part in cell]
    if kind is dict:
        return {key: from_native(part) for key, part in cell.items()}
    if kind.__name__ in ("NAType", "NaTType"):
        return None
    if arrays.is_instance(cell, "numpy", "floating"):
        cell = float(str(cell))  # Its text has only the digits that its precision allows.
    elif arrays.is_instance(cell, "numpy", "generic"):
        cell = cell.item()
    elif arrays.is_instance(cell, "pandas", "Timestamp"):
        cell = cell.to_pydatetime(warn=False)
    elif arrays.is_instance(cell, "pandas", "Timedelta"):
        cell = cell.to_pytimedelta()
    return None if isinstance(cell, float) and cell != cell else cell


def as_text(cell: Any) -> Any:
    """A cell as a clean CSV file would have it. A list or a dict is left as it is."""
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e16 else repr(cell)
    return str(cell) if isinstance(cell, int | Decimal | UUID | dt.date | dt.time | dt.timedelta) else cell
