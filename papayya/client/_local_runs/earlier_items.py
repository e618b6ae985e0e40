"""The items that earlier passes left in a run, and which of them still count."""

import collections
import warnings
from collections.abc import Container, Sequence

from papayya._fences import Fence
from papayya._ledger.commands import caller_runs
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import OPEN, Disposition, ItemStatus
from papayya.client._local_runs.element_ids import Element
from papayya.durable._steps.waiter import Waiter


class EarlierItems:
    """Matches a pass's elements to the items that the run already has.

    An item is superseded once its element has been edited, and counts again if the edit is undone.
    """

    def __init__(
        self, ledger: Ledger, rows: Sequence[item_rows.ItemRow] = (), *, has_batches: bool = False
    ) -> None:
        self._ledger = ledger
        self._unmatched = {row.id: row for row in rows}
        self._superseded = {row.id for row in rows if row.superseded}
        self._open = {row.id for row in rows if row.status in OPEN}
        """The open items that no element has matched yet."""
        self._has_batches = has_batches
        self._by_key: dict[str | None, list[str]] = collections.defaultdict(list)
        for row in rows:
            self._by_key[row.item_id].append(row.id)
        self._by_key.pop(None, None)

    @classmethod
    async def load(cls, ledger: Ledger, run_id: str, waiter: Waiter) -> "EarlierItems":
        run = await waiter.result(ledger.read(run_rows.get, run_id))
        rows = await waiter.result(ledger.read(item_rows.search, run_id=run_id))
        return cls(ledger, rows, has_batches=bool(run and run.batch_since))

    @classmethod
    async def of_planned_run(cls, ledger: Ledger, run_id: str, waiter: Waiter) -> "EarlierItems":
        """Start without any item, for a run whose items are already matched. `add` each as its turn comes."""
        run = await waiter.result(ledger.read(run_rows.get, run_id))
        earlier = cls(ledger, has_batches=bool(run and run.batch_since))
        if run and run.batch_since and run.cancelled:
            earlier._open = await waiter.result(ledger.read(caller_runs.open_ids, run_id))
        return earlier

    def add(self, row: item_rows.ItemRow | None) -> None:
        if row is not None:
            self._unmatched[row.id] = row

    def awaits_element(self, id: str) -> bool:
        """Whether the item with this id still counts, and no element has matched it yet."""
        return id in self._unmatched and id not in self._superseded

    @property
    def has_open_items(self) -> bool:
        return self._has_batches and bool(self._open)

    async def waits_for_batch(self, element: Element, waiter: Waiter) -> bool:
        """Whether an earlier pass left the element's item parked on a batch. If so, the two are matched."""
        row = self._unmatched.get(element.id) if self._has_batches else None
        if is_waiting := row is not None and row.fence == Fence.WAIT and not (row.wake_at or row.waits):
            await self.match(element, waiter)
        return is_waiting

    async def match(self, element: Element, waiter: Waiter) -> item_rows.ItemRow | None:
        """Return the element's item, if it has one. Supersede items with its key but other content."""
        row = self._unmatched.pop(element.id, None)
        self._open.discard(element.id)
        if row is None or row.id in self._superseded:
            replaced = self._by_key.pop(element.item_id, [])
            if (legacy := element.legacy_id) and self.awaits_element(legacy):
                replaced.append(legacy)
                warn_of_legacy_elements()
            flags = {id: True for id in replaced if id in self._unmatched}
            await self._set_superseded({**flags, element.id: False}, waiter)
        return row

    async def supersede_unmatched(self, keys: Container[str], waiter: Waiter) -> None:
        """After a pass, supersede each unmatched item whose key one of the pass's elements had."""
        stale = (row for row in self._unmatched.values() if row.item_id and row.item_id in keys)
        await self._set_superseded({row.id: True for row in stale}, waiter)

    async def dismissal_of(self, element: Element, waiter: Waiter) -> Disposition | None:
        """Return how a person took the element's failed item out of triage, if they did."""
        row = self._unmatched.get(element.id)
        if row is None or row.status != ItemStatus.FAILED or row.dlq_disposition is None:
            return None
        return await waiter.result(self._ledger.read(caller_runs.dismissal_of, row))

    async def _set_superseded(self, wanted: dict[str, bool], waiter: Waiter) -> None:
        if changed := {id: flag for id, flag in wanted.items() if flag != (id in self._superseded)}:
            for id, flag in changed.items():
                (self._superseded.add if flag else self._superseded.discard)(id)
            await waiter.result(self._ledger.write(caller_runs.set_superseded, changed))


def warn_of_legacy_elements() -> None:
    warnings.warn(
        "This run was begun by papayya 0.1.0, which did not record the content of elements like these. "
        "Their results cannot be matched to them, so they run again, this once.",
        stacklevel=1,
    )
