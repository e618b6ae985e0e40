"""Runs the few statements that every step needs, with less of SQLAlchemy's overhead."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

_Converter = Callable[[Any], Any] | None


class _Compiled(NamedTuple):
    text: str
    parameters: list[tuple[str, _Converter]]
    columns: list[_Converter]


class HotStatement:
    """A statement that is given straight to SQLite's driver, to save SQLAlchemy's work on each run.

    With Postgres it goes through SQLAlchemy, whose handling of lost connections is needed. Every parameter
    must be given to `run`, so the statement may have no literal and its table no default in Python.
    """

    def __init__(self, statement: sa.Select[*tuple[Any, ...]] | sa.Insert | sa.Update) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    def run(self, db: sa.Connection, values: Mapping[str, Any]) -> Sequence[Sequence[Any]]:
        """Returns the rows that it selects, if any."""
        if db.dialect.name != "sqlite":
            result = db.execute(self._statement, values)
            return result.all() if result.returns_rows else []
        if (compiled := self._compiled.get(names := tuple(values))) is None:
            compiled = self._compiled[names] = self._compile(db.dialect, names)
        given = [convert(values[name]) if convert else values[name] for name, convert in compiled.parameters]
        driver: Any = db.connection.driver_connection
        return [
            [
                convert(cell) if convert and cell is not None else cell
                for convert, cell in zip(compiled.columns, row, strict=True)
            ]
            for row in driver.execute(compiled.text, given).fetchall()
        ]

    def _compile(self, dialect: sa.Dialect, names: Sequence[str]) -> _Compiled:
        compiled = self._statement.compile(dialect=dialect, column_keys=list(names))
        types = [(name, compiled.binds[name].type) for name in compiled.positiontup or ()]
        return _Compiled(
            str(compiled),
            [(name, type.bind_processor(dialect)) for name, type in types],
            [column.type.result_processor(dialect, None) for column in self._statement.exported_columns],
        )
