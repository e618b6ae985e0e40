"""Writes a table as a Parquet file. A column whose cells share no type is written as text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from papayya._result_files.cells import are_uniform, survives, text_of
from papayya._result_files.tables import Table
from papayya._util.extras import require_extra

_BATCH_ROWS, _BATCH_CHARACTERS = 5000, 8 * 2**20


def check(name: object) -> None:
    require_extra("pyarrow", "parquet", f"Writing {name}")


def write(path: Path, table: Table) -> None:
    import pyarrow as arrow
    import pyarrow.parquet

    types = _types_of(arrow, table)
    schema = arrow.schema(
        zip(map(text_of, table.names), (each or arrow.string() for each in types), strict=True)
    )
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for columns in _batches(table):
            cells = (
                column if kind else [None if cell is None else text_of(cell) for cell in column]
                for column, kind in zip(columns, types, strict=True)
            )
            writer.write_batch(arrow.record_batch([*map(arrow.array, cells, schema.types)], schema=schema))


def _types_of(arrow: Any, table: Table) -> list[Any]:
    """Each column's type, or `None` if it is to be text."""
    typed = (are_uniform(kinds) and bool(kinds - {"NoneType", "str"}) for kinds in table.kinds)
    types = [arrow.null() if is_typed else None for is_typed in typed]
    for columns in _batches(table) if any(types) else ():
        for number, column in enumerate(columns):
            types[number] = types[number] and _widened(arrow, types[number], column)
    types = [None if "struct<>" in str(each) else each for each in types]  # Parquet has no empty structs.
    nested = [
        number for number, kinds in enumerate(table.kinds) if kinds & {"list", "dict"} and types[number]
    ]
    for columns in _batches(table) if nested else ():
        for number in nested:
            types[number] = (
                types[number] if types[number] and _holds(arrow, types[number], columns[number]) else None
            )
    for number, name in enumerate(table.names):
        if name.endswith("cost_usd") and table.kinds[number] <= {"NoneType"}:
            types[number] = arrow.float64()
    return types


def _holds(arrow: Any, kind: Any, column: tuple[Any, ...]) -> bool:
    try:
        return survives(list(column), arrow.array(column, kind).to_pylist())
    except (arrow.ArrowException, OverflowError, ValueError, TypeError):
        return False


def _widened(arrow: Any, kind: Any, column: tuple[Any, ...]) -> Any:
    try:
        schemas = [arrow.schema({"cell": each}) for each in (kind, arrow.array(column).type)]
        return arrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (arrow.ArrowException, OverflowError, ValueError, TypeError):
        return None


def _batches(table: Table) -> Iterator[list[tuple[Any, ...]]]:
    """Yield the table's columns, some rows at a time."""
    rows, size = [], 0
    for number, row in enumerate(table, 1):
        rows.append(row)
        size += sum(
            len(cell) * (1 if isinstance(cell, str) else 32) for cell in row if isinstance(cell, str | list)
        )
        if len(rows) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS or number == table.size:
            yield list(zip(*rows, strict=True))
            rows, size = [], 0
