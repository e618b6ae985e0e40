"""`papayya worker` and `papayya dev`."""

import gc
import logging
import signal
import threading
import time
from typing import Annotated

import typer

from papayya import _runtime
from papayya._settings import Settings
from papayya._util.display_text import printable
from papayya.cli import app_loader, arguments
from papayya.cli.log_format import Format, FormatOption, start_logging
from papayya.durable.agent_spec import AgentSpec
from papayya.worker.connections import Connections
from papayya.worker.item_worker import DEFAULT_CONCURRENCY, ItemWorker

logger = logging.getLogger("papayya")

_APPS = "Python files or modules that define agents."
Concurrency = Annotated[int, typer.Option(min=1, help="How many items of each agent run at once.")]


def worker(
    apps: Annotated[list[str], typer.Argument(metavar="APP...", help=_APPS)],
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    metrics: arguments.Metrics = None,
    log_format: FormatOption = Format.TEXT,
) -> None:
    """Host submitted items until stopped.

    SIGTERM or Ctrl-C finishes the steps in flight and hands the items over. A second one stops at once.
    """
    _serve(app_loader.load_all(apps), concurrency, metrics, log_format)


def dev(
    apps: Annotated[list[str] | None, typer.Argument(metavar="[APP...]", help=_APPS)] = None,
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    metrics: arguments.Metrics = None,
    log_format: FormatOption = Format.TEXT,
) -> None:
    """Keep the embedded server, its Web UI and a worker up, and print their addresses."""
    _serve(app_loader.load_all(apps or []), concurrency, metrics, log_format)


def _serve(agents: list[AgentSpec], concurrency: int, metrics: str | None, log_format: Format) -> None:
    start_logging(log_format)
    _runtime.current().metrics_address = metrics
    stopping = threading.Event()

    def stop(number: int, frame: object) -> None:
        stopping.set()
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    project = Connections.of(Settings.load())
    host = project.run(project.host())
    item_worker = ItemWorker(host, project.background, agents, concurrency)
    project.run(item_worker.start())
    gc.freeze()  # Everything imported lives for good, and need not be walked at each full collection.
    lines = {
        "Temporal": project.address + (" (embedded)" if project.embedded else ""),
        "Web UI": project.ui_url(),
        "Ledger": host.workflows.ledger.location,
        "Task queue": project.settings.task_queue,
        "Metrics": metrics and f"http://{metrics}/metrics",
        "Agents": ", ".join(agent.name for agent in agents) or "none",
    }
    for name, value in lines.items():
        if value:
            print(printable(f"{name + ':':<12}{value}"))
    print("Ready. Press Ctrl-C to stop.", flush=True)

    # A signal handler may not set an event that this thread is waiting on.
    while not (stopping.is_set() or host.failure.done()):
        time.sleep(0.1)
    if stopping.is_set():
        logger.info("Stopping once the steps in flight are recorded. Interrupt again to stop now.")
        project.run(item_worker.stop())
    host.raise_if_failed()
