"""Runs a local run in the foreground, where Ctrl-C stops it without losing a step."""

import contextlib
import signal
import sys
from collections.abc import Iterable
from typing import Any

from papayya._util.threads import in_thread
from papayya.client._local_runs.element_ids import Element
from papayya.client._local_runs.local_run import LocalRun
from papayya.errors import CreditExhausted, RunCancelled, WorkloadPaused


def run_until_stopped(run: LocalRun, elements: Iterable[Element], concurrency: int) -> list[Any]:
    """Run the elements. Return a list with the first `SetupError` that one had, which is usually empty.

    The first SIGINT or SIGTERM lets the steps in flight finish. A second one ends the process at once.
    """

    def interrupt(number: int) -> None:
        print("Stopping once the steps in flight are recorded. Interrupt again to stop now.", file=sys.stderr)
        run.interrupt(keep_from_workers=number == signal.SIGINT)

    def on_signal(number: int, frame: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_DFL)
        in_thread(lambda: interrupt(number), name="papayya-stop")

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with contextlib.suppress(WorkloadPaused, CreditExhausted, RunCancelled):  # The summary shows these.
            return run.run(elements, concurrency=concurrency, keep_going=True)
        return []
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
