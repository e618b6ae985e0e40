"""A run that this process hosts. Each element gets an item, which is found again if the run is continued."""

import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from papayya import _runtime
from papayya._fences import to_nanos
from papayya._ledger.commands import replays, run_notifications
from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.reports import summaries, triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import values
from papayya._settings import has_webhook
from papayya._statuses import OPEN, ItemStatus, Outcome
from papayya._util.introspection import is_async
from papayya._util.threads import resolve
from papayya.client._local_runs.batch_watch import BatchWatch
from papayya.client._local_runs.earlier_items import EarlierItems, warn_of_legacy_elements
from papayya.client._local_runs.element_ids import Element, ElementIdentifier
from papayya.client._local_runs.element_queue import ElementQueue
from papayya.client._local_runs.event_loops import borrowed_loop
from papayya.client._local_runs.item_matcher import Planned, match_items
from papayya.client._local_runs.progress_bar import ProgressBar
from papayya.client._local_runs.run_pass import ElementRunner, Parked, RunPass
from papayya.client.item_factory import host_item
from papayya.client.submission import Deadline, batch_fields
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._pacing.outage_handling import SET_ASIDE
from papayya.durable._records import entries
from papayya.durable._steps.waiter import Raised, Waiter, run_sync
from papayya.durable.agent_spec import AgentSpec, CallStyle
from papayya.durable.item import Item
from papayya.durable.item_creation import check_agent_name, check_id
from papayya.durable.stores.file_store import FileStore
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.stores.sqlite_store import SQLiteStore
from papayya.durable.types import CheckpointStore, DurableRunConfig
from papayya.errors import CreditExhausted, ItemBusy, RunCancelled, Suspended, WorkloadPaused, WrongState
from papayya.worker.connections import Connections
from papayya.worker.shutdown import HostFailed

_BUSY_PAUSE_SECONDS = 0.5
_NO_OUTPUT = object()


def new_run(
    agent: AgentSpec,
    *,
    run_id: str | None,
    budget_usd: float | None,
    batch: bool = False,
    batch_deadline: Deadline = None,
    **fields: Any,
) -> RunRow:
    """Describe a run that this process will host. Raises `ValueError` for a bad name, id, cap or deadline."""
    fields |= batch_fields(batch, batch_deadline)
    check_agent_name(agent.name)
    if run_id is not None:
        check_id("run_id", run_id)
    cap, id = to_nanos("budget_usd", budget_usd), run_id or str(uuid.uuid4())
    return RunRow(id=id, agent=agent.name, cap_nanos=cap, given_cap_nanos=cap, **fields)


class LocalRun(ElementRunner):
    """One pass of this process over a run's elements. A later pass with the same id continues the run.

    `run` and `run_async` make a whole pass. `papayya.iter` makes its own, from `begin`, `open`, `end`
    and `leave`.

    Args:
        agent: What to call with each element.
        run: The run's row, from `new_run`.
        store: Keeps the items in place of Temporal and the ledger.
        call_style: How a worker would pass an element to the agent. `None` keeps the items from workers.
        direct: Whether the items are exempt from the rate fence, as `ItemRow.direct` explains.
        skips_dismissed: Do not try a failed item that a person has dismissed. Its result is then `None`,
            and `dismissed` has its id. By default it is tried, and stays dismissed if it fails again.
    """

    def __init__(
        self,
        agent: AgentSpec,
        run: RunRow,
        *,
        store: CheckpointStore | None = None,
        call_style: CallStyle | None = None,
        direct: bool = False,
        skips_dismissed: bool = False,
    ) -> None:
        if _runtime.current().services.rehearsal:  # A dry run leaves nothing behind, even from a nested run.
            run, store = dataclasses.replace(run, cap_nanos=None, batch=False), MemoryStore()
        if run.cap_nanos is not None and store is not None:
            raise ValueError("A run's budget_usd is kept in the ledger, so it cannot be used with store=.")
        if run.batch and store is not None:
            raise ValueError(
                "Requests for a batch are kept in the ledger, so batch= cannot be used with store=."
            )
        self.id = run.id
        self.progress = ProgressBar(agent.name)
        self.identities = ElementIdentifier(self.id)
        self.interrupted, self.is_async = Future(), is_async(agent.fn)
        self.dismissed: list[str] = []
        self._agent, self._run, self._store = agent, run, store
        self._call_style, self._direct, self._skips_dismissed = call_style, direct, skips_dismissed
        self._connections = Connections.current()
        self._ledger: Ledger | None = store._ledger if isinstance(store, SQLiteStore) else None
        self._earlier: EarlierItems | None = None
        self._watch: BatchWatch | None = None
        # One input of `papayya run` is a direct call, and a test that is offline must not wait for a model.
        self._has_rows = _runtime.current().services.is_durable and not (direct and run.name is None)
        self._all_elements: list[Element] | None = None
        self._attempts: weakref.WeakSet[ItemAttempt] = weakref.WeakSet()

    async def begin(self, waiter: Waiter) -> None:
        """Create the run in the ledger, or reopen it and load the items of its earlier passes."""
        if self._store is None:
            host = await self._connections.call(self._connections.host(), waiter)
            self._ledger, self._run = host.workflows.ledger, dataclasses.replace(self._run, host_id=host.id)
        if self._ledger is None:
            return
        if not await waiter.result(self._ledger.write(run_rows.begin_pass, self._run)):
            self._earlier = await self._load_earlier(waiter)

    async def _load_earlier(self, waiter: Waiter) -> EarlierItems:
        assert self._ledger is not None
        if self._all_elements is not None:
            planned = (Planned(n, each.id, each.item_id) for n, each in enumerate(self._all_elements, 1))
            await match_items(self._ledger, self.id, planned, waiter, are_numbered=not self.identities.keys)
        return await EarlierItems.load(self._ledger, self.id, waiter)

    def has_item(self, id: str) -> bool:
        """Whether an earlier pass left an item for the element with this id."""
        if self._ledger is None and self._store is not None:
            return self._store.load(id) is not None
        return self._earlier is not None and self._earlier.awaits_element(id)

    def plan(self, given: Iterable[tuple[Any, object, object, str | None]]) -> list[Element]:
        """Identify all the run's elements before it runs, from each one's value, key, tenant and label.

        An earlier item that matches none of them is superseded as soon as the run begins.
        """
        self._all_elements = [self.identities.of_data(*facts, label=label) for *facts, label in given]
        return self._all_elements

    async def end(self, waiter: Waiter) -> None:
        """Record that the pass reached every element, and supersede the items of elements that changed."""
        if self._ledger is not None and self._run.batch:
            await BatchWatch(self._connections, self._ledger, self.id).wait_for_clean_up(waiter)
        if self._earlier is not None:
            await self._earlier.supersede_unmatched(self.identities.keys, waiter)
        if self._ledger is not None:
            await waiter.result(self._ledger.write(run_rows.update, self.id, exhausted=True))

    async def leave(self, waiter: Waiter) -> None:
        """Record that this process is no longer the run's caller, whether or not the pass was finished."""
        if self._ledger is not None and (host_id := self._run.host_id) is not None:
            with contextlib.suppress(LedgerUnavailable):
                await waiter.result(self._ledger.write(run_rows.release_from_caller, self.id, host_id))
                if has_webhook():
                    await waiter.result(self._ledger.write(run_notifications.note, self.id))

    async def open(
        self, element: Element, waiter: Waiter, *, is_return: bool = False
    ) -> tuple[Item | None, Any]:
        """Open the element's item. If that item has completed, return `None` and its output.

        `is_return` means that the item has parked in this pass, so that a worker may have finished it since.
        """
        if is_return and self._ledger is not None:
            row = await waiter.result(self._ledger.read(item_rows.get, element.id))
        else:
            row = await self._earlier.match(element, waiter) if self._earlier else None
        while (output := await self._stored_output(element, row, waiter)) is _NO_OUTPUT:
            item = self._item_for(element)
            item._attempt.is_row = self._has_rows
            self._attempts.add(item._attempt)  # Opening may wait for capacity, and can be interrupted.
            try:
                await item._attempt.open(waiter)
            except ItemBusy:  # A worker took the item over while no caller was there. Wait for its result.
                assert self._ledger is not None
                await waiter.sleep(_BUSY_PAUSE_SECONDS, unless=self.interrupted)
                if self.interrupted.done():
                    raise
                row = await waiter.result(self._ledger.read(item_rows.get, element.id))
            else:
                return item, None
        return None, output

    def _add_to_progress(self, attempt: ItemAttempt) -> None:
        steps = attempt.records.ended()
        status = attempt.ending.status if attempt.ending else AttemptStatus.RELEASED
        self.progress.add(status, entries.roll_up(steps)[0], sum(step.cost_usd or 0 for step in steps))

    def interrupt(self, *, keep_from_workers: bool = True) -> None:
        """Start no more items, and release each open item once its steps in flight are recorded."""
        resolve(self.interrupted, None)
        released = AttemptStatus.RELEASED
        ending = Ending(status=released, reason="interrupted", keep_from_workers=keep_from_workers)
        for attempt in list(self._attempts):
            attempt.stop(ending)

    def run(self, elements: Iterable[Element], *, concurrency: int, keep_going: bool) -> list[Any]:
        """Make a pass, and return each element's output. With `keep_going`, a failure gives its exception."""
        if concurrency > 1 or self.is_async:
            with borrowed_loop(self.interrupt) as run:
                return list(run(self.run_async(elements, concurrency=concurrency, keep_going=keep_going)))
        run_sync(self.begin)
        try:
            results = RunPass(self, elements, keep_going=keep_going).run()
            if not self.interrupted.done():
                run_sync(self.end)
        finally:
            run_sync(self.leave)
        return results

    async def run_async(
        self, elements: Iterable[Element], *, concurrency: int, keep_going: bool
    ) -> list[Any]:
        """Do as `run` does, on the running event loop. A sync function gets a thread for each element."""
        await self.begin(waiter := Waiter(is_async=True))
        try:
            results = await RunPass(self, elements, keep_going=keep_going).run_async(concurrency)
            if not self.interrupted.done():
                await self.end(waiter)
        finally:
            await self.leave(waiter)
        return results

    def outlook(self) -> str:
        """The run's rate, time left and projected cost, and what holds it back. It blocks."""
        summary = self._ledger and self._ledger.read(summaries.summary, self.id).result()
        return summary.outlook if summary else ""

    @property
    def has_replies_to_collect(self) -> bool:
        return self._earlier is not None and self._earlier.has_open_items

    async def look_for_woken(self, queue: ElementQueue, waiter: Waiter, *, is_idle: bool) -> bool:
        assert self._ledger is not None
        self._watch = self._watch or BatchWatch(self._connections, self._ledger, self.id)
        return await self._watch.look(queue, waiter, is_idle=is_idle)

    def is_fatal(self, result: Raised, keep_going: bool) -> bool:
        """Whether an element's exception ends the whole pass."""
        if isinstance(result.error, Suspended) and self.interrupted.done():
            return False
        error = result.error
        if isinstance(error, WorkloadPaused) and error.run_id == self.id:
            return True
        if self._store is None and isinstance(error, RunCancelled | CreditExhausted | HostFailed):
            return True
        return not (keep_going and isinstance(error, Exception))

    async def process(self, element: Element, queue: ElementQueue, waiter: Waiter) -> Any:
        item = dismissal = None
        if self._earlier and await self._earlier.waits_for_batch(element, waiter):
            return Parked()
        try:
            dismissal = await self._earlier.dismissal_of(element, waiter) if self._earlier else None
            if self._earlier and dismissal and self._skips_dismissed:
                row = await self._earlier.match(element, waiter)
                self.dismissed.append(element.id)
                self.progress.add(ItemStatus.FAILED, Outcome.FAILED, (row.cost_usd if row else None) or 0)
                return None
            item, output = await self.open(element, waiter, is_return=element.id in queue.returning)
            if item is None:
                return output
            item._attempt.may_return = queue.has_new
            if self.interrupted.done():
                self.interrupt()
            agent, style = self._agent, element.call_style or self._call_style or "element"
            value = element.value
            result = await run_body(item, lambda: agent.body(item, *agent.arguments(value, style))(), waiter)
        except (Exception, Suspended, SystemExit) as error:
            result = Raised(error)
            if item is None and not self.is_fatal(result, keep_going=True):
                self.progress.add(AttemptStatus.RELEASED, Outcome.OK, 0)
        finally:
            if item is not None:
                self._attempts.discard(item._attempt)
        ending = item and item._attempt.ending
        if ending and (ending.status == AttemptStatus.WAITING or ending.reason == SET_ASIDE):
            return Parked(is_set_aside=ending.reason == SET_ASIDE)
        if item is not None:
            self._add_to_progress(item._attempt)
        if dismissal and self._ledger is not None and ending and ending.status == ItemStatus.FAILED:
            with contextlib.suppress(WrongState):  # Someone has already dealt with the new failure.
                await waiter.result(self._ledger.write(triage.dispose, element.id, dismissal))
        if ending and ending.violation and ending.violation.shared and isinstance(result, Raised):
            return Raised(WorkloadPaused(ending.violation.reason, self.id))
        return result

    def _item_for(self, element: Element) -> Item:
        how: dict[str, Any] = {"agent": self._agent, "call_style": self._call_style, "direct": self._direct}
        return host_item(self._config_for(element), self._connections, **how | self._row_fields(element))

    def _row_fields(self, element: Element) -> dict[str, Any]:
        """More fields for the row of an element's item."""
        return {}

    def _config_for(self, element: Element) -> DurableRunConfig:
        return DurableRunConfig(
            self._agent.name,
            run_id=element.id,
            store=self._store,
            item_id=element.item_id,
            partition_key=element.partition_key,
            invocation_id=self.id,
            input_snapshot=element.value,
        )

    async def _stored_output(self, element: Element, row: item_rows.ItemRow | None, waiter: Waiter) -> Any:
        """Return the output from an earlier pass, or from a replay of it, or else `_NO_OUTPUT`."""
        if self._ledger is not None:
            if row is not None and row.replayed_by is not None:
                row = await waiter.result(self._ledger.read(replays.current_version, row))
                if row.id != element.id and row.status in OPEN:
                    raise WrongState(
                        f"Item {element.id!r} is being replayed as {row.id!r}. Wait for that, or cancel it."
                    )
            if row is None or row.status != ItemStatus.COMPLETED:
                return _NO_OUTPUT
            self.progress.add(row.status, row.outcome, row.cost_usd or 0)
            stored = await waiter.result(self._ledger.read(item_rows.values_of, row.id))
            output = values.loads(stored.output)
        else:
            assert self._store is not None
            found = self._store.load(element.id)
            if found is None and element.legacy_id and self._store.load(element.legacy_id):
                warn_of_legacy_elements()
            # A custom store need not give the output back. Running the body again recovers it.
            keeps_output = isinstance(self._store, MemoryStore | FileStore)
            has_output = found is not None and (found.output is not None or keeps_output)
            if found is None or found.status != ItemStatus.COMPLETED or not has_output:
                return _NO_OUTPUT
            self.progress.add(found.status, found.worst_outcome_status, 0)
            output = found.output
        return values.restore_classes(output, self._agent.hints.get("return"))
