"""Checks the keyword options of a public function."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from papayya.errors import SetupError

_MAX_URL_CHARACTERS = 4000
_Error = Callable[[str], Exception]


class MustBe:
    """Marks an annotation for checking, as in `Annotated[int, MustBe("a whole number, 1 or more", ge=1)]`.

    `description` completes the sentence "concurrency must be ...". The constraints are `pydantic.Field`'s.
    """

    def __init__(self, description: str, **constraints: Any) -> None:
        self.description, self.constraints = description, constraints


Concurrency = Annotated[int, MustBe("a whole number, 1 or more", ge=1)]
# The upper bound of these two is the largest number that the ledger can hold.
Count = Annotated[int | None, MustBe("a whole number, 1 or more", ge=1, lt=2**31)]
CountOrZero = Annotated[int | None, MustBe("a whole number, 0 or more", ge=0, lt=2**31)]


def check_options(what: str, given: Mapping[str, object], options: Any) -> None:
    """Check keyword options against the `TypedDict` that lists them.

    Raises `TypeError` for an unknown option, and `ValueError` for one that does not fit its `MustBe`.
    """
    refuse_unknown(what, given, options)
    for name, value in given.items():
        check_value(name, value, options.__annotations__[name])


def refuse_unknown(what: str, given: Mapping[str, object], options: Any) -> None:
    """Raise `TypeError` for an option that the `TypedDict` does not list."""
    if unknown := sorted(given.keys() - options.__optional_keys__):
        known = ", ".join(sorted(options.__optional_keys__))
        raise TypeError(f"{what} has no option {unknown[0]!r}. Its options are {known}.")


def check_value(name: str, value: object, annotation: Any, error: _Error = ValueError) -> None:
    """Raise `error` if the annotation has a `MustBe` that the value does not fit. Nothing is coerced."""
    for rule in getattr(annotation, "__metadata__", ()):
        if isinstance(rule, MustBe) and not _fits(value, annotation.__origin__, rule):
            raise error(f"{name} must be {rule.description}, not {value!r}.")


def _fits(value: object, kind: Any, rule: MustBe) -> bool:
    if value is None and type(None) in get_args(kind):  # An omitted option need not wait for a validator.
        return True
    try:
        checked = _validator(kind, rule).validate_python(value)
    except ValueError:
        return False
    # Even in strict mode, Pydantic makes a float of anything that has `__float__`, such as a Decimal.
    return isinstance(value, int | float) or not isinstance(checked, float)


@functools.cache
def _validator(kind: Any, rule: MustBe) -> Any:
    import pydantic  # The helper processes import this module, and check no options.

    config = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(Annotated[kind, pydantic.Field(**rule.constraints)], config=config)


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


def check_url(name: str, url: object, error: _Error = ValueError) -> None:
    """Raise `error` unless the URL is `None`, or an http or https address."""
    if url is None:
        return
    try:
        parts = urlsplit(url) if isinstance(url, str) and url.isprintable() and " " not in url else None
        fits = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        fits = False
    if not fits or len(str(url)) > _MAX_URL_CHARACTERS:
        raise error(f"{name} must be an http or https address of up to {_MAX_URL_CHARACTERS:,} characters.")
