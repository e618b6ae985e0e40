"""Sends a run's results as a file, or one whole value as text."""

import importlib.util
import re
import tempfile
from pathlib import Path
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import FileResponse, PlainTextResponse

from papayya._util import display_text
from papayya.client.ledger_values import ResultFilter
from papayya.dashboard.page_request import PageRequest
from papayya.dashboard.value_text import pretty
from papayya.errors import BadArgument, InputError, NotFound

_FORMATS = {
    "csv": ("CSV", "csv"),
    "xlsx": ("Excel", "xlsxwriter"),
    "parquet": ("Parquet", "pyarrow"),
    "jsonl": ("JSON Lines", "json"),
}
FORMATS = {ending: name for ending, (name, module) in _FORMATS.items() if importlib.util.find_spec(module)}
"""The name of each format that can be written with the libraries that are installed, by its ending."""


def filter_of(request: PageRequest) -> ResultFilter:
    return ResultFilter(request.get("show") or "all", request.get("reason"), request.get("tenant"))


async def results(request: PageRequest) -> FileResponse:
    """The results that pass the page's filter, joined to their rows, at `/results`."""
    if (ending := request.get("format") or "csv") not in FORMATS:
        raise BadArgument(f"The results can be downloaded as {', '.join(FORMATS.values())}.")
    folder = tempfile.TemporaryDirectory(prefix="papayya-results-")  # It is also removed if it is dropped.
    path = Path(folder.name, f"results.{ending}")
    try:
        run = await request.client.result_views.write(path, request["id"], filter_of(request))
    except InputError as error:
        raise BadArgument(str(error).replace(str(path), "the file")) from None
    stem = re.sub(r"[^\w-]+", "-", (run.name or run.agent).partition(".")[0]).strip("-")[:60]
    name = f"{stem or 'run'}-results.{ending}"
    return FileResponse(path, filename=name, background=BackgroundTask(folder.cleanup))


async def value(request: PageRequest) -> PlainTextResponse:
    """The value that the field `part` names, of the item or of one of its steps, at `/value`."""
    id, part = request["id"], request["part"]
    if (position := request.number("step")) is not None:
        steps = await request.client.item_views.steps(id, position - 1, 1)
        parts = {name: getattr(step, name) for step in steps for name in ("input", "output", "conversation")}
    else:
        record: Any = await request.client.items.get(id)
        parts = {name: record[name] for name in ("input", "output", "traceback")}
        parts |= {f"call {each['call_id']}": each["arguments"] for each in record["interruptions"]}
    if part not in parts:
        raise NotFound(f"Item {id!r} has no such value.")
    return PlainTextResponse(display_text.readable(pretty(parts[part])))
