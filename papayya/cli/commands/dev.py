"""`papayya dev`."""

from typing import Annotated

from typer import Argument

from papayya.cli.arguments import APPS_HELP, Concurrency, Metrics
from papayya.cli.hosting.foreground_worker import run_worker
from papayya.cli.log_format import FormatOption
from papayya.worker.item_worker import DEFAULT_CONCURRENCY


def command(
    apps: Annotated[list[str] | None, Argument(metavar="[APP...]", help=APPS_HELP)] = None,
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    metrics: Metrics = None,
    log_format: FormatOption = "text",
) -> None:
    """Keep the embedded server, its Web UI and a worker up, and print their addresses."""
    run_worker(apps or [], concurrency, metrics, log_format)
