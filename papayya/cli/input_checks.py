"""Reads a command's inputs, and checks them against their agent before anything runs."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from papayya._input_files.cells import Cells
from papayya._input_files.columns import Columns
from papayya._input_files.headers import plain_name
from papayya._input_files.input_file import SUFFIXES, InputFile, Row
from papayya._serialization import values
from papayya.cli.output.terminal import say
from papayya.client._local_runs.command_run import InputRow
from papayya.durable.agent_spec import AgentSpec
from papayya.durable.item_creation import check_id
from papayya.errors import EncodingError, InputError

_ID_COLUMNS = ("item_id", "id")
_REPEATS_NAMED = 10

FILE_HELP = "Inputs, one a row: .csv, .tsv, .json or .jsonl."
IdColumn = Annotated[str | None, Option(help="Each row's key. Default: item_id or id.")]
TenantColumn = Annotated[str | None, Option(help="Each row's tenant.")]
Decimal = Annotated[Literal[".", ","] | None, Option(help="The decimal mark, if the file does not show it.")]
_DATES_HELP = "The order of day and month, if the file does not show it."
Dates = Annotated[Literal["dmy", "mdy"] | None, Option(help=_DATES_HELP)]


def parse(agent: AgentSpec, text: str | None, missing: str = "an INPUT, or --file") -> InputRow:
    """Read one input. It is JSON if it parses as JSON and the agent accepts that, and otherwise text."""
    if text is None:
        if not _fits(agent, None):
            raise BadParameter(f"agent {agent.name!r} needs {missing}")
        return InputRow(None)
    if text.lower().endswith(SUFFIXES) and os.access(text, os.R_OK):
        remedy = f"to run each row of {text}, put --file before it; to pass its name, quote it as JSON"
        raise BadParameter(remedy)
    text = sys.stdin.read() if text == "-" else text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")) and not _fits(agent, text):
            message = f"INPUT is not valid JSON ({error}). Correct it, and check its quoting."
            raise InputError(message) from None
        value = text
    value = text if not _fits(agent, value) and _fits(agent, text) else value
    try:
        _check(agent, value)
    except (InputError, EncodingError) as error:
        raise InputError(f"INPUT: {error} Nothing was run.") from None
    return InputRow(value)


def _fits(agent: AgentSpec, input: Any) -> bool:
    try:
        agent.arguments(input, "input")
    except InputError:
        return False
    return True


def _check(agent: AgentSpec | None, value: Any) -> None:
    values.dumps(value, "The input")
    if agent is not None:
        agent.arguments(value, "input")


class Inputs:
    """The rows of a file. Making one checks every row, and raises `InputError` if any is bad.

    Without an agent, a row is not checked against any parameters. Each iteration reads the file again.
    """

    def __init__(
        self,
        path: Path,
        agent: AgentSpec | None,
        id_column: str | None,
        tenant_column: str | None,
        encoding: str | None,
        decimal: str | None,
        dates: str | None,
    ) -> None:
        columns = Columns(agent, [*([id_column] if id_column else _ID_COLUMNS), tenant_column])
        self._agent, self._id_column, self._tenant_column = agent, id_column, tenant_column
        self._file = InputFile(path, columns, encoding)
        self._cells = Cells(columns.typed, decimal=decimal, dates=dates, delimiter=self._file.delimiter)
        self.count, everywhere = 0, list(_ID_COLUMNS)
        for row in self._file:
            self.count += 1
            self._cells.learn(row.value)
            everywhere = [column for column in everywhere if _find(row, column) is not None]
        if not self.count:
            remedy = "A table needs a line of column names, then a line for each item."
            raise InputError(f"{path} has no rows. {remedy}")
        self._id_column = id_column or next(iter(everywhere), None)
        self._check_all()
        for notice in self._file.notices:
            say(notice, stderr=True)

    def __iter__(self) -> Iterator[InputRow]:
        return map(self._read, self._file)

    def _read(self, row: Row) -> InputRow:
        key = _cell(row, self._id_column, "--id-column")
        tenant = _cell(row, self._tenant_column, "--tenant-column")
        return InputRow(self._cells.rewrite(row.value), key, tenant)

    def _check_all(self) -> None:
        first_problem, problems = "", 0
        seen: set[str] = set()
        repeated: dict[str, None] = {}
        for row in self._file:
            try:
                input = self._read(row)
                _check(self._agent, input.value)
            except (ValueError, EncodingError) as error:
                first_problem, problems = first_problem or f"{row.place}: {error}", problems + 1
                continue
            if input.key in seen:
                repeated[input.key] = None
            elif input.key is not None:
                seen.add(input.key)
        if problems:
            more = f" {problems - 1:,} more {'row has' if problems == 2 else 'rows have'} problems."
            raise InputError(f"{first_problem}{more if problems > 1 else ''} Nothing was run.")
        if repeated:
            raise self._repeats([*repeated])

    def _repeats(self, keys: list[str]) -> InputError:
        places = (row.place for row in self._file if self._read(row).key == keys[0])
        first, second = next(places), next(places)
        named = ", ".join(map(repr, keys[1 : _REPEATS_NAMED + 1]))
        beyond = f" and {len(keys) - 1 - _REPEATS_NAMED:,} more" * (len(keys) - 1 > _REPEATS_NAMED)
        return InputError(
            f"{second}: The {self._id_column} {keys[0]!r} is also at {first}. "
            + (f"Also repeated: {named}{beyond}. " if named else "")
            + "Give each row its own, or choose another --id-column. Nothing was run."
        )


def _find(row: Row, column: str) -> str | None:
    """Return the row's own spelling of a column's name, if it has that column."""
    if not isinstance(row.value, dict):
        return None
    if column in row.value:
        return column
    return next((name for name in row.value if plain_name(name) == plain_name(column)), None)


def _cell(row: Row, column: str | None, option: str) -> str | None:
    if column is None:
        return None
    if (name := _find(row, column)) is None:
        known = f" Its columns are {', '.join(row.value)}." if isinstance(row.value, dict) else ""
        raise InputError(f"There is no column {column!r} for {option}.{known}")
    text = "" if row.value[name] is None else str(row.value[name]).strip()
    if text or option == "--id-column":
        check_id(f"Column {column!r}", text)
    return text or None
