"""A temporary database, for data that may be too large to hold in memory."""

import contextlib
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from papayya.errors import SetupError

_PAGE = 500


class Scratch:
    """A private SQLite file that no folder lists, and that goes with the object. Any thread may use it."""

    def __init__(self, schema: str) -> None:
        self._db, self._lock = sqlite3.connect("", check_same_thread=False), threading.RLock()
        weakref.finalize(self, self._db.close)
        self._db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {schema}")

    def execute(self, statement: str, *parameters: object) -> list[Any]:
        with self._using():
            return self._db.execute(statement, parameters).fetchall()

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self._using():
            self._db.executemany(statement, rows)

    def pages(self, query: str, *parameters: object) -> Iterator[list[Any]]:
        """Yield the rows of a query, a few hundred at a time."""
        with self._using():
            cursor = self._db.execute(query, parameters)
        while True:
            with self._using():
                page = cursor.fetchmany(_PAGE)
            if not page:
                return
            yield page

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
                raise
            raise SetupError(
                f"Cannot write a temporary file ({error}). Free some space, or set TMPDIR to a larger disk."
            ) from None
