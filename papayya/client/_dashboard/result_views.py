"""Reads for a run's table of results, for its download, and for the page that compares two runs."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection

from papayya._ledger.commands import caller_runs
from papayya._ledger.reports import listings, run_results, summaries
from papayya._ledger.reports.run_results import Reason, ResultFilter
from papayya._ledger.rows import item_rows
from papayya._result_files import result_file
from papayya._result_files.cells import cell_of, fields_of
from papayya._util.threads import in_thread, result_of
from papayya.client._dashboard.query_cache import CachingResource
from papayya.client._queries import item_results, row_pairs, run_facts
from papayya.client._queries.run_diff import RunDiff
from papayya.client.ledger_values import ItemRow, RunRow
from papayya.client.resources.run_comparer import RunComparer
from papayya.errors import BadArgument

PAGE_SIZE = 25
_COLUMNS_SHOWN, _RUNS_OFFERED = 8, 30


class ResultLine(NamedTuple):
    row: ItemRow
    replay: ItemRow | None
    """The item's replay, if it has one. If that has completed, `outputs` are the replay's."""
    inputs: dict[str, Any]
    outputs: dict[str, Any]


@dataclass(frozen=True)
class ResultPage:
    lines: list[ResultLine]
    count: int
    """How many items pass the filter, on all pages."""
    input_names: list[str]
    output_names: list[str]
    hidden_columns: int
    reasons: list[Reason]
    filters: tuple[str, ...] = tuple(listings.ITEM_FILTERS)


class ResultViews(CachingResource):
    async def page(self, run_id: str, wanted: ResultFilter, start: int) -> ResultPage:
        ids, count = await self._read_cached(run_results.page, run_id, _checked(wanted), start, PAGE_SIZE)
        lines = await self._read(_lines, ids)
        inputs, outputs = _names(lines)
        # The first column and the tenant's already show these.
        inputs = [name for name in inputs if not all(_is_label(line, name) for line in lines)]
        hidden = sum(max(len(names) - _COLUMNS_SHOWN, 0) for names in (inputs, outputs))
        reasons = await self._read_cached(run_results.reasons_in, run_id)
        return ResultPage(lines, count, inputs[:_COLUMNS_SHOWN], outputs[:_COLUMNS_SHOWN], hidden, reasons)

    async def names_in(self, run_id: str) -> tuple[list[str], list[str]]:
        """The columns and the fields of the first rows of a run that worked."""
        ids, _ = await self._read(run_results.page, run_id, ResultFilter("worked"), 0, PAGE_SIZE)
        return _names(await self._read(_lines, ids))

    async def write(self, path: Path, run_id: str, wanted: ResultFilter) -> RunRow:
        """Write the matching results, joined to their rows, and return their run."""
        run, read = await self._read(run_facts.find_run, run_id), self._connections.read
        conditions = await self._read(run_results.conditions, run_id, _checked(wanted))
        ids = await self._read(caller_runs.in_row_order, run_id, *conditions)
        rows = item_results.with_rows(read, ids)
        await result_of(in_thread(lambda: result_file.write(path, rows, join=True), name="papayya-results"))
        return run

    async def comparable_runs(self, run: RunRow) -> list[RunRow]:
        """The latest other runs: those of the same agent, and then any with the same name."""
        found = [
            await self._read(summaries.newest, agent=agent, item_id=None, limit=_RUNS_OFFERED)
            for agent in (run.agent, None)
        ]
        alike = (
            each
            for each in itertools.chain(*found)
            if each.agent == run.agent or (run.name and each.name == run.name)
        )
        return list({each.id: each for each in alike if each.id != run.id and not each.parent_id}.values())

    async def diff(self, a: str, b: str, expected: str | None, field: str | None, start: int) -> RunDiff:
        shown = range(start, start + PAGE_SIZE)
        return await self._sibling(RunComparer).compare(a, b, expected, field if expected else None, shown)


def _checked(wanted: ResultFilter) -> ResultFilter:
    if wanted.show not in listings.ITEM_FILTERS:
        raise BadArgument(f"There is no filter {wanted.show!r}.")
    return wanted


def _lines(db: Connection, ids: list[str]) -> list[ResultLine]:
    results = row_pairs.read(db, ids)
    rows = [row for id in results if (row := item_rows.get(db, id))]
    replays = listings.replays_of(db, rows)
    return [
        ResultLine(
            row,
            replays.get(row.id),
            _cells(results[row.id].cells, "input"),
            _cells(results[row.id].output, "output"),
        )
        for row in rows
    ]


def _names(lines: list[ResultLine]) -> tuple[list[str], list[str]]:
    inputs = dict.fromkeys(name for line in lines for name in line.inputs)
    return [*inputs], [*dict.fromkeys(name for line in lines for name in line.outputs)]


def _cells(value: Any, name: str) -> dict[str, Any]:
    return {} if value is None else fields_of(value) or {name: cell_of(value)}


def _is_label(line: ResultLine, name: str) -> bool:
    is_id = name.casefold() in ("id", "item_id", "file") and str(line.inputs.get(name)) == line.row.item_id
    return is_id or (line.row.partition_key is not None and line.inputs.get(name) == line.row.partition_key)
