"""A call of `map` inside an item. Each element gets a child item, which every later attempt finds again."""

import asyncio
import builtins
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from papayya._fences import Fence
from papayya._ledger.commands import caller_runs, children
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, map_rows
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._ledger.rows.run_rows import RunRow
from papayya._serialization import digests, values
from papayya._statuses import FINISHED, ItemStatus
from papayya._util.display_text import counted
from papayya.client._local_runs.element_ids import Element, ElementIdentifier
from papayya.client._local_runs.element_queue import ElementQueue
from papayya.client._local_runs.local_run import LocalRun
from papayya.client._local_runs.map_identity import identify_call
from papayya.client._local_runs.run_pass import Parked
from papayya.client.item_factory import describe_item
from papayya.durable import active_context
from papayya.durable._attempt.backend import AttemptStatus, Ending, encode_input
from papayya.durable._attempt.body_runner import pause_for
from papayya.durable._attempt.open_waits import OpenWait
from papayya.durable._records import entries, failures, ledger_rows
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import Step
from papayya.durable._steps.waiter import Raised, Waiter
from papayya.durable._waits.parking import stay_dormant, wait_until
from papayya.durable.active_context import Frame
from papayya.durable.agent_spec import AgentSpec, CallStyle
from papayya.durable.decorators import mark_degraded
from papayya.errors import ItemCancelled, NonRetriable, SetupError
from papayya.workflows.messages import agent_queue

_PAGE_ITEMS = 500
_PAGE_CHARACTERS = 8 * 2**20

T = TypeVar("T")
Identify = Callable[[Iterable[Any], bool], Iterator[Element]]
"""Identifies the given elements. Its second argument says whether earlier attempts left any children."""


class ChildRun(LocalRun):
    """Runs the children on the workers that have their agent or, if none has, in this process.

    The parent records two inline steps. `papayya.map` gives the call its key, from which the ids of the run
    and of the children derive. `papayya.children` records how the children did, and fails if `map` raises.
    The children's outputs are read from their own items.
    """

    def __init__(self, parent: Frame, agent: AgentSpec, run: RunRow, call_style: CallStyle | None) -> None:
        super().__init__(agent, run, call_style=call_style)
        link = parent.attempt.backend.link
        assert link is not None and parent.item is not None
        self._parent, self._scope, self._handle, self._link = parent.attempt, parent.scope, parent.item, link
        self._known: dict[str, ItemRow] = {}
        """The children that earlier attempts left, by id."""
        self._keys: dict[str, str] = {}
        """The key of each element that has been read, by its child's id, in order."""

    async def results(
        self, given: Iterable[Any], identify: Identify, waiter: Waiter, *, concurrency: int, keep_going: bool
    ) -> list[Any] | Raised:
        """Return each child's output, or with `keep_going` its exception."""
        given, key, label = await identify_call(self._handle, self._agent, given, waiter)
        self.id, self.identities = map_rows.run_id_for(self._parent.id, key), ElementIdentifier(key)
        self._run, step = dataclasses.replace(self._run, id=self.id), self._scope.name(label, 1)
        is_served = entries.can_serve(recorded := self._parent.records.latest.get(step))
        if not (recorded and is_served and call_notes(recorded).error):
            self._call = map_rows.MapRow(
                run_id=self.id,
                call_key=key,
                step=step,
                concurrency=min(concurrency, 2**31 - 1),
                keeps_going=keep_going,
                limit_nanos=self._parent.limits.budget_nanos,
                retried_for=entries.execution_of(recorded) if recorded and not is_served else None,
            )
            if await self._take_up(waiter):
                await stay_dormant(self._parent, self._wait(), waiter)
            elements = builtins.map(self._as_child, identify(given, bool(self._known)))
            return await self._record_end(label, await self._run_all(elements, waiter), waiter)
        return await self._record_end(label, [], waiter)

    async def _record_end(
        self, label: str, outcome: list[Any] | Raised, waiter: Waiter
    ) -> list[Any] | Raised:
        rows = await self._children(waiter)
        cost = CallNotes(children={self.id: sum(row.cost_nanos for row in rows)})
        rows = [row for row in rows if not row.superseded]
        bad = [row for row in rows if not row.worked]

        def conclude(agent: str) -> dict[str, Any]:
            if (meter := active_context.meter()) is not None:
                meter.notes |= cost
            if isinstance(outcome, Raised):
                raise outcome.error
            if bad:
                mark_degraded(
                    f"{len(bad)} of {len(rows)} children of {agent} did not work: {bad[0].full_reason}"
                )
            return {"run_id": self.id, "children": len(rows), "not_ok": len(bad)}

        step = Step(label=label, fn=conclude, key=self.id, inline=True, internal=True, retries=0)
        summary = await step_runner.execute(self._handle, step, (self._agent.name,), {}, waiter)
        return summary if isinstance(summary, Raised) else outcome

    # Running the children

    async def _take_up(self, waiter: Waiter) -> bool:
        """Create the children's run or find it again, and let the children go on that the parent held up.

        Returns whether an earlier attempt abandoned the call.
        """
        room = self._parent.room_of_agents(self.id)
        begun = await waiter.result(self._link.write(children.begin, self._run, self._call, room))
        self._call, self._known = begun.call, {row.id: row for row in begun.children}
        await waiter.result(self._link.start_workflows(begun.resumed))
        return begun.was_abandoned

    async def _run_all(self, elements: Iterator[Element], waiter: Waiter) -> list[Any] | Raised:
        """Return the results, or the exception that the call fails with. Raises whatever stops the parent."""
        try:
            first = list(itertools.islice(elements, 1))
            elements = itertools.chain(first, elements)
            if self._call.on_workers or (first and await self._goes_to_workers(first[0], waiter)):
                results = await self._run_on_workers(elements, waiter)
            else:
                results = await self._run_here(elements, waiter)
                await self._supersede_others(waiter)
        except asyncio.CancelledError:
            if self._parent.ending is None:
                self._link.write(children.leave, self.id, is_abandoned=True)
            raise
        except Exception as error:
            await self._parent.raise_if_stopped(self._scope, waiter)
            if pause_for(error) or isinstance(error, SetupError):
                raise
            await waiter.result(self._link.write(children.leave, self.id))
            return Raised(error)
        await waiter.result(self._link.write(children.leave, self.id))
        return results

    async def _goes_to_workers(self, first: Element, waiter: Waiter) -> bool:
        if self._call_style is None or encode_input(first.value) is None:
            return False
        served = await self._read(hosts.served_queues, waiter)
        return agent_queue(self._connections.settings.task_queue, self._agent.name) in served

    async def _run_here(self, elements: Iterable[Element], waiter: Waiter) -> list[Any]:
        how: dict[str, Any] = {"concurrency": self._call.concurrency, "keep_going": self._call.keeps_going}
        self._parent.backend.show_waiting(f"running its children of {self._agent.name} in its own process")
        try:
            with self._parent.waits.hosting_children():
                return await self.run_async(elements, **how) if waiter.is_async else self.run(elements, **how)
        except Exception as error:
            if pause_for(error) and self._parent.ending is None:
                await self._pause_with_children(waiter, is_refused=getattr(error, "run_id", None) == self.id)
            raise
        finally:
            self._parent.backend.show_waiting(None)

    async def _pause_with_children(self, waiter: Waiter, *, is_refused: bool) -> None:
        """Stop the parent for the reason that has stopped the children in its own process."""
        violation = await self._read(functools.partial(children.obstacle, always=True), waiter, self.id)
        if violation is not None:
            self._parent.count_map(self.id, sum(row.cost_nanos for row in await self._children(waiter)))
            self._parent.park(violation)
        elif (
            self._parent.on_worker
            and not self._call.on_workers
            and all(call.repeatable for call in self._wait().enclosing)
        ):
            if not is_refused:  # A child has paused by itself, and a person has to act on that child.
                await self._wait_for_children(waiter)
            # The elements have been read, so only a new attempt can go over them again.
            self._parent.stop(Ending(status=AttemptStatus.RELEASED, reason="its children can go on"))
        else:
            return
        await self._parent.calls.halt(self._scope, waiter)

    async def _run_on_workers(self, elements: Iterator[Element], waiter: Waiter) -> list[Any]:
        self._call = dataclasses.replace(self._call, on_workers=True)
        own_results = await self._submit(elements, waiter)
        await self._supersede_others(waiter)
        while True:
            await self._wait_for_children(waiter)
            found = await self._read(item_rows.with_values, waiter, list(self._keys))
            results = {row.id: self._result_of(row, stored) for row, stored in found if _has_ended(row)}
            results |= own_results
            ordered = [results.get(id) for id in self._keys]
            if not self._call.keeps_going and (
                failed := [each for each in ordered if isinstance(each, Raised)]
            ):
                raise failed[0].error
            if len(results) == len(self._keys):
                return [each.error if isinstance(each, Raised) else each for each in ordered]
            if violation := await self._read(children.obstacle, waiter, self.id):
                self._parent.count_map(self.id, sum(row.cost_nanos for row, _ in found))
                self._parent.park(violation)
                await self._parent.calls.halt(self._scope, waiter)
            await self._take_up(waiter)

    async def _submit(self, elements: Iterator[Element], waiter: Waiter) -> dict[str, Any]:
        """Store the new children. An element that cannot be stored runs here, and its result is returned."""
        page, characters, own_results, submitted = list[tuple[ItemRow, str]](), 0, {}, []
        is_settled = self._call.elements not in (None, map_rows.DIVERGED)
        for position, element in enumerate(elements):
            known = self._known.get(element.id)
            if known is not None and known.submitted:
                submitted.append(element.id)
            elif (input := encode_input(element.value)) is None:
                [own_results[element.id]] = await self._run_here([element], waiter)
            else:
                submitted.append(element.id)
                if known is None or known.status != ItemStatus.COMPLETED:
                    page.append((self._row_for(element, position), input))
                characters += len(input)
            if not is_settled and (len(page) >= _PAGE_ITEMS or characters >= _PAGE_CHARACTERS):
                await waiter.result(self._link.write(children.submit, self._call, page))
                page, characters = [], 0
        digest = digests.digest(sorted(submitted))
        if is_settled and digest != self._call.elements:
            await self._pause_as_diverged(waiter)
        self._call = dataclasses.replace(self._call, elements=self._call.elements or digest)
        for start in range(0, len(page) or 1, _PAGE_ITEMS):
            await waiter.result(
                self._link.write(children.submit, self._call, page[start : start + _PAGE_ITEMS])
            )
        return own_results

    async def _pause_as_diverged(self, waiter: Waiter) -> None:
        """The children's results belong to other elements. A person must choose to run these instead."""
        diverged = dataclasses.replace(self._call, elements=map_rows.DIVERGED)
        await waiter.result(self._link.write(children.submit, diverged, []))
        reason = (
            f"diverged: the map of {self._agent.name} has other elements than those that its children were "
            "given. Make its elements in a step. Resume the item to run the new elements"
        )
        self._parent.stop(Ending(status=ItemStatus.PAUSED, reason=reason, pause_reason="diverged"))
        await self._parent.calls.halt(self._scope, waiter)

    def _wait(self) -> OpenWait:
        is_batched = self._parent.batches is not None
        is_for_all = self._call.on_workers or is_batched
        what = counted(len(self._keys), "child item") if is_for_all else "a paused child item"
        reason = f"waiting for {what} of {self._agent.name}"
        # If the elements differ in each attempt, parking would only lose the children again.
        in_place = self._call.elements == map_rows.DIVERGED
        return OpenWait(
            reason=reason, scope=self._scope, id=self.id, in_place=in_place, for_provider=is_batched
        )

    async def _wait_for_children(self, waiter: Waiter) -> None:
        async def is_over() -> bool | None:
            if (starting := await waiter.result(self._link.write(children.check, self.id))) is None:
                return True
            await waiter.result(self._link.start_workflows(starting))
            return None

        with active_context.slot_lent():
            await wait_until(self._parent, self._wait(), is_over, waiter)

    async def _supersede_others(self, waiter: Waiter) -> None:
        """Leave out of the run the children of elements that an earlier attempt had, and this one has not."""
        wanted = {id: id not in self._keys for id in self._known}
        if changed := {id: flag for id, flag in wanted.items() if flag != self._known[id].superseded}:
            await waiter.result(self._link.write(children.set_superseded, changed))

    # The children's items

    def has_item(self, id: str) -> bool:
        return map_rows.child_id_for(self.id, id) in self._known

    def _as_child(self, element: Element) -> Element:
        id = map_rows.child_id_for(self.id, element.id)
        self._keys[id] = element.id
        tenant = element.partition_key or self._parent.checkpoint.partition_key
        return dataclasses.replace(element, id=id, partition_key=tenant, legacy_id=None)

    def _row_fields(self, element: Element) -> dict[str, Any]:
        root_id = self._link.row.root_id or self._parent.id
        return {"parent_id": self._parent.id, "root_id": root_id, "element_key": self._keys[element.id]}

    def _row_for(self, element: Element, position: int) -> ItemRow:
        return dataclasses.replace(
            ledger_rows.item_row(describe_item(self._config_for(element), None)),
            status=ItemStatus.QUEUED,
            submitted=True,
            call_style="element",
            task_queue=self._connections.settings.task_queue,
            model=self._agent.model or None,
            queue_position=position,
            **self._row_fields(element),
        )

    def _result_of(self, row: ItemRow, stored: ItemValues) -> Any:
        if row.status == ItemStatus.COMPLETED:
            return values.restore_classes(values.loads(stored.output), self._agent.hints.get("return"))
        if row.status == ItemStatus.CANCELLED:
            return Raised(ItemCancelled(f"Child item {row.id!r} was cancelled: {row.reason}."))
        if stored.exception is None:
            return Raised(NonRetriable(stored.error))
        return Raised(failures.decode_exception(json.loads(stored.exception)))

    async def _children(self, waiter: Waiter) -> list[ItemRow]:
        return (await self._read(functools.partial(item_rows.search, run_id=self.id), waiter))[::-1]

    async def _read(self, operation: Callable[..., T], waiter: Waiter, *args: Any) -> T:
        self._ledger = self._ledger or await self._connections.call(self._connections.ledger(), waiter)
        return await waiter.result(self._ledger.read_with_retry(operation, *args))

    # `LocalRun` calls these for children that run in this process.

    async def begin(self, waiter: Waiter) -> None:
        """`_take_up` has created the run."""
        self._ledger = await self._connections.call(self._connections.ledger(), waiter)

    async def end(self, waiter: Waiter) -> None:
        """`_run_all` ends the run."""

    async def look_for_woken(self, queue: ElementQueue, waiter: Waiter, *, is_idle: bool) -> bool:
        """The parent parks while all that is left of its children waits for batches."""
        if is_idle:
            with self._parent.waits.hosting_children(-1):
                await self._wait_for_children(waiter)
        waiting = await self._read(caller_runs.waiting_for_batches, waiter, self.id, None)
        return queue.keep_waiting(list(queue.waiting), waiting or set())

    async def process(self, element: Element, queue: ElementQueue, waiter: Waiter) -> Any:
        known = self._known.get(element.id)
        if known and known.fence == Fence.WAIT and self._parent.batches and element.id not in queue.returning:
            return Parked()
        if known is not None and _has_ended(known):
            return self._result_of(known, await self._read(item_rows.values_of, waiter, known.id))
        return await super().process(element, queue, waiter)


def _has_ended(row: ItemRow) -> bool:
    """A failed child that is due to be tried again has not."""
    return row.status in FINISHED and not row.awaits_admission
