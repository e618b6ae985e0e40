"""Decides whether a result is the answer that a column expects."""

import datetime as dt
from decimal import Decimal, InvalidOperation
from typing import Any

from papayya._input_files.cells import Cells
from papayya._input_files.columns import Column, Kind
from papayya._input_files.native_values import as_text
from papayya._result_files.cells import cell_of, text_of
from papayya.errors import BadArgument, InputError

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def matches(answer: Any, expected: Any) -> bool:
    """Case and outer spaces do not count, nor does the way that a number, a date or a boolean is written.

    Raises `BadArgument` if the expected answer is ambiguous, as `03/04/2026` is.
    """
    pair = cell_of(answer), cell_of(expected)
    texts = [text_of(as_text(each)).strip() for each in pair]
    one, other = (text.casefold() for text in texts)
    if one == other or isinstance(pair[0], list | dict):
        return "".join(one.split()) == "".join(other.split()) or pair[0] == pair[1]
    if any(isinstance(each, bool) for each in pair):
        return _TRUTHS.get(one, one) == _TRUTHS.get(other, other)
    try:
        if any(isinstance(each, dt.date) for each in pair):
            first, second = (dt.datetime.fromisoformat(_as("date-time", text)) for text in texts)
            return first == second
        if all(isinstance(each, str) for each in pair):  # The codes 007 and 7 differ.
            return False
        kind: Kind = "integer" if isinstance(pair[0], int) else "number"
        return Decimal(_as(kind, texts[0])) == Decimal(_as(kind, texts[1]))
    except InputError as error:
        if isinstance(pair[0], str):  # It is the answer that makes no sense.
            return False
        raise BadArgument(
            f"The expected answer {texts[1]!r} is ambiguous. Write it as 2026-03-25 or 1234.5."
        ) from error
    except (InvalidOperation, ValueError):
        return False


def _as(kind: Kind, text: str) -> str:
    cells = Cells({"cell": Column(kind)}, decimal=None, dates=None, delimiter=None)
    return str(cells.rewrite({"cell": text})["cell"])
