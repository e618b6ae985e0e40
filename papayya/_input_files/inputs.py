"""Checks the rows of a source against their agent, and keeps them for as long as they are being run."""

import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from papayya._input_files import source as limits
from papayya._input_files.cells import Cells
from papayya._input_files.columns import Columns, find_name
from papayya._input_files.native_values import as_text
from papayya._input_files.source import ReadOptions, Source
from papayya._serialization import digests, values
from papayya._util.message_key import is_message_key
from papayya._util.scratch import Scratch
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item_creation import check_id
from papayya.errors import EncodingError, InputError

_REPEATS_NAMED, _NAMES_KEPT = 10, 1000
_LEARNT_ROWS = 10_000
"""How many rows are read at least, so that they show how the file writes its numbers and dates."""
_SCHEMA = """
    CREATE TABLE rows (number INTEGER PRIMARY KEY, row);
    CREATE TABLE identities (number INTEGER PRIMARY KEY, key, fingerprint);
"""

Progress = Callable[[float, int], None]
"""It is told how much of the work is done, from 0 to 1, and how many rows have been read."""


@dataclass(frozen=True)
class InputRow:
    """One input, with the key and the tenant that its row gives it."""

    value: Any
    key: str | None = None
    tenant: str | None = None
    cells: Any = None
    """The whole row as its source has it, with any columns that the agent is not given."""


class _Layout(NamedTuple):
    """What to do with the cells of every row that has the same names."""

    given: list[tuple[str, str]]
    """The source's name and the agent's name of each cell that goes in the input."""
    key: str | None
    tenant: str | None


def columns_for(agent: AgentSpec | None, options: ReadOptions) -> Columns:
    ids = [options.id_column] if options.id_column else Source.id_columns
    return Columns(agent, [*ids, options.tenant_column, *(options.columns or ())])


def check_value(agent: AgentSpec | None, value: Any) -> Any:
    """Return an input's encoded form. Raises `InputError` or `EncodingError` if it cannot be run."""
    tree = values.encode(value, "The input")
    if agent is not None:
        agent.arguments(value, "input")
    return tree


class Inputs:
    """The rows of a source. Making one checks every row, and raises `InputError` if any is bad.

    The source is read once, into a temporary file, so it may be changed while its rows are being run.

    Args:
        source: Where the rows come from.
        agent: Without one, a row is not checked against any parameters.
        options: Which columns to use, and how to read their cells.
        limit: Take only this many rows, from the start.
        progress: It is called every so often.
        spelling: Gives the name under which the user knows an option, for messages.
    """

    def __init__(
        self,
        source: Source,
        agent: AgentSpec | None,
        options: ReadOptions,
        *,
        limit: int | None = None,
        progress: Progress = lambda share, rows: None,
        spelling: Callable[[str], str] = lambda name: f"--{name.replace('_', '-')}",
    ) -> None:
        self.source, self._agent, self._options = source, agent, options
        self._progress, self._spelling = progress, spelling
        self._columns, self._store = columns_for(agent, options), Scratch(_SCHEMA)
        delimiter = source.delimiter
        self._cells = Cells(
            self._columns.typed, decimal=options.decimal, dates=options.dates, delimiter=delimiter
        )
        self._names_for = functools.lru_cache(maxsize=_NAMES_KEPT)(self._columns.names_for)
        self._layout_for = functools.lru_cache(maxsize=_NAMES_KEPT)(self._work_out_layout)
        self.count = 0
        self.names: dict[str, None] = {}
        """The source's columns, in order."""
        self._id_columns, self._digest = list(source.id_columns), hashlib.blake2b(digest_size=16)
        self._store.execute_many("INSERT INTO rows VALUES (?, ?)", self._read_all(limit))
        if not self.count:
            remedy = "A table needs a line of column names, then a line for each item."
            raise InputError(f"{source.name} has no rows. {remedy}")
        self.count = min(self.count, limit or self.count)
        self.id_column = options.id_column or next(iter(self._id_columns), None)
        self._store.execute_many("INSERT INTO identities VALUES (?, ?, ?)", self._check_all())
        self._refuse_repeated_keys()

    def __iter__(self) -> Iterator[InputRow]:
        return (self._input_for(cells) for _, _, cells in self._stored())

    def row(self, number: int) -> InputRow:
        """The row at this place among the rows, counting from 1."""
        return self._input_for(self._load(number)[1])

    def identities(self) -> Iterator[tuple[int, str | None, str, int]]:
        """Yield each row's number, key and fingerprint, and how many rows so far have had both of those."""
        alike = "1" if self.id_column else "row_number() OVER (PARTITION BY fingerprint ORDER BY number)"
        query = f"SELECT number, key, fingerprint, {alike} FROM identities ORDER BY number"
        for page in self._store.pages(query):
            for number, key, fingerprint, repeat in page:
                yield number, key and key.decode(errors="surrogatepass"), fingerprint, repeat

    @property
    def digest(self) -> str:
        """A digest of all that was read."""
        return self._digest.hexdigest()

    def place(self, number: int) -> str:
        return self.source.place(self._load(number)[0])

    def describe_columns(self) -> str | None:
        """A sentence on which columns the agent is given, or `None` if the rows have no columns."""
        if not self.names or self._agent is None or self.source.unit == "file":
            return None
        given, used = self._layout_for(tuple(self.names)).given, self._used_names()
        seen = [own for own, name in given if name in used]
        others = [name for name in self.names if name not in seen]
        who = "The model sees" if self._columns.is_for_agent_class else f"{self._agent.name} is given"
        if not others and len(seen) > 1:
            return (
                f"{who} every column: {', '.join(seen)}. To keep any back, use {self._spelling('columns')}."
            )
        rest = f" but not {', '.join(others)}" if others else ""
        return (
            f"{who} the column{'s' * (len(seen) != 1)} {', '.join(seen) or '(none)'}{',' * bool(rest)}{rest}."
        )

    def used_part(self, value: Any) -> Any:
        """The part of an input that the agent uses. If that is one cell, it is given alone."""
        if not isinstance(value, dict):
            return value
        used = {name: value[name] for name in self._used_names() if name in value} or value
        return next(iter(used.values())) if len(used) == 1 else used

    def _used_names(self) -> list[str]:
        """The agent's names for the columns that it takes. An `Agent`'s model sees `message`, or all."""
        names = [name for _, name in self._layout_for(tuple(self.names)).given]
        if self._columns.is_for_agent_class:
            return [name for name in names if is_message_key(name)] or names
        return [name for name in names if name in self._columns.typed or self._columns.takes_any]

    def _read_all(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        size, last_names = 0, None
        for position, cells in itertools.islice(self.source, limit and max(limit, _LEARNT_ROWS)):
            names = tuple(cells) if isinstance(cells, dict) else ()
            if names != last_names:
                self._id_columns = [each for each in self._id_columns if find_name(each, names)]
                self.names |= dict.fromkeys(names[: max(_NAMES_KEPT - len(self.names), 0)])
                last_names = names
            if names and self._cells.is_needed:
                self._cells.learn(dict(zip(self._names_for(names), cells.values(), strict=True)))
            stored = self._pack(position, cells)
            self.count, size = self.count + 1, size + len(stored)
            if self.count > limits.MAX_ROWS:
                raise limits.too_many_rows(self.source.name)
            if size > 2 * limits.MAX_BYTES:  # A stored row is larger than its line, since it has the names.
                raise limits.too_large(self.source.name, limits.MAX_BYTES)
            if not self.count % 200:
                self._progress(self.source.share_read / 2, self.count)
            self._digest.update(stored)
            yield self.count, stored

    def _pack(self, position: int | str, cells: Any) -> bytes:
        try:
            stored = pickle.dumps((position, cells))
        except (pickle.PicklingError, TypeError, AttributeError):  # A frame may hold any object.
            stored = pickle.dumps((position, {name: _stored_or_mark(cell) for name, cell in cells.items()}))
        except RecursionError:
            problem = f"a row may be nested {values.MAX_DEPTH} deep at most. Flatten it."
            raise InputError(f"{self.source.place(position)}: {problem}") from None
        if len(stored) > values.MAX_BYTES - 2**20:
            raise limits.too_long(self.source.place(position))
        return stored

    def _stored(self) -> Iterator[tuple[int, int | str, Any]]:
        for number in range(1, self.count + 1):
            yield number, *self._load(number)

    def _load(self, number: int) -> tuple[int | str, Any]:
        [(stored,)] = self._store.execute("SELECT row FROM rows WHERE number = ?", number)
        position, cells = pickle.loads(stored)  # Only this object has written to the file.
        return position, cells

    def _check_all(self) -> Iterator[tuple[int, bytes | None, str]]:
        first_problem, problems = "", 0
        for number, position, cells in self._stored():
            try:
                row = self._input_for(cells)
                fingerprint = digests.fingerprint(check_value(self._agent, row.value))
            except (ValueError, EncodingError) as error:
                first_problem, problems = (
                    first_problem or f"{self.source.place(position)}: {error}",
                    problems + 1,
                )
                continue
            if not number % 200:
                self._progress((1 + number / self.count) / 2, self.count)
            yield number, None if row.key is None else row.key.encode(errors="surrogatepass"), fingerprint
        if problems:
            more = f" {problems - 1:,} more {'row has' if problems == 2 else 'rows have'} problems."
            raise InputError(f"{first_problem}{more if problems > 1 else ''} Nothing was run.")

    def _refuse_repeated_keys(self) -> None:
        if self.id_column is None:
            return
        repeats = """
            SELECT min(number), count(*) OVER () FROM identities GROUP BY key HAVING count(*) > 1
            ORDER BY min(number) LIMIT ?
        """
        if not (found := self._store.execute(repeats, _REPEATS_NAMED + 1)):
            return
        same = (
            "SELECT number FROM identities WHERE key = (SELECT key FROM identities WHERE number = ?) LIMIT 2"
        )
        first, second = (self.place(n) for (n,) in self._store.execute(same, found[0][0]))
        key, *others = (repr(self.row(number).key) for number, _ in found)
        beyond = f" and {found[0][1] - len(found):,} more" * (found[0][1] > len(found))
        raise InputError(
            f"{second}: The {self.id_column} {key} is also at {first}. "
            + (f"Also repeated: {', '.join(others)}{beyond}. " if others else "")
            + f"Give each row its own, or choose another {self._spelling('id_column')}. Nothing was run."
        )

    def _input_for(self, cells: Any) -> InputRow:
        layout = self._layout_for(tuple(cells) if isinstance(cells, dict) else ())
        if not isinstance(cells, dict):
            return InputRow(cells, cells=cells)
        value = self._cells.rewrite({name: cells[own] for own, name in layout.given})
        if self.source.cell_types in ("native", "displayed"):
            value = {name: self._as_declared(name, cell) for name, cell in value.items()}
        key, tenant = (self._label(cells, column) for column in (layout.key, layout.tenant))
        if layout.key is not None and key is None:
            check_id(f"Column {layout.key!r}", "")
        return InputRow(value, key, tenant, cells)

    def _as_declared(self, name: str, cell: Any) -> Any:
        """A cell that has a type of its own, in the form that a CSV file would give the agent."""
        if self.source.cell_types == "displayed":
            return as_text(cell)
        column = self._columns.typed.get(name)
        if column is None or column.kind in ("other", "bytes") or (cell is None and column.is_nullable):
            return cell
        return as_text(cell) if cell is None or column.kind in ("string", "choice") else cell

    def _label(self, cells: dict[str, Any], column: str | None) -> str | None:
        if column is None or (cell := cells[column]) is None:
            return None
        if text := str(cell if self.source.cell_types == "json" else as_text(cell)).strip():
            check_id(f"Column {column!r}", text)
        return text or None

    def _work_out_layout(self, names: tuple[str, ...]) -> _Layout:
        def find(column: str, option: str) -> str:
            if (found := find_name(column, names)) is None:
                known = f" Its columns are {', '.join(names)}." if names else ""
                raise InputError(f"There is no column {column!r} for {self._spelling(option)}.{known}")
            return found

        options = self._options
        chosen = (
            names if options.columns is None else tuple(find(each, "columns") for each in options.columns)
        )
        return _Layout(
            list(zip(chosen, self._names_for(chosen), strict=True)),
            find(self.id_column, "id_column") if self.id_column else None,
            find(options.tenant_column, "tenant_column") if options.tenant_column else None,
        )


class LiveObject:
    """Takes the place of a cell that cannot be stored. It is refused if it is part of an input."""


def _stored_or_mark(cell: Any) -> Any:
    try:
        pickle.dumps(cell)
    except (pickle.PicklingError, TypeError, AttributeError):
        return LiveObject()
    return cell
