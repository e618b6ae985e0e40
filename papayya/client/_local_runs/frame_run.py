"""`map_frame`: a run over the rows of a pandas or Polars frame."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict, TypeVar, Unpack

from papayya._input_files.frames import Frame, is_frame
from papayya._input_files.inputs import Inputs, columns_for
from papayya._input_files.source import ReadOptions
from papayya._result_files.frames import with_columns
from papayya._result_files.tables import JoinedTable
from papayya._statuses import RUN_FINISHED
from papayya._util.display_text import counted
from papayya._util.log import logger
from papayya._util.options import Concurrency, MustBe, check_options
from papayya.client._local_runs.local_run import new_run
from papayya.client._local_runs.map_and_iter import spec_for
from papayya.client._local_runs.table_run import TableRun
from papayya.client.operator_client import OperatorClient
from papayya.client.submission import Deadline

FrameT = TypeVar("FrameT")
_Name = Annotated[str | None, MustBe("a text")]


class FrameOptions(TypedDict, total=False):
    """The options of `map_frame`, whose docstring describes them."""

    columns: Annotated[Sequence[str] | None, MustBe("a list of the names of columns", min_length=1)]
    id_column: _Name
    tenant_column: _Name
    agent: str | None
    run_id: str | None
    reuse: _Name
    budget_usd: float | None
    concurrency: Concurrency
    batch: bool
    batch_deadline: Deadline


def map_frame(fn: Callable[..., Any], frame: FrameT, **options: Unpack[FrameOptions]) -> FrameT:
    """Run a function on each row of a pandas or Polars frame, and return the frame with the results added.

    The function's parameters are filled from the columns of the same names, as `papayya run` fills them
    from a file. Every row is checked before any is run. A row that fails does not stop the others.

    If the call is interrupted, making it again continues the run. Once it has returned, the same call
    starts a new run, unless it has a `run_id`.

    Args:
        fn: A sync or async function, an `@agent` function, or an `Agent` class.
        frame: It is not changed.
        columns: Give the function only these columns. By default an `Agent` is sent them all.
        id_column: The column with each row's key, or the name of a pandas index. The default is a column
            called `item_id` or `id`, or else the row's number.
        tenant_column: The column with each row's tenant.
        agent: The name to record the items under. It defaults to the agent's name, or else the function's.
        run_id: Start or continue the run with this id. Completed rows keep their results, and failed rows
            are tried again.
        reuse: The id of an earlier run. Each model request that is identical to one of its own gets that
            reply for nothing.
        budget_usd: The run's cap in dollars. Once it is reached, call again with a higher one.
        concurrency: How many rows run at once, 10 by default.
        batch: Send the model requests through the providers' batch APIs, which cost half and may take a day.
        batch_deadline: How long to wait for batches, as a `timedelta` or in seconds. The rest then goes live.

    Returns:
        A frame of the same kind, with the same rows. After its own columns come the fields of the results,
        or else `output`, and then `outcome`, `reason`, `cost_usd` and `run_id`.

    Raises:
        InputError: A row does not fit the function, or two rows have the same key. Nothing was run.
        WorkloadPaused: The run reached its cap, or a fence paused it.

    Example:
        labelled = papayya.map_frame(classify, reviews, columns=["text"], budget_usd=5)
    """
    check_options("map_frame", options, FrameOptions)
    if not callable(fn) or not is_frame(frame):
        given = f"a {type(fn).__name__} and a {type(frame).__name__}"
        raise TypeError(f"map_frame takes a function and then a pandas or Polars DataFrame, but got {given}.")
    agent, columns = spec_for(fn, options.get("agent")), options.get("columns")
    fields: dict[str, Any] = {name: options.get(name) for name in ("run_id", "budget_usd", "batch_deadline")}
    new = new_run(agent, batch=options.get("batch", False), **fields)
    taken = [str(name) for name in frame.columns]  # type: ignore[attr-defined]
    if not len(frame):  # type: ignore[arg-type]
        return with_columns(frame, JoinedTable([], taken, {"run_id": None}))  # type: ignore[no-any-return]
    reading = ReadOptions(
        id_column=options.get("id_column"),
        tenant_column=options.get("tenant_column"),
        columns=tuple(columns) if columns else None,
    )
    source = Frame(frame, columns_for(agent, reading), index_as=reading.id_column)
    inputs = Inputs(source, agent, reading, spelling="{}=".format)
    if agent.agent_class is not None and not columns:
        logger.warning("%s", inputs.describe_columns())
    client = OperatorClient()
    new = dataclasses.replace(new, source=_source_of(inputs))
    new = new.reusing([client.ids.run(reuse)] if (reuse := options.get("reuse")) else [])
    run = TableRun(agent, inputs, new, is_named=options.get("run_id") is not None)
    _run_to_end(run, options.get("concurrency", 10))
    table = JoinedTable((({}, result) for _, result in run.results()), taken, {"run_id": run.id})
    joined = with_columns(frame, table)
    if client.displays.run_summary(run.id).status in RUN_FINISHED:
        run.mark_delivered()
    return joined  # type: ignore[no-any-return]


def _run_to_end(run: TableRun, concurrency: int) -> None:
    if kept := run.choice.kept_results:
        message = (
            "Continuing run %s. It keeps %s, even if the code has changed. For a new run, pass a run_id."
        )
        logger.warning(message, run.id, counted(kept, "result"))
    for other in run.wait_for_other_callers():
        logger.warning("Run %s is being run by %s. Waiting for that, to do what it leaves.", run.id, other)
    run.match_rows()
    with run.progress.shown(run.size, run.outlook):
        errors = run.run(run.elements(), concurrency=min(concurrency, run.size), keep_going=True)
    if errors:
        raise errors[0]


def _source_of(inputs: Inputs) -> str:
    """A frame has no path, so its run is found again by its content."""
    digest = hashlib.blake2b(digest_size=16)
    for _, key, fingerprint, _ in inputs.identities():
        digest.update(ascii((key, fingerprint)).encode())
    return f"frame {digest.hexdigest()}"
