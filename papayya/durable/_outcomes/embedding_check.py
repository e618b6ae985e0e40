"""Finds an embedding that carries no information in a step's result.

Zeros are ordinary in most data. So a list of numbers counts as an embedding only if it is the result itself,
or one of the result's rows, or is kept under a name such as `embedding` or `vector`.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from papayya._serialization.arrays import is_instance, is_table
from papayya.models._protocols.fields import field

_MAX_DEPTH = 8
_EMBEDDING_NAME = re.compile(r"(embeddings?|(^|_)(emb|embed)s?)(_?(vectors?|values|\d+))?$", re.I)
_VECTOR_NAME = re.compile(r"(vectors?|(^|_)vecs?)$", re.I)
_WRAPPERS = ("values", "float", "float_", "data", "dense")
"""The keys that providers put between an embedding's name and its numbers."""
_SDK_FIELDS = ("data", "embedding", "embeddings", "values")
_COLUMN_CLASSES = (("pandas", "Series"), ("pandas", "Index"), ("polars", "Series"))
_SCALARS = (str, bytes, int, float, type(None))


def has_degenerate_embedding(result: Any) -> bool:
    """Whether the result holds an embedding that is all zeros, or is named as one and is all NaN."""
    if isinstance(result, _SCALARS):
        return False
    if _has_zero_row(result):
        return True
    rows = field(result, "data")
    records = rows if isinstance(rows, list | tuple) else ()
    if _has_zero_row(rows) or any(_has_zero_row(field(row, "values")) for row in records):
        return True
    return _search(result, None, _MAX_DEPTH, set())


def _search(value: Any, name: str | None, depth: int, seen: set[tuple[int, str | None]]) -> bool:
    """Look for a blank embedding in the value. `name` is set if the value lies under an embedding's name."""
    if isinstance(value, _SCALARS) or depth == 0:
        return False
    if name is not None and _is_blank(value, takes_integers=bool(_EMBEDDING_NAME.search(name))):
        return True
    if _is_array(value):
        holds_more = value.ndim > 0 and (value.dtype.kind == "O" or (name is not None and value.ndim > 1))
        return holds_more and any(_search(row, name, depth - 1, set()) for row in value)
    if (id(value), name) in seen:
        return False
    seen.add((id(value), name))
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return any(_search(part, name, depth - 1, seen) for part in value)
    return any(
        _search(part, _name_under(key, name), depth - 1, seen)
        for key, part in _members(value)
        if not isinstance(part, _SCALARS)
    )


def _name_under(key: object, outer: str | None) -> str | None:
    """The embedding name that applies under this key: the key itself, or `outer` if the key only wraps it."""
    if _names_a_vector(key):
        return str(key)
    return outer if key in _WRAPPERS else None


def _names_a_vector(key: object) -> bool:
    return isinstance(key, str) and bool(_EMBEDDING_NAME.search(key[-40:]) or _VECTOR_NAME.search(key[-40:]))


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """The value's keys or fields, with their values. Of an unknown object, only those that SDKs use."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, pydantic.BaseModel):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [(each.name, field(value, each.name)) for each in dataclasses.fields(value)]
    if is_instance(value, "pandas", "DataFrame"):
        # A column of plain numbers is no vector, so only a column of objects can hold embeddings.
        vectors = ((name, cells) for name, cells in value.items() if _names_a_vector(name))
        return [(name, cells.to_numpy()) for name, cells in vectors if cells.dtype == "O"]
    if is_instance(value, "pandas", "Series"):
        return value.items() if value.dtype == "O" else ()
    names = field(value, "_fields") if isinstance(value, tuple) else _SDK_FIELDS
    return [(name, field(value, name)) for name in names]


def _has_zero_row(value: Any) -> bool:
    """Whether the value, or one of its rows, is a vector of floats that are all zero."""
    if _is_array(value) and value.ndim == 2 and value.dtype.kind == "f":
        return value.size > 0 and not value.any(axis=1).all()
    rows = value if isinstance(value, list | tuple) else ()
    return any(_is_blank(row, takes_integers=False) and row[0] == 0 for row in (value, *rows))


def _is_blank(value: Any, *, takes_integers: bool) -> bool:
    """Whether the value is a vector of nothing but zeros, or nothing but NaN."""
    if _is_array(value):
        is_vector = value.ndim == 1 and value.size and value.dtype.kind in ("fiu" if takes_integers else "f")
        return bool(is_vector and (not value.any() or (value != value).all()))
    if not (isinstance(value, list | tuple) and value):
        return False

    def is_number(part: Any) -> bool:
        is_float = isinstance(part, float) or is_instance(part, "numpy", "floating")
        return is_float or (takes_integers and type(part) is int)

    return all(is_number(x) and x == 0 for x in value) or all(is_number(x) and x != x for x in value)


def is_empty_array(value: Any) -> bool:
    """Whether the value is a NumPy array, or a Series or DataFrame, that holds nothing."""
    is_column = any(is_instance(value, library, name) for library, name in _COLUMN_CLASSES)
    return (_is_array(value) or is_table(value) or is_column) and 0 in getattr(value, "shape", ())


def _is_array(value: Any) -> bool:
    return is_instance(value, "numpy", "ndarray")
