"""What every reader of inputs gives, and the limits that they all share."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from papayya.errors import InputError

MAX_ROWS = 10_000_000
MAX_BYTES = 8 * 2**30
"""The most that a file may hold, once it is decompressed."""
MAX_ROW_CHARACTERS = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a user can say about a file and its columns. Each is a command-line option of the same name."""

    id_column: str | None = None
    tenant_column: str | None = None
    columns: tuple[str, ...] | None = None
    sheet: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    decimal: str | None = None
    dates: str | None = None


class Row(NamedTuple):
    """One row of a table, or one value of a JSON file."""

    position: int | str
    """Where the row is, such as the number of its line."""
    cells: Any
    """The row as the file has it. For a table, that is a dict with the file's own names."""


class Source(abc.ABC):
    """The rows of a file, a folder or a frame, which are read once. Any problem raises `InputError`."""

    cell_types: Literal["text", "json", "native", "displayed"] = "text"
    """`native` cells have types that JSON lacks. `displayed` cells have too, but stand for what is shown."""
    delimiter: str | None = None
    id_columns: tuple[str, ...] = ("item_id", "id")
    """The columns that hold each row's key, unless the user names another."""
    part: str | None = None
    """Which of the file's tables is read, if it has several."""
    unit = "line"
    """What a row's position counts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.notices: list[str] = []
        """Messages about what was guessed, so that the user can correct a wrong guess."""
        self.share_read = 0.0
        """How much has been read so far, from 0 to 1."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def place(self, position: int | str) -> str:
        """Name a row for a message, as in `rows.csv, line 7`."""
        return f"{self.name}, {self.unit} {position}"


def too_many_rows(name: object) -> InputError:
    return InputError(f"{name} has more than {MAX_ROWS:,} rows, which is the limit. Split it.")


def too_large(name: object, limit: int) -> InputError:
    return InputError(
        f"{name} holds more than {limit / 2**30:g} GiB of data, uncompressed, which is the limit. Split it."
    )


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: a row is limited to {MAX_ROW_CHARACTERS // 2**20} Mi characters. "
        "Put large content in a file of its own, and its path in the row."
    )
