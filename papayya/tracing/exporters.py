"""Where traces go."""

import asyncio
import functools
import inspect
import logging
import sys
from typing import Protocol

from papayya._ledger.open_databases import Database
from papayya._redaction.policy import Policy
from papayya._util.threads import in_thread, result_of
from papayya.tracing import trace_store
from papayya.tracing.spans import Trace

logger = logging.getLogger("papayya")

EXPORT_SECONDS = 30


class TraceExporter(Protocol):
    def export(self, trace: Trace) -> None:
        """It runs on a thread. A run that pauses is exported then, and again, whole, when it goes on."""


class ConsoleExporter:
    """Draws each trace on standard output."""

    def export(self, trace: Trace) -> None:
        sys.stdout.write(f"{trace}\n")


class DatabaseExporter:
    """Saves each trace in the configured database, for `db.traces()`. It is the default."""

    def export(self, trace: Trace) -> None:
        Database().opening().result().write(trace_store.save, trace_store.row_for(trace)).result()


async def export(trace: Trace, rules: Policy, *, by_default: bool) -> None:
    """No exporter's failure affects the run. Unless `by_default`, only those that the user chose are used."""
    for exporter in rules.exporter if rules.exporter is not None else [DatabaseExporter()] * by_default:
        try:
            async with asyncio.timeout(EXPORT_SECONDS):
                if type(exporter) is DatabaseExporter:  # It needs no thread.
                    await result_of(
                        (await Database().open()).write(trace_store.save, trace_store.row_for(trace))
                    )
                    continue
                result = await result_of(
                    in_thread(functools.partial(exporter.export, trace), name="papayya-export")
                )
                if inspect.isawaitable(result):
                    await result
        except Exception:
            logger.exception("%s could not export trace %s", type(exporter).__name__, trace.id)
