"""Reads the files of a folder, or those that match a pattern, each as one row."""

import base64
import glob
import hashlib
import mimetypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from papayya._input_files import source
from papayya._input_files.columns import Columns
from papayya._input_files.source import Row, Source
from papayya._util import text_files
from papayya.errors import InputError

NAME_COLUMN = "file"
_MAX_FILE_BYTES = source.MAX_ROW_CHARACTERS
_LITTER = re.compile(r"Thumbs\.db|desktop\.ini|~\$.*|__MACOSX|__pycache__|\..*", re.S)
"""Matches the names of hidden files, and of those that other programs leave behind."""


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?[]", str(path))) and not path.exists()


def root_of(path: Path) -> Path:
    """The folder itself, or the deepest folder that holds all that the pattern can match."""
    return next(each for each in (path, *path.parents) if not is_pattern(each))


class FileSet(Source):
    """Each row has the file's name as `file`, and whichever of its text, bytes and path the agent takes."""

    cell_types, unit = "json", "file"

    def __init__(self, path: Path, columns: Columns, encoding: str | None) -> None:
        super().__init__(str(path))
        self._root, self._encoding, self._is_for_chat = root_of(path), encoding, columns.is_for_agent_class
        pattern = str(path.relative_to(self._root)) if is_pattern(path) else "**"
        found = glob.iglob(pattern, root_dir=self._root, recursive=True)  # noqa: PTH207 - It skips dot files.
        names = (name for name in found if not any(map(_LITTER.fullmatch, name.split(os.sep))))  # noqa: PTH206
        self._names = sorted((name for name in names if (self._root / name).is_file()), key=_in_natural_order)
        if not self._names:
            raise InputError(f"There are no files in {path}. Check the path.")
        self._parts = _parts_for(columns)
        self._name_column = "id" if NAME_COLUMN in self._parts else NAME_COLUMN
        self.id_columns = (self._name_column,)

    def __iter__(self) -> Iterator[Row]:
        for number, name in enumerate(self._names):
            self.share_read = number / len(self._names)
            try:
                cells = self._cells(name)
            except OSError as error:
                raise InputError(f"Cannot read {self.place(name)}: {error.strerror}.") from None
            except ValueError as error:
                remedy = "Leave it out with a pattern such as '*.txt', or have the agent take `path`."
                raise InputError(f"Cannot read {self.place(name)}: {error}. {remedy}") from None
            yield Row(name, cells)

    def has_only(self, suffixes: tuple[str, ...]) -> bool:
        return all(name.lower().endswith(suffixes) for name in self._names)

    def place(self, position: int | str) -> str:
        return str(self._root / str(position))

    def _cells(self, name: str) -> dict[str, Any]:
        path, cells = self._root / name, {self._name_column: Path(name).as_posix()}
        if set(self._parts.values()) <= {"path"}:
            with path.open("rb") as file:  # With this cell, a file that has been edited is run again.
                cells["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
        elif path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES // 2**20} MiB, which is the limit")
        return cells | {column: self._part(path, part) for column, part in self._parts.items()}

    def _part(self, path: Path, part: str) -> Any:
        if part == "path":
            return str(path.resolve())
        data, kind = path.read_bytes(), mimetypes.guess_type(path)[0] or ""
        if part == "bytes":
            return data
        if self._is_for_chat and kind.startswith("image/"):
            address = f"data:{kind};base64,{base64.b64encode(data).decode()}"
            return [{"type": "image_url", "image_url": {"url": address}}]
        if kind == "application/pdf":
            return text_files.pdf_text(data)
        return text_files.decode(data, self._encoding, name=path) if data else ""


def _parts_for(columns: Columns) -> dict[str, str]:
    """Say what goes in each of the agent's columns: a file's `text`, its `bytes` or its `path`."""
    if columns.is_for_agent_class:
        return {"message": "text"}
    others = {name: column for name, column in columns.typed.items() if name != NAME_COLUMN}
    parts: dict[str, str] = {
        name: each.kind for name, each in columns.typed.items() if each.kind in ("path", "bytes")
    }
    parts |= {name: name for name in ("path", "text") if name in others and name not in parts}
    if not parts and others:
        name = next(iter(others))
        return {name: "path" if re.search("path|file_?name", name) else "text"}
    if not parts and columns.typed:  # The only parameter is `file`, and its name alone could not be opened.
        return {NAME_COLUMN: "path"}
    return parts if columns.typed else {"text": "text"}


def _in_natural_order(name: str) -> str:
    """A key by which `page2` comes before `page10`."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()) + f"\0{name}"
