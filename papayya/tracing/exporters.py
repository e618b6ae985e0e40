"""The exporters that receive a run's trace."""

import asyncio
import functools
import inspect
import sys
from typing import Protocol

from papayya._ledger.open_databases import Database
from papayya._redaction.policy import Policy
from papayya._util.log import logger
from papayya._util.threads import in_thread
from papayya.tracing import trace_store
from papayya.tracing.spans import Trace

EXPORT_SECONDS = 30


class TraceExporter(Protocol):
    """The interface of a destination for traces. Pass one to `observe(exporter=...)`."""

    def export(self, trace: Trace) -> None:
        """Receive a trace, after redaction. This is called on a thread, and is waited for up to 30 seconds.

        An exception is logged, and does not affect the run. A run that pauses is exported then, and again in
        full when it next pauses or ends.
        """


class ConsoleExporter:
    """A `TraceExporter` that prints each trace as a tree."""

    def export(self, trace: Trace) -> None:
        """Print the trace to standard output."""
        sys.stdout.write(f"{trace}\n")


class DatabaseExporter:
    """The default `TraceExporter`. It saves traces in the configured database, for `db.traces()` to read."""

    def export(self, trace: Trace) -> None:
        """Save the trace, in place of any with the same id. This blocks until it is written."""
        Database().opening().result().write(trace_store.save, trace_store.row_for(trace)).result()


async def export(trace: Trace, rules: Policy, *, by_default: bool) -> None:
    """Give the trace to the policy's exporters, and log their failures.

    If the policy names none, the trace is saved in the database, but only if `by_default` is true.
    """
    for exporter in rules.exporter if rules.exporter is not None else [DatabaseExporter()] * by_default:
        try:
            async with asyncio.timeout(EXPORT_SECONDS):
                if type(exporter) is DatabaseExporter:  # It needs no thread.
                    await trace_store.traces().save(trace)
                    continue
                exporting = in_thread(functools.partial(exporter.export, trace), name="papayya-export")
                if inspect.isawaitable(result := await exporting):
                    await result
        except Exception:
            logger.exception("%s could not export trace %s", type(exporter).__name__, trace.id)
