"""Checks the keyword options of a public function."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from papayya.errors import SetupError

_MAX_URL_CHARACTERS = 4000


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


def number_setting(name: str, default: int, lowest: int, highest: int) -> int:
    """The whole number in an environment variable, or the default if the variable is not set."""
    if not (text := os.environ.get(name, "").strip()):
        return default
    if (number := whole_number(text)) is None or not lowest <= number <= highest:
        raise SetupError(f"{name} must be a whole number from {lowest} to {highest:,}, not {text!r}.")
    return number


def check_callback_url(url: object) -> None:
    if url is None:
        return
    try:
        parts = urlsplit(url) if isinstance(url, str) and url.isprintable() and " " not in url else None
        fits = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        fits = False
    if not fits or len(str(url)) > _MAX_URL_CHARACTERS:
        raise ValueError(
            f"callback_url must be an http or https address of up to {_MAX_URL_CHARACTERS:,} characters."
        )
