"""One run that this process hosts: an item for each element, found again when the run is continued."""

import asyncio
import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from papayya._fences import to_nanos
from papayya._ledger.commands import replays
from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.reports import triage
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import values
from papayya._settings import Settings
from papayya._util.introspection import is_async
from papayya._util.threads import in_thread, resolve, result_of, running_loop
from papayya.client._local_runs.earlier_items import EarlierItems, warn_of_legacy_elements
from papayya.client._local_runs.element_ids import Element, ElementIdentifier
from papayya.client._local_runs.progress_bar import ProgressBar
from papayya.client.item_factory import host_item
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._attempt.backend import Ending
from papayya.durable._attempt.body_runner import run_body
from papayya.durable._records import entries
from papayya.durable._steps.waiter import Raised, Waiter, run_sync
from papayya.durable.agent_spec import AgentSpec, CallStyle
from papayya.durable.item import Item
from papayya.durable.item_creation import check_agent_name, check_id
from papayya.durable.stores.file_store import FileStore
from papayya.durable.stores.memory_store import MemoryStore
from papayya.durable.stores.sqlite_store import SQLiteStore
from papayya.durable.types import CheckpointStore, DurableRunConfig
from papayya.errors import CreditExhausted, ItemBusy, PapayyaAPIError, RunCancelled, Suspended, WorkloadPaused
from papayya.worker.connections import Connections
from papayya.worker.shutdown import HostFailed

T = TypeVar("T")

_BUSY_PAUSE_SECONDS = 0.5
_NEW = object()


class LocalRun:
    def __init__(
        self,
        agent: AgentSpec,
        *,
        run_id: str | None,
        store: CheckpointStore | None = None,
        call_style: CallStyle | None = None,
        budget_usd: float | None = None,
        source: str | None = None,
        name: str | None = None,
        planned: int | None = None,
        direct: bool = False,
        skips_dismissed: bool = False,
    ) -> None:
        """For `source` and `planned`, see `RunRow`. For `direct`, see `ItemRow`.

        A failed item that a person has dismissed is tried again, and stays dismissed if it fails again.
        With `skips_dismissed` it is not tried, its result is `None`, and `dismissed` has its id.
        """
        if budget_usd is not None and store is not None:
            raise ValueError("A run's budget_usd is kept in the ledger, so it cannot be used with store=.")
        check_agent_name(agent.name)
        if run_id is not None:
            check_id("run_id", run_id)
        self.id = run_id or str(uuid.uuid4())
        self.progress = ProgressBar(agent.name)
        self.interrupted: Future[None] = Future()
        self._agent, self._store, self._call_style, self._direct = agent, store, call_style, direct
        self._skips_dismissed = skips_dismissed
        self.dismissed: list[str] = []
        cap = to_nanos("budget_usd", budget_usd)
        self._run = RunRow(
            id=self.id,
            agent=agent.name,
            name=name,
            source=source,
            planned=planned,
            cap_nanos=cap,
            given_cap_nanos=cap,
        )
        self._project = Connections.of(Settings.load())
        self._ledger: Ledger | None = store._ledger if isinstance(store, SQLiteStore) else None
        self._earlier: EarlierItems | None = None
        self._whole: list[Element] | None = None
        self.identities = ElementIdentifier(self.id)
        self._attempts: weakref.WeakSet[ItemAttempt] = weakref.WeakSet()

    async def begin(self, waiter: Waiter) -> None:
        if self._store is None:
            host = await self._project.call(self._project.host(), waiter)
            self._ledger, self._run = host.workflows.ledger, dataclasses.replace(self._run, host_id=host.id)
        if self._ledger is None:
            return
        if not await waiter.result(self._ledger.write(run_rows.begin_pass, self._run)):
            self._earlier = await EarlierItems.load(self._ledger, self.id, waiter)
            if self._whole is not None:
                await self._earlier.keep_only(self._whole, waiter, are_numbered=not self.identities.keys)

    def plan(self, given: Iterable[tuple[Any, object, object, str | None]]) -> list[Element]:
        """All of the run's elements, from each one's value, key, tenant and label. Call it before running.

        An earlier item that is none of them stops counting as soon as the run begins.
        """
        self._whole = [self.identities.of_data(*facts, label=label) for *facts, label in given]
        return self._whole

    async def end(self, waiter: Waiter) -> None:
        """Every element has had its turn. An earlier item whose element has changed no longer counts."""
        if self._earlier is not None:
            await self._earlier.supersede_unmatched(self.identities.keys, waiter)
        if self._ledger is not None:
            await waiter.result(self._ledger.write(run_rows.update, self.id, exhausted=True))

    async def leave(self, waiter: Waiter) -> None:
        """This process feeds the run no more, however that came about."""
        if self._ledger is not None and self._run.host_id is not None:
            with contextlib.suppress(LedgerUnavailable):
                await waiter.result(
                    self._ledger.write(run_rows.release_from_caller, self.id, self._run.host_id)
                )

    async def open(self, element: Element, waiter: Waiter) -> tuple[Item | None, Any]:
        """The element's opened item or, if an earlier pass completed it, `None` and its output."""
        row = await self._earlier.match(element, waiter) if self._earlier else None
        while (output := await self._stored_output(element, row, waiter)) is _NEW:
            item = self._item_for(element)
            self._attempts.add(item._attempt)  # It may wait here for its tenant to have room.
            try:
                await item._attempt.open(waiter)
            except ItemBusy:  # A worker took it over while no caller was there. Let that finish it.
                assert self._ledger is not None
                await waiter.sleep(_BUSY_PAUSE_SECONDS, unless=self.interrupted)
                if self.interrupted.done():
                    raise
                row = await waiter.result(self._ledger.read(item_rows.get, element.id))
            else:
                return item, None
        return None, output

    def count(self, item: Item) -> None:
        attempt = item._attempt
        with attempt.lock:
            tasks = attempt.history.tasks
        status = attempt.ending.status if attempt.ending else "released"
        self.progress.add(status, entries.roll_up(tasks)[0], sum(task.cost_usd or 0 for task in tasks))

    def interrupt(self, *, keep_from_workers: bool = True) -> None:
        """Start no more items, and let go of each open one once its steps in flight are recorded."""
        resolve(self.interrupted, None)
        for attempt in list(self._attempts):
            attempt.stop(Ending(status="released", reason="interrupted", keep_from_workers=keep_from_workers))

    def run(self, elements: Iterable[Element], *, concurrency: int, keep_going: bool) -> list[Any]:
        """Each element's output or, with `keep_going`, its exception."""
        if concurrency > 1 or is_async(self._agent.fn):
            work = self.run_async(elements, concurrency=concurrency, keep_going=keep_going)
            return _off_loop(partial(asyncio.run, work))
        run_sync(self.begin)
        results = []
        # One loop for all of them, if they need one: an async client cannot move between loops.
        runner = asyncio.Runner()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(run_sync, self.leave)
            cleanup.callback(_off_loop, runner.close)
            for element in self._until_interrupted(elements):
                box = self._process_sync(element)
                [result] = box if isinstance(box, list) else _off_loop(partial(runner.run, box))
                if isinstance(result, Raised) and self._is_fatal(result, keep_going):
                    raise result.error
                results.append(result.error if isinstance(result, Raised) else result)
            if not self.interrupted.done():
                run_sync(self.end)
        return results

    async def run_async(
        self, elements: Iterable[Element], *, concurrency: int, keep_going: bool
    ) -> list[Any]:
        await self.begin(Waiter(is_async=True))
        results: list[Any] = []
        fatal: list[BaseException] = []
        tasks: set[asyncio.Task[None]] = set()
        room = asyncio.Semaphore(concurrency)

        async def process(index: int, element: Element) -> None:
            try:
                if is_async(self._agent.fn):
                    result = await self._process(element, Waiter(is_async=True))
                else:
                    box = await result_of(in_thread(partial(self._process_sync, element), name="papayya-map"))
                    [result] = box if isinstance(box, list) else await box
                if isinstance(result, Raised) and self._is_fatal(result, keep_going):
                    fatal.append(result.error)
                results[index] = result.error if isinstance(result, Raised) else result
            except Exception as error:  # It is no fault of the element's, as when no thread can be started.
                fatal.append(error)
            finally:
                room.release()

        try:
            await room.acquire()
            for element in self._until_interrupted(elements):
                results.append(None)
                tasks.add(task := asyncio.create_task(process(len(results) - 1, element)))
                task.add_done_callback(tasks.discard)
                await room.acquire()
                if fatal:
                    break
            await asyncio.gather(*tasks)
            if not fatal and not self.interrupted.done():
                await self.end(Waiter(is_async=True))
        except asyncio.CancelledError:
            self.interrupt()
            for task in tasks:
                task.cancel()
            raise
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)
            await self.leave(Waiter(is_async=True))
        if fatal:
            raise fatal[0]
        return results

    def _until_interrupted(self, elements: Iterable[Element]) -> Iterator[Element]:
        for element in elements:
            if self.interrupted.done():
                return
            yield element

    def _is_fatal(self, result: Raised, keep_going: bool) -> bool:
        if isinstance(result.error, Suspended) and self.interrupted.done():
            return False
        error = result.error
        if isinstance(error, WorkloadPaused) and error.run_id == self.id:
            return True
        if self._store is None and isinstance(error, RunCancelled | CreditExhausted | HostFailed):
            return True
        return not (keep_going and isinstance(error, Exception))

    def _process_sync(self, element: Element) -> Any:
        """A list that holds what `_process` gives, or a coroutine for one if the function returned one."""

        async def boxed(waiter: Waiter) -> list[Any]:
            return [await self._process(element, waiter)]

        return run_sync(boxed)

    async def _process(self, element: Element, waiter: Waiter) -> Any:
        """The element's output, or `Raised`."""
        item = dismissal = None
        try:
            dismissal = await self._earlier.dismissal_of(element, waiter) if self._earlier else None
            if self._earlier and dismissal and self._skips_dismissed:
                row = await self._earlier.match(element, waiter)
                self.dismissed.append(element.id)
                self.progress.add("failed", "failed", (row.cost_usd if row else None) or 0)
                return None
            item, output = await self.open(element, waiter)
            if item is None:
                return output
            if self.interrupted.done():
                self.interrupt()
            agent, style = self._agent, element.call_style or self._call_style or "element"
            opened = item
            result = await run_body(
                item, lambda: agent.body(opened, *agent.arguments(element.value, style))(), waiter
            )
        except (Exception, Suspended, SystemExit) as error:
            result = Raised(error)
            if item is None and not self._is_fatal(result, keep_going=True):
                self.progress.add("released", "ok", 0)
        finally:
            if item is not None:
                self._attempts.discard(item._attempt)
                self.count(item)
        ending = item and item._attempt.ending
        if dismissal and self._ledger is not None and ending and ending.status == "failed":
            with contextlib.suppress(PapayyaAPIError):  # Someone has dealt with it again already.
                await waiter.result(self._ledger.write(triage.dispose, element.id, dismissal))
        if ending and ending.violation and ending.violation.shared and isinstance(result, Raised):
            return Raised(WorkloadPaused(ending.violation.reason, self.id))
        return result

    def _item_for(self, element: Element) -> Item:
        config = DurableRunConfig(
            self._agent.name,
            run_id=element.id,
            store=self._store,
            item_id=element.item_id,
            partition_key=element.partition_key,
            invocation_id=self.id,
            input_snapshot=element.value,
        )
        return host_item(
            config, project=self._project, agent=self._agent, call_style=self._call_style, direct=self._direct
        )

    async def _stored_output(self, element: Element, row: ItemRow | None, waiter: Waiter) -> Any:
        if self._ledger is not None:
            if row is not None and row.replayed_by is not None:
                row = await waiter.result(self._ledger.read(replays.current_version, row))
                if row.id != element.id and row.status in item_rows.OPEN:
                    raise PapayyaAPIError(
                        409,
                        f"Item {element.id!r} is being replayed as {row.id!r}. Wait for that, or cancel it.",
                    )
            if row is None or row.status != "completed":
                return _NEW
            self.progress.add(row.status, row.outcome, row.cost_usd or 0)
            output = values.loads(
                (await waiter.result(self._ledger.read(item_rows.values_of, row.id))).output
            )
        else:
            assert self._store is not None
            found = self._store.load(element.id)
            if found is None and element.legacy_id and self._store.load(element.legacy_id):
                warn_of_legacy_elements()
            # A custom store need not give the output back. Driving the body again recovers it.
            keeps_output = isinstance(self._store, MemoryStore | FileStore)
            if found is None or found.status != "completed" or (found.output is None and not keeps_output):
                return _NEW
            self.progress.add(found.status, found.worst_outcome_status, 0)
            output = found.output
        return values.restore_classes(output, self._agent.hints.get("return"))


def _off_loop(run: Callable[[], T]) -> T:
    """Call something that runs an event loop, on another thread if this one already has its own."""
    return run() if running_loop() is None else in_thread(run, name="papayya-map").result()
