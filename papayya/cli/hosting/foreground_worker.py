"""Runs a worker in the foreground until a signal stops it, for `papayya worker` and `papayya dev`."""

import signal
import threading
import time

from papayya import _runtime
from papayya._util.log import logger
from papayya.cli import app_loader
from papayya.cli.hosting import worker_memory
from papayya.cli.log_format import Format, start_logging
from papayya.cli.output.terminal import print_ready
from papayya.worker.connections import Connections
from papayya.worker.item_worker import ItemWorker


def run_worker(apps: list[str], concurrency: int, metrics: str | None, log_format: Format) -> None:
    agents = app_loader.load_all(apps)
    start_logging(log_format)
    _runtime.current().metrics_address = metrics
    stopping = threading.Event()

    def stop(number: int, frame: object) -> None:
        stopping.set()
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    connections = Connections.current()
    host = connections.run(connections.host(is_worker=True))
    item_worker = ItemWorker(host, connections.background, agents, concurrency)
    connections.run(item_worker.start())
    worker_memory.return_large_blocks()
    collector = worker_memory.Collector()
    facts = {
        "Temporal": connections.address + (" (embedded)" if connections.embedded else ""),
        "Web UI": connections.ui_url(),
        "Ledger": host.workflows.ledger.location,
        "Task queue": connections.settings.task_queue,
        "Metrics": metrics and f"http://{metrics}/metrics",
        "Agents": ", ".join(agent.name for agent in agents) or "none",
    }
    print_ready(facts)

    # This polls, because a signal handler could deadlock by setting an event that its own thread waits on.
    while not (stopping.is_set() or host.failure.done()):
        time.sleep(0.1)
        collector.collect_if_due()
    if stopping.is_set():
        logger.info("Stopping once the steps in flight are recorded. Interrupt again to stop now.")
        connections.run(item_worker.stop())
    host.raise_if_failed()
