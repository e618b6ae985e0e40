"""Chooses the reader for a path."""

import dataclasses
from pathlib import Path

from papayya._input_files.columns import Columns
from papayya._input_files.delimited_file import DelimitedFile
from papayya._input_files.file_set import FileSet, is_pattern
from papayya._input_files.json_files import JsonArrayFile, JsonLinesFile
from papayya._input_files.parquet_file import ParquetFile
from papayya._input_files.source import ReadOptions, Source
from papayya._input_files.workbook import Workbook
from papayya._util import text_files
from papayya.errors import InputError

_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
SUFFIXES = (*_TEXT, *(f"{suffix}.gz" for suffix in _TEXT), *_WORKBOOKS, *_PARQUET)


def is_file_set(path: Path) -> bool:
    return path.is_dir() or is_pattern(path)


def open_source(path: Path, columns: Columns, options: ReadOptions) -> Source:
    """Open a file by its ending, or a folder or a pattern as a set of files. Raises `InputError`."""
    try:
        encoding = options.encoding and text_files.codec_name(options.encoding)
    except ValueError:
        raise InputError(
            f"There is no encoding {options.encoding!r}. Use a name like utf-8 or cp1252."
        ) from None
    name = path.name.lower()
    if options.sheet is not None and (is_file_set(path) or not name.endswith(_WORKBOOKS)):
        raise InputError(f"--sheet is for a workbook, and {path} is not one. Leave it out.")
    if is_file_set(path):
        return _file_set(path, columns, encoding)
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not name.endswith(SUFFIXES):
        raise InputError(
            f"Cannot tell the format of {path}. Save it as .csv, .tsv, .json, .jsonl, .xlsx or .parquet. "
            "The first four may be gzipped, as in rows.csv.gz."
        )
    if name.endswith(_WORKBOOKS):
        return Workbook(path, columns, options.sheet)
    if name.endswith(_PARQUET):
        return ParquetFile(path, columns)
    name = name.removesuffix(".gz")
    if name.endswith((".csv", ".tsv")):
        options = dataclasses.replace(options, encoding=encoding)
        return DelimitedFile(path, columns, options, is_tsv=name.endswith(".tsv"))
    return (JsonArrayFile if name.endswith(".json") else JsonLinesFile)(path, encoding)


def _file_set(path: Path, columns: Columns, encoding: str | None) -> FileSet:
    files = FileSet(path, columns, encoding)
    if files.has_only((".csv", ".tsv", ".jsonl", ".ndjson")):
        files.notices.append(f"Each file in {path} is one item. To run each row, join them into one file.")
    return files
