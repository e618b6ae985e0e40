"""Reads fields from data of any shape, whether an SDK's object or JSON. None of these functions raises."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

MAX_COUNT = 2**40


def field(value: Any, *path: str | int) -> Any:
    """Follow attributes, keys and indexes, giving `None` wherever the path ends early."""
    for part in path:
        if type(value) is dict:
            value = value.get(part)
            continue
        # A DataFrame has its columns as attributes, but is not a reply.
        if value is None or hasattr(type(value), "__array__"):
            return None
        try:
            if isinstance(part, int):
                value = value[part]
            else:
                value = value.get(part) if isinstance(value, Mapping) else getattr(value, part, None)
        except Exception:  # A property of a foreign object may raise anything.
            return None
    return value


def count(value: Any, *path: str) -> int | None:
    """The field, if it is a plausible count."""
    number = field(value, *path)
    is_plausible = type(number) in (int, float) and 0 <= number < MAX_COUNT and number == int(number)
    return int(number) if is_plausible else None


def label(value: Any, *path: str | int) -> str | None:
    """The field, if it is a non-empty string. A member of an SDK's enum gives its text."""
    value = field(value, *path)
    if isinstance(value, Enum):
        return str(value.value) if isinstance(value.value, str) else value.name
    return value if isinstance(value, str) and value else None


def items(value: Any, *path: str | int) -> list[Any]:
    """The field if it is a list, and otherwise an empty list."""
    value = field(value, *path)
    return list(value) if isinstance(value, list | tuple) else []


def has_list(value: Any, name: str) -> bool:
    return isinstance(field(value, name), list | tuple)


def as_dict(value: Any) -> dict[str, Any]:
    """A dict, or an SDK's object as the JSON that it was made from. Anything else gives an empty dict."""
    if isinstance(value, dict):
        return value
    try:
        return dict(value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False))
    except Exception:  # It may be any object at all.
        return {}
