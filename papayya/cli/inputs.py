"""Checks the inputs of `papayya run` against its agent, before anything runs."""

import json
import os
import sys
from typing import Any

import typer

from papayya.cli.files import READERS, Row
from papayya.durable import values
from papayya.durable.agents import AgentSpec
from papayya.durable.drive import check_id
from papayya.errors import EncodingError, InputError

_ID_COLUMNS = ("item_id", "id")


def parse(agent: AgentSpec, text: str | None) -> Any:
    """JSON if it reads as JSON and the agent takes that; otherwise the text itself."""
    if text is None:
        if not _fits(agent, None):
            raise typer.BadParameter(f"agent {agent.name!r} needs an INPUT, or --file")
        return None
    if text.lower().endswith(tuple(READERS)) and os.access(text, os.R_OK):
        raise typer.BadParameter(
            f"to run each row of {text}, put --file before it; to pass its name, quote it as JSON"
        )
    text = sys.stdin.read() if text == "-" else text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")) and not _fits(agent, text):
            raise InputError(
                f"INPUT is not valid JSON ({error}). Correct it, and check its quoting."
            ) from None
        return text
    return text if not _fits(agent, value) and _fits(agent, text) else value


def _fits(agent: AgentSpec, input: Any) -> bool:
    try:
        agent.arguments(input, "input")
    except InputError:
        return False
    return True


def default_id_column(rows: list[Row]) -> str | None:
    everywhere = (
        c for c in _ID_COLUMNS if all(isinstance(row.value, dict) and c in row.value for row in rows)
    )
    return next(everywhere, None)


def check_rows(
    agent: AgentSpec, rows: list[Row], id_column: str | None, tenant_column: str | None
) -> list[tuple[str | None, str | None]]:
    """Each row's key and tenant. Raises for the first bad row, before anything has run."""
    keys, problems = [], []
    places: dict[str | None, str] = {}
    for row in rows:
        try:
            values.dumps(row.value, "The input")
            agent.arguments(row.value, "input")
            key, tenant = _cell(row, id_column, "--id-column"), _cell(row, tenant_column, "--tenant-column")
            if key is not None and places.setdefault(key, row.place) != row.place:
                raise InputError(f"The {id_column} {key!r} is also at {places[key]}. Give each row its own.")
            keys.append((key, tenant))
        except (ValueError, EncodingError) as error:
            problems.append(f"{row.place}: {error}")
    if problems:
        more = f" {len(problems) - 1} more rows have problems." if len(problems) > 1 else ""
        raise InputError(f"{problems[0]}{more} Nothing was run.")
    return keys


def _cell(row: Row, column: str | None, option: str) -> str | None:
    if column is None:
        return None
    if not isinstance(row.value, dict) or column not in row.value:
        known = f" Its columns are {', '.join(row.value)}." if isinstance(row.value, dict) else ""
        raise InputError(f"There is no column {column!r} for {option}.{known}")
    text = "" if row.value[column] is None else str(row.value[column]).strip()
    check_id(f"Column {column!r}", text)
    return text
