"""A run over the rows of a file or a frame. It holds only the rows that are being run in memory."""

import collections
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from papayya._fences import NANOS
from papayya._input_files.inputs import InputRow, Inputs
from papayya._ledger.commands import caller_runs
from papayya._ledger.commands.caller_runs import Standing
from papayya._ledger.reports import summaries
from papayya._ledger.rows import item_rows, reply_rows, run_rows, source_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._statuses import ItemStatus, Outcome
from papayya.client._local_runs.code_digest import code_digest
from papayya.client._local_runs.command_run import CommandRun
from papayya.client._local_runs.earlier_items import EarlierItems
from papayya.client._local_runs.element_ids import Element, id_of_element
from papayya.client._local_runs.element_queue import ElementQueue
from papayya.client._local_runs.item_matcher import Planned, match_items
from papayya.client._local_runs.sampled_rows import SampledRows
from papayya.client._queries import item_results, source_cells
from papayya.client._queries.item_results import ItemResult
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.durable.agent_spec import AgentSpec
from papayya.worker.connections import Connections

_NEW, _HAS_ITEM, _DONE = range(3)


def spread_over(count: int, size: int) -> set[int]:
    """Pick one row's number from each of `size` equal stretches of the rows. It is always the same one."""
    edges = [count * part // min(size, count) for part in range(min(size, count) + 1)]
    chance = random.Random(0)  # Rows at fixed steps could all be alike, if the file repeats a pattern.
    return {start + 1 + int(chance.random() * (end - start)) for start, end in itertools.pairwise(edges)}


class TableRun(CommandRun):
    """Call `wait_for_other_callers`, `match_rows`, and then `run` with `elements`. Every method blocks.

    Args:
        agent: What to call with each row.
        inputs: The rows.
        run: The row of a new run, from `new_run`.
        is_named: Whether the user chose the run's id.
        sample: Run only this many rows, spread over them all.
    """

    def __init__(
        self, agent: AgentSpec, inputs: Inputs, run: RunRow, *, is_named: bool, sample: int | None = None
    ) -> None:
        self.inputs, self._chosen = inputs, spread_over(inputs.count, sample) if sample else None
        self.size = len(self._chosen) if self._chosen else inputs.count
        fingerprints = (fingerprint for _, _, fingerprint, _ in inputs.identities()) if run.name else None
        super().__init__(agent, replace(run, planned=self.size), is_named=is_named, fingerprints=fingerprints)
        self._states = bytearray(inputs.count + 1)
        self.sampled = SampledRows(agent, inputs, self._run)
        self._kept_from: dict[str, str] = {}

    def match_rows(self, progress: Callable[[float], None] = lambda share: None) -> None:
        """Find the rows that the run has finished, and supersede the items of rows that have changed."""
        if self.choice.continued is None:
            return
        done: collections.Counter[str] = collections.Counter()
        nanos = 0

        def note(planned: Planned, standing: Standing) -> None:
            nonlocal nanos
            self._states[planned.number] = _DONE if standing.is_done else _HAS_ITEM
            if standing.is_done:
                done[Outcome.DEGRADED if standing.is_degraded else ItemStatus.COMPLETED] += 1
                nanos += standing.nanos
            if not planned.number % 500:
                progress(planned.number / self.inputs.count)

        how: dict[str, Any] = {"are_numbered": self.inputs.id_column is None, "on_match": note}
        run_sync(partial(match_items, self._own_ledger, self.id, self._planned(), **how))
        self.progress.set(done, nanos / NANOS)
        if self.choice.continued.rows_digest != self.inputs.digest:
            collections.deque(self._with_cells_saved(self._planned(only=(_HAS_ITEM, _DONE))), maxlen=0)

    def elements(self) -> Iterator[Element]:
        """Yield an element for each row that is left to do. Its value is the row's number."""
        self._write(
            run_rows.update, self.id, rows_digest=self.inputs.digest, samples=self.sampled.stored
        ).result()
        for planned in self._with_cells_saved(
            self._planned(only=(_NEW, _HAS_ITEM), notes_samples=not self._run.reuses)
        ):
            yield Element(planned.id, planned.number, planned.label, None)

    def results(self) -> Iterator[tuple[InputRow, ItemResult]]:
        """Yield each row with its result, in order, even for a row that has not been started."""
        planned = self._planned()
        while page := list(itertools.islice(planned, item_results.PAGE)):
            found = self._read(item_results.read, [each.id for each in page])
            for each in page:
                result = found.get(each.id, item_results.NOT_STARTED)
                yield self.inputs.row(each.number), {**result, "item_id": each.label}

    async def process(self, element: Element, queue: ElementQueue, waiter: Waiter) -> Any:
        row = self.inputs.row(element.value)
        if self._states[element.value] == _HAS_ITEM and self._earlier and element.id not in queue.returning:
            self._earlier.add(await waiter.result(self._own_ledger.read(item_rows.get, element.id)))
        return await super().process(
            replace(element, value=row.value, partition_key=row.tenant), queue, waiter
        )

    async def _load_earlier(self, waiter: Waiter) -> EarlierItems:
        return await EarlierItems.of_planned_run(self._own_ledger, self.id, waiter)

    def _row_fields(self, element: Element) -> dict[str, Any]:
        return {"kept_from": self._kept_from.pop(element.id, None)}

    def _planned(
        self, *, only: tuple[int, ...] | None = None, notes_samples: bool = False
    ) -> Iterator[Planned]:
        for number, key, fingerprint, repeat in self.inputs.identities():
            is_chosen = self._chosen is None or number in self._chosen
            if not is_chosen or (only and self._states[number] not in only):
                continue
            id, label = id_of_element(self.id, key, fingerprint, repeat), key or str(number)
            if notes_samples and (item := self.sampled.find(label, key, fingerprint, repeat)):
                self._kept_from[id] = item
            yield Planned(number, id, label)

    def _with_cells_saved(self, planned: Iterator[Planned]) -> Iterator[Planned]:
        """Pass the rows on, each once the ledger has its number and all its cells."""
        ahead, behind = itertools.tee(planned)
        for page in source_cells.pages(
            (each.id, each.number, self.inputs.row(each.number)) for each in ahead
        ):
            self._own_ledger.write_with_retry(source_rows.save, self.id, page).result()
            yield from itertools.islice(behind, len(page))


@dataclass(frozen=True)
class FinishedRun:
    """The last run over a file, which has nothing left to do."""

    summary: summaries.RunSummary
    new_rows: int
    """How many of the file's rows have been added or edited since."""
    has_code_changed: bool
    has_replies: bool


def find_finished(agent: AgentSpec, inputs: Inputs, new: RunRow) -> FinishedRun | None:
    """Return the finished run that `new` would pay for again, wholly or in part."""
    read = Connections.current().read
    last = read(run_rows.latest, new.agent, new.source or "")
    if last is None or last.cancelled or not last.delivered:
        return None
    ids, known = (id_of_element(last.id, *identity[1:]) for identity in inputs.identities()), 0
    while page := list(itertools.islice(ids, 500)):
        known += read(caller_runs.count_existing, page)
    if not known:
        return None
    is_changed = last.has_other_code(code_digest(agent))
    has_replies = read(reply_rows.exist_in, read(reply_rows.sources_for, last.id))
    return FinishedRun(read(summaries.summarise, last), inputs.count - known, is_changed, has_replies)
