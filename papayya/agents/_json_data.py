"""Converts any value to JSON data, to a form that the ledger can store, or to text for a model."""

import contextlib
import json
from typing import Any

import pydantic_core

from papayya._serialization import arrays, previews, values
from papayya.errors import EncodingError


def as_data(value: Any) -> Any:
    """Return the value as JSON data. Raises `EncodingError` if it holds an object that has no such form."""
    try:
        return pydantic_core.to_jsonable_python(
            value, fallback=_from_array, bytes_mode="base64", inf_nan_mode="strings"
        )
    except (ValueError, TypeError, RecursionError):
        # The ledger's encoding takes more than Pydantic's, and its error names the object at fault.
        return previews.plain(values.encode(value, "The result"))


def _from_array(value: Any) -> Any:
    if (converted := arrays.to_builtin(value)) is value:
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return converted


def storable(value: Any) -> Any:
    """Return a copy that the ledger can store, and that later changes to the value do not affect.

    Raises `EncodingError` as `as_data` does.
    """
    try:
        return values.decode(values.encode(value))
    except EncodingError:
        return as_data(value)


def with_markers(value: Any) -> tuple[Any, list[str]]:
    """Like `storable`, but put a marker for each object with no JSON form. Also return their types."""
    with contextlib.suppress(EncodingError):
        return storable(value), []
    left_out: list[str] = []

    def mark(part: Any) -> Any:
        if (converted := arrays.to_builtin(part)) is not part:
            return values.encode_lossy(converted, mark)
        left_out.append(name := type(part).__name__)
        return {**values.opaque(part), "s": f"[a value of type {name}, which cannot be shown as text]"}

    marked = previews.plain(_without_bytes(values.encode_lossy(value, mark)))
    return marked, left_out or [type(value).__name__]


def as_text(result: Any) -> str:
    """Return a result as the model reads it. Bytes appear as text if they are UTF-8, or else as a marker."""
    with contextlib.suppress(EncodingError):  # `as_data` may still have a form for it.
        tree = values.encode(result)
        if (readable := _without_bytes(tree)) != tree:
            result = values.decode(readable)
    return str.__str__(result) if isinstance(result, str) else json.dumps(as_data(result), ensure_ascii=False)


def _without_bytes(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_without_bytes(part) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if tree.get("$") in arrays.KINDS:
        cells = values.encode_lossy(arrays.to_builtin(values.decode(tree)))
        return tree if (readable := _without_bytes(cells)) == cells else readable
    if tree.get("$") not in ("bytes", "bytearray"):
        return {key: _without_bytes(part) for key, part in tree.items()}
    data: bytes = values.decode(tree)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"[{len(data):,} bytes of binary data, which cannot be shown as text]"
