"""`papayya worker`."""

from typing import Annotated

from typer import Argument

from papayya.cli.arguments import APPS_HELP, Concurrency, Metrics
from papayya.cli.hosting.foreground_worker import run_worker
from papayya.cli.log_format import FormatOption
from papayya.worker.item_worker import DEFAULT_CONCURRENCY


def command(
    apps: Annotated[list[str], Argument(metavar="APP...", help=APPS_HELP)],
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    metrics: Metrics = None,
    log_format: FormatOption = "text",
) -> None:
    """Host submitted items until stopped.

    SIGTERM or Ctrl-C finishes the steps in flight and hands the items over. A second one stops at once.
    """
    run_worker(apps, concurrency, metrics, log_format)
