"""Rewrites numbers and dates from a spreadsheet's spelling to one that Pydantic accepts."""

import collections
import re
import warnings
from datetime import datetime
from typing import Any

from papayya._input_files.columns import Column
from papayya.errors import InputError

_NUMBER = re.compile(r"([+-]?)([0-9.,]*[0-9])[.,]?([eE][+-]?[0-9]+)?")
_GROUPING = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([0-9.,]+)\)|([0-9.,]+)-")
_WIDE_DIGITS = {0xFEE0 + ord(character): character for character in "0123456789.,-"}
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}($|[T ][0-9]{2}:[0-9]{2}(?!.*[AaPp][Mm]))")
_DAY_AND_MONTH = re.compile(
    r"(?:[A-Za-z]+\.?,? +|[0-9]{1,2}:[0-9:]+ ?(?:[AaPp][Mm])?,? +)*"  # A weekday or a time may come first.
    r"([0-9]{1,2}) ?([/. -]) ?([0-9]{1,2}) ?\2 ?[0-9]{2,4}(?![0-9:])"
)
_MAX_CHARACTERS = 100
_REWRITTEN = ("integer", "number", "date", "date-time", "boolean", "choice")


class Cells:
    """Rewrites the cells of the columns that an agent declares as numbers, dates or choices.

    A cell such as `1,234` or `03/04/2026` is ambiguous alone. So pass every row to `learn` first, which
    collects how the file writes decimal marks and dates, and only then pass each to `rewrite`.
    """

    def __init__(
        self, columns: dict[str, Column], *, decimal: str | None, dates: str | None, delimiter: str | None
    ) -> None:
        self._columns = {name: column for name, column in columns.items() if column.kind in _REWRITTEN}
        self._decimal, self._dates, self._delimiter = decimal, dates, delimiter
        self._marks: dict[str, set[str]] = collections.defaultdict(set)
        self._orders: dict[str, set[str]] = collections.defaultdict(set)

    @property
    def is_needed(self) -> bool:
        """Whether the agent has any column whose cells may be rewritten."""
        return bool(self._columns)

    def learn(self, row: Any) -> None:
        for name, text in self._typed(row).items():
            if self._columns[name].kind in ("integer", "number"):
                if (number := _number(text)) and (mark := _decimal_mark(number[2])):
                    self._marks[name].add(mark)
            elif order := _date_order(text):
                self._orders[name].add(order)

    def rewrite(self, row: Any) -> Any:
        """The row with its cells rewritten. Raises `InputError` for a cell that is ambiguous.

        A cell that cannot be read at all is left as it is, for the agent's own validation to report.
        """
        typed = self._typed(row)
        return {**row, **{name: self._rewrite(name, text) for name, text in typed.items()}} if typed else row

    def _typed(self, row: Any) -> dict[str, str]:
        """The row's text cells that are in typed columns, and short enough to be numbers or dates."""
        cells = ((name, row.get(name)) for name in self._columns) if isinstance(row, dict) else ()
        texts = ((name, cell) for name, cell in cells if isinstance(cell, str))
        return {name: text.strip() for name, text in texts if len(text) < _MAX_CHARACTERS}

    def _rewrite(self, name: str, text: str) -> str:
        column = self._columns[name]
        if column.kind in ("integer", "number"):
            return self._number(name, text)
        if column.kind in ("date", "date-time") and text and not _ISO_DATE.match(text):
            return self._date(name, text)
        alike = [choice for choice in column.choices if choice.casefold() == text.casefold()]
        return alike[0] if len(alike) == 1 else text

    def _number(self, name: str, text: str) -> str:
        if (number := _number(text)) is None:
            return text
        sign, digits, exponent = number[1], number[2], number[3] or ""
        mark = self._decimal or _decimal_mark(digits) or _learnt(self._marks, name)
        if mark is None and not digits.isdigit():
            written = digits[-4]
            usual = written == "." or self._columns[name].kind == "integer"
            if not usual or self._delimiter == ";" or self._marks:
                raise InputError(
                    f"{name} is {text!r}, which may be {digits.replace(written, '')} or "
                    f"{digits.replace(written, '.')}. Give --decimal . or --decimal ,"
                )
            mark = "."
        whole, point, fraction = digits.partition(mark or ".")
        grouped = whole.replace(".", ",")
        if not (fraction.isdigit() or not point) or ("," in grouped and not _GROUPED.fullmatch(grouped)):
            raise InputError(f"{name} is {text!r}, but the decimal mark is {mark!r}. Correct it.")
        return f"{sign}{grouped.replace(',', '') or 0}{'.' if point else ''}{fraction}{exponent}"

    def _date(self, name: str, text: str) -> str:
        if re.fullmatch(r"[0-9]+([.,][0-9]+)?", text) and not re.fullmatch(r"[12][0-9]{7}", text):
            if len(text) >= 9 and text.isdigit():
                return text  # This is a Unix time.
            raise InputError(f"{name} is {text!r}, a number and not a date. Format the column as dates.")
        order = None
        if parts := _DAY_AND_MONTH.match(text):
            order = self._dates or _date_order(text) or _learnt(self._orders, name)
            if order is None and int(parts[1]) != int(parts[3]):
                raise InputError(
                    f"{name} is {text!r}, and either part may be the day. Give --dates dmy or --dates mdy."
                )
            if int(parts[3] if order == "dmy" else parts[1]) > 12:
                raise InputError(f"{name} is {text!r}, which is no date in the order {order}. Correct it.")
        if (moment := _parse_date(text, day_first=order == "dmy")) is None:
            return text
        return moment.isoformat().removesuffix("T00:00:00" if self._columns[name].kind == "date" else "")


def _learnt(evidence: dict[str, set[str]], name: str) -> str | None:
    """The convention that the column shows, or else that the other columns show. `None` if they conflict."""
    shown = evidence.get(name) or set().union(*evidence.values())
    return next(iter(shown)) if len(shown) == 1 else None


def _number(text: str) -> re.Match[str] | None:
    text = _GROUPING.sub("", text.translate(_WIDE_DIGITS)).replace("\u2212", "-")
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    return _NUMBER.fullmatch(text)


def _decimal_mark(digits: str) -> str | None:
    """The decimal mark that these digits must have been written with, if they show it."""
    marks = re.findall("[.,]", digits)
    if len(set(marks)) == 2:
        return str(marks[-1])
    if len(marks) > 1:
        return "," if marks[0] == "." else "."
    return str(marks[0]) if marks and not _GROUPED.fullmatch(digits.replace(".", ",")) else None


def _date_order(text: str) -> str | None:
    if (parts := _DAY_AND_MONTH.match(text)) is None:
        return None
    first, second = int(parts[1]), int(parts[3])
    return "mdy" if second > 12 >= first else "dmy" if first > 12 or parts[2] == "." else None


def _parse_date(text: str, *, day_first: bool) -> datetime | None:
    from dateutil import parser

    try:
        with warnings.catch_warnings(action="error"):  # dateutil only warns of an unknown time zone.
            fillers = datetime(2000, 1, 1), datetime(2004, 3, 2)
            one, other = (parser.parse(text, dayfirst=day_first, default=filler) for filler in fillers)
    except (ValueError, OverflowError, Warning):
        return None
    return one if one == other else None  # If they differ, part of the date came from the filler.
