"""The dashboard's search for items and runs, which ignores case.

SQLite's `LIKE` and `lower` know only ASCII letters, and so do those of a Postgres database in the C locale.
So the text becomes a pattern that lists both cases of each letter: a `GLOB`, or a regular expression.
"""

import string
from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa

from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items, runs

T = TypeVar("T")

_PATTERN_CHARACTERS = 500
"""Only this much of the text goes into a pattern, because both databases limit a pattern's size."""
_IRREGULAR_CASES = (
    "\N{GREEK CAPITAL LETTER SIGMA}\N{GREEK SMALL LETTER SIGMA}ς",
    "ßẞ",
    "iIİ\N{LATIN SMALL LETTER DOTLESS I}",
)
_SAME, _SAME_BUT_FOR_CASE, _PARTIAL = range(3)


@dataclass(frozen=True)
class Hit(Generic[T]):
    row: T
    is_exact: bool
    """Whether the text is the whole of an id or a name, in any case."""


def find_items(db: sa.Connection, text: str, start: int, limit: int) -> list[Hit[ItemRow]]:
    """The items whose id or `item_id` starts with the text. Exact matches come first, and then the newest."""
    columns = items.c.item_id, items.c.id
    rank = _rank(db, text, columns)
    query = sa.select(items, rank).where(sa.or_(*(_matches(db, each, text, after=True) for each in columns)))
    query = query.order_by(rank, items.c.superseded, items.c.number.desc()).offset(start).limit(limit)
    return [Hit(item_rows.to_row(found), found[-1] != _PARTIAL) for found in db.execute(query)]


def find_runs(db: sa.Connection, text: str, start: int, limit: int) -> list[Hit[RunRow]]:
    """The runs whose id starts with the text, or whose name contains it, in the order of `find_items`."""
    rank = _rank(db, text, (runs.c.name, runs.c.id))
    by_id = _matches(db, runs.c.id, text, after=True)
    query = sa.select(runs.c.id, rank).where(by_id | _matches(db, runs.c.name, text, before=True, after=True))
    query = query.order_by(rank, runs.c.created_at.desc(), runs.c.id).offset(start).limit(limit)
    found = db.execute(query).all()
    return [Hit(run, rank != _PARTIAL) for id, rank in found if (run := run_rows.get(db, id))]


def runs_of(db: sa.Connection, rows: list[ItemRow]) -> dict[str, RunRow]:
    """The runs of these items, by id. An item that was created by itself has none."""
    return {run.id: run for run in run_rows.newest(db, runs.c.id.in_({row.run_id for row in rows}))}


def _rank(db: sa.Connection, text: str, columns: tuple[sa.Column[str], ...]) -> sa.Label[int]:
    same = sa.or_(*(each == text for each in columns))
    similar = sa.or_(*(_matches(db, each, text) for each in columns))
    return sa.case((same, _SAME), (similar, _SAME_BUT_FOR_CASE), else_=_PARTIAL).label("match_rank")


def _matches(
    db: sa.Connection, column: sa.Column[str], text: str, *, before: bool = False, after: bool = False
) -> sa.ColumnElement[bool]:
    """Whether the column has the text in any case. `before` and `after` allow other text on that side."""
    letters = map(_cases_of, text[:_PATTERN_CHARACTERS])
    if db.dialect.name == "postgresql":
        body = "".join(f"(?:{'|'.join(map(_regex_literal, cases))})" for cases in letters)
        operator, pattern = "~", f"{'' if before else '^'}{body}{'' if after else '$'}"
    else:
        body = "".join(f"[{cases}]" if len(cases) > 1 or cases in "*?[" else cases for cases in letters)
        operator, pattern = "GLOB", f"{'*' if before else ''}{body}{'*' if after else ''}"
    return column.bool_op(operator)(sa.literal(pattern, column.type))


def _cases_of(character: str) -> str:
    irregular = next((cases for cases in _IRREGULAR_CASES if character in cases), "")
    cases = {character, character.lower(), character.upper(), character.title(), *irregular}
    return "".join(sorted(each for each in cases if len(each) == 1))


def _regex_literal(character: str) -> str:
    return f"\\{character}" if character in string.punctuation else character
