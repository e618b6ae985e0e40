"""Checks the keyword options of a public function."""

from collections.abc import Mapping
from typing import Any


def refuse_unknown(what: str, given: Mapping[str, object], options: Any) -> None:
    """`options` is the `TypedDict` that lists them."""
    if unknown := sorted(given.keys() - options.__optional_keys__):
        known = ", ".join(sorted(options.__optional_keys__))
        raise TypeError(f"{what} has no option {unknown[0]!r}. Its options are {known}.")


def check_count(what: str, value: object, lowest: int = 1) -> None:
    """Raise `ValueError` unless the value is `None`, or a whole number that the ledger can hold."""
    if value is not None and (type(value) is not int or not lowest <= value < 2**31):
        raise ValueError(f"{what} must be a whole number, {lowest} or more, not {value!r}.")


def whole_number(text: str) -> int | None:
    """The number that the text spells in ASCII digits alone, if a database can hold it."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
