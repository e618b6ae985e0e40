"""Reads a command's inputs, and checks them against their agent before anything runs."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from papayya._input_files import formats
from papayya._input_files.file_set import root_of
from papayya._input_files.inputs import Inputs, check_value, columns_for
from papayya._input_files.source import ReadOptions
from papayya._result_files import result_file
from papayya._serialization import values
from papayya.cli.output.task_progress import TaskProgress
from papayya.cli.output.terminal import say
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import EncodingError, InputError

FILE_HELP = (
    "Inputs, one a row: .csv, .tsv, .json or .jsonl (which may be .gz), .xlsx or .parquet. "
    "Or a folder, or a quoted pattern, in which each file is one."
)
IdColumn = Annotated[str | None, Option(help="Each row's key. Default: item_id or id.")]
TenantColumn = Annotated[str | None, Option(help="Each row's tenant.")]
ColumnNames = Annotated[list[str] | None, Option(metavar="A,B", help="Give the agent only these columns.")]
Sheet = Annotated[str | None, Option(help="The name of the workbook's sheet to read.")]
_QUOTED_HELP = "Whether quotation marks enclose cells, if the file does not show it."
Quoted = Annotated[bool | None, Option("--quoted/--no-quoted", help=_QUOTED_HELP, show_default=False)]
Decimal = Annotated[Literal[".", ","] | None, Option(help="The decimal mark, if the file does not show it.")]
_DATES_HELP = "The order of day and month, if the file does not show it."
Dates = Annotated[Literal["dmy", "mdy"] | None, Option(help=_DATES_HELP)]


def parse(agent: AgentSpec, text: str | None, missing: str = "an INPUT, or --file") -> Any:
    """Read one input. It is JSON if it parses as JSON and the agent accepts that, and otherwise text."""
    if text is None:
        if not _fits(agent, None):
            raise BadParameter(f"agent {agent.name!r} needs {missing}")
        return None
    if text.lower().endswith(formats.SUFFIXES) and os.access(text, os.R_OK):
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
        values.write(check_value(agent, value), "The input")
    except (InputError, EncodingError) as error:
        raise InputError(f"INPUT: {error} Nothing was run.") from None
    return value


def _fits(agent: AgentSpec, input: Any) -> bool:
    try:
        agent.arguments(input, "input")
    except InputError:
        return False
    return True


def column_names(given: list[str] | None) -> tuple[str, ...] | None:
    """The names in each `--columns`. A column with a comma in its name matches without the comma."""
    names = tuple(
        dict.fromkeys(name.strip() for each in given or () for name in each.split(",") if name.strip())
    )
    if given and not names:
        raise BadParameter("--columns takes the names of columns, as in --columns title,text")
    return names or None


def read_file(path: Path, agent: AgentSpec | None, options: ReadOptions, limit: int | None = None) -> Inputs:
    """Check a file's rows, with progress shown. Then say what was guessed, and which columns are used."""
    with TaskProgress(f"Checking {path}") as progress:
        source = formats.open_source(path, columns_for(agent, options), options)
        inputs = Inputs(source, agent, options, limit=limit, progress=progress.update)
    for notice in filter(None, [*source.notices, inputs.describe_columns()]):
        say(notice, stderr=True, limit=2000)
    return inputs


def check_out(out: Path, file: Path | None) -> None:
    """Refuse an `--out` that cannot be written, or that would replace or join the input."""
    result_file.check_writable(out, file)
    if file is None or not formats.is_file_set(file):
        return
    if out.resolve().is_relative_to(root_of(file).resolve()) and (file.is_dir() or out.match(file.name)):
        raise InputError(f"--out would put {out} among the input files. Choose another folder.")
