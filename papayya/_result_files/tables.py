"""Lays a run's results out as a table, with or without the columns of its input."""

import collections
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from papayya._result_files.cells import cell_of, fields_of, kind_of

RESULT_COLUMNS = ("item_id", "status", "outcome", "reason", "output", "error", "cost_usd")
VERDICT_COLUMNS = ("outcome", "reason", "cost_usd")
MAX_FIELDS = 1000
"""Results that have more different fields than this between them are kept whole, in one column."""

Result = Mapping[str, Any]
_Key = tuple[str, str | None]
"""Which part of a row a column belongs to, and its name there. `None` names an output that has no fields."""


class Table:
    """Rows that can be read more than once, and whose columns are known only once all have been seen.

    The rows wait in a temporary file meanwhile. `keys` gives the columns, if they are known in advance.
    """

    def __init__(self, rows: Iterable[dict[_Key, Any]], keys: Sequence[_Key] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It is closed with the table.
        weakref.finalize(self, self._file.close)
        self._kinds: dict[_Key, set[str]] = collections.defaultdict(set)
        self.size = 0
        for row in rows:
            for key, cell in row.items():
                self._kinds[key].add(kind_of(cell))
            pickle.dump(row, self._file)
            self.size += 1
        self._keys = list(keys or self._kinds)
        self.names = [name or "" for _, name in self._keys]

    @property
    def kinds(self) -> list[set[str]]:
        """The kinds of cell that each column has."""
        return [self._kinds[key] for key in self._keys]

    def __iter__(self) -> Iterator[list[Any]]:
        self._file.seek(0)
        for _ in range(self.size):
            yield self._cells(pickle.load(self._file))  # Only this object has written to the file.

    def _cells(self, row: dict[_Key, Any]) -> list[Any]:
        return [row.get(key) for key in self._keys]


def plain_table(results: Iterable[Result]) -> Table:
    keys = [("own", name) for name in RESULT_COLUMNS]
    return Table(({key: cell_of(each[key[1]]) for key in keys} for each in results), keys)


class JoinedTable(Table):
    """Each row has its input's columns, the fields of its result, and then its outcome, reason and cost.

    Args:
        rows: Each row of the input, with its result.
        taken: The names of columns that the caller is going to put in front.
        more: Further cells that are the same in every row, and go last.
    """

    def __init__(
        self,
        rows: Iterable[tuple[Any, Result]],
        taken: Sequence[str] = (),
        more: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(_joined(cells, result, more or {}) for cells, result in rows)
        inputs, fields = ([key for key in self._kinds if key[0] == part] for part in ("input", "output"))
        self._has_whole_outputs = len(fields) > MAX_FIELDS
        if self._has_whole_outputs or not fields:
            fields = [("output", None)]
            self._kinds[fields[0]] |= {"dict"} if self._has_whole_outputs else set()
        own: list[_Key] = [("own", name) for name in (*VERDICT_COLUMNS, *(more or ()))]
        self._keys = [*inputs, *fields, *own]
        used = {name.casefold() for name in (*taken, *(name or "" for _, name in inputs))}
        named = {key: key[1] or "" for key in inputs}
        named |= _free_names({key: key[1] or "" for key in own}, "papayya_", used)
        named |= _free_names({key: "output" if key[1] is None else key[1] for key in fields}, "output_", used)
        self.names = [named[key] for key in self._keys]

    def _cells(self, row: dict[_Key, Any]) -> list[Any]:
        if self._has_whole_outputs and ("output", None) not in row:
            row["output", None] = {
                name: cell for (part, name), cell in row.items() if part == "output"
            } or None
        return super()._cells(row)


def _joined(cells: Any, result: Result, more: Mapping[str, Any]) -> dict[_Key, Any]:
    given = fields_of(cells)
    row: dict[_Key, Any] = {
        ("input", n): c for n, c in ({"input": cell_of(cells)} if given is None else given).items()
    }
    if (fields := fields_of(result["output"])) is not None:
        row |= {("output", name): cell for name, cell in fields.items()}
    elif result["output"] is not None:
        row["output", None] = cell_of(result["output"])
    own = {name: cell_of(result[name]) for name in VERDICT_COLUMNS}
    own["reason"] = own["reason"] or (None if own["outcome"] else str(result["status"]))
    return row | {("own", name): cell for name, cell in (own | dict(more)).items()}


def _free_names(wanted: dict[_Key, str], prefix: str, used: set[str]) -> dict[_Key, str]:
    """Give each column the name that it wants or, if that is in use, that name with the prefix in front."""
    named: dict[_Key, str] = {}
    for key, name in sorted(wanted.items(), key=lambda pair: pair[1].casefold() in used):
        while name.casefold() in used:
            name = prefix + name
        used.add(name.casefold())
        named[key] = name
    return named
