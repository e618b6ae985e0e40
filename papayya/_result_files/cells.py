"""Turns results into the cells of a table, and finds a type that a whole column can have."""

import dataclasses
import datetime as dt
import enum
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

import pydantic

from papayya._serialization import previews, values
from papayya._util.display_text import visible_json

_SCALARS = {type(None), str, bool, int, float, Decimal, dt.date, dt.datetime, dt.time}
_EXACT_IN_FLOAT = 2**53


def as_json(value: Any, *, indent: int | None = None) -> str:
    return visible_json(previews.plain(values.encode_lossy(value)), indent)


def cell_of(value: Any) -> Any:
    """A number, a text, a date or the like as it is, and anything else as plain JSON data."""
    value = value.value if isinstance(value, enum.Enum) else value
    return value if type(value) in _SCALARS else previews.plain(values.encode_lossy(value))


def text_of(cell: Any) -> str:
    """A cell as text that UTF-8 can hold. Anything but a text, a date or a decimal is written as JSON."""
    if not isinstance(cell, str):
        plain = previews.plain(values.encode_lossy(cell))
        cell = plain if isinstance(plain, str) else visible_json(plain, None)
    return str(cell if cell.isascii() else cell.encode(errors="backslashreplace").decode())


def fields_of(output: Any) -> dict[str, Any] | None:
    """The fields of a dict, a Pydantic model, a dataclass or a named tuple. `None` for any other result."""
    if isinstance(output, pydantic.BaseModel):
        output = dict(iter(output))  # `dict` would take a field called `keys` for the method.
    elif dataclasses.is_dataclass(output):
        output = {field.name: getattr(output, field.name, None) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    if not isinstance(output, Mapping) or len({*map(text_of, output)}) < len(output):
        return None
    return {text_of(name): cell_of(value) for name, value in output.items()}


def kind_of(cell: Any) -> str:
    if isinstance(cell, dt.datetime | dt.time) and cell.tzinfo is not None:
        return f"zoned {type(cell).__name__}"
    return "large int" if type(cell) is int and abs(cell) > _EXACT_IN_FLOAT else type(cell).__name__


def are_uniform(kinds: Set[str]) -> bool:
    """Whether cells of these kinds fit one typed column, with nothing lost."""
    kinds = kinds - {"NoneType"}
    fits = len(kinds) <= 1 or kinds in ({"int", "float"}, {"int", "large int"})
    return fits and "zoned time" not in kinds


def survives(cell: Any, stored: Any) -> bool:
    """Whether a typed column has kept a list or a dict. A dict may have gained other rows' keys, as nulls."""
    if isinstance(cell, dict) and isinstance(stored, dict):
        return all(survives(cell.get(key), stored.get(key)) for key in cell.keys() | stored.keys())
    if isinstance(cell, list) and isinstance(stored, list):
        return len(cell) == len(stored) and all(map(survives, cell, stored))
    return bool(cell == stored) and isinstance(cell, bool) == isinstance(stored, bool)
