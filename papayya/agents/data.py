"""Any value as JSON data, as something the ledger can hold, or as text for a model."""

import json
from typing import Any

import pydantic_core

from papayya.durable import values
from papayya.errors import EncodingError


def as_data(value: Any) -> Any:
    """JSON data, with a string for whatever has no other form."""
    try:
        return pydantic_core.to_jsonable_python(
            value, fallback=str, bytes_mode="base64", inf_nan_mode="strings"
        )
    except (ValueError, TypeError, RecursionError):
        return str(value)


def storable(value: Any) -> Any:
    """A copy that the ledger can hold, and that later changes to the value leave alone."""
    try:
        return values.decode(values.encode(value))
    except EncodingError:
        return as_data(value)


def as_text(result: Any) -> str:
    """A result as the model reads it."""
    return str.__str__(result) if isinstance(result, str) else json.dumps(as_data(result), ensure_ascii=False)
