"""Carries out an erasure, in an order that lets it be repeated after an interruption at any point.

The items are chosen and stopped first. Their workflows and whatever they wrote elsewhere go next, and the
items themselves last, because everything else is found through them.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from papayya._control import child_workflows, operator_actions
from papayya._ledger.people_tables import session_owners
from papayya._ledger.reuse_tables import replies, source_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._serialization import previews, values
from papayya._statuses import OPEN
from papayya._util.display_text import counted
from papayya._util.options import MustBe, check_value
from papayya._util.threads import in_thread
from papayya.client._erasure import (
    inventory,
    item_removal,
    quotations,
    report_removal,
    sqlite_files,
    store_removal,
    workflow_removal,
)
from papayya.client._erasure.inventory import Erased, Inventory
from papayya.client._erasure.subject import Subject, owners_of
from papayya.client._erasure.survey import pages
from papayya.client._erasure.workflow_removal import Execution
from papayya.client.resources.base import Blocking, Resource, as_bad_request, blocking
from papayya.client.resources.schedules import AsyncSchedules
from papayya.errors import ItemBusy
from papayya.worker._dev_server.server_folder import ServerFolder

DEFAULT_TIMEOUT = 120

_LOOK_SECONDS = 0.1
_Flag = Annotated[bool, MustBe("True or False")]
_Seconds = Annotated[float, MustBe("a number of seconds, zero or more", ge=0)]


class AsyncEraser(Resource):
    """Has the method `client.aio.erase`."""

    async def erase(
        self,
        *,
        user_id: str | None = None,
        partition_key: str | None = None,
        item_id: str | None = None,
        session_id: str | None = None,
        dry_run: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Erased:
        """Delete a person's or a tenant's items, sessions, memories, traces and workflows, for good.

        Open items are cancelled first. Only anonymous cost totals are kept. If several ids are given, what is
        erased has to match them all. After an interruption or an error, call it again with the same ids.

        Args:
            user_id: The user, as given to an `Agent`, or under the key `user_id` of an input or metadata.
            partition_key: The tenant.
            item_id: Your own key for items, in any run, or one item's id.
            session_id: A session, which is erased with the items and traces of its turns.
            dry_run: Only count, and change nothing.
            timeout: The most seconds to wait for steps in flight, and for Temporal to delete the workflows.

        Returns:
            The counts of what was removed, and the ids of what was kept because others share it.

        Raises:
            PapayyaAPIError: 400 for a bad argument. 409 if a step was still running when the time was up. Its
                item is cancelled, and everything else has been erased.

        Example:
            ```python
            print(client.erase(user_id="ann", dry_run=True))
            client.erase(user_id="ann")
            ```
        """
        subject = Subject(
            user_id=user_id, partition_key=partition_key, item_id=item_id, session_id=session_id
        )
        with as_bad_request():
            check_value("dry_run", dry_run, _Flag)
            check_value("timeout", timeout, _Seconds)
        erasure = self._sibling(_Erasure)
        return await (erasure.count(subject) if dry_run else erasure.carry_out(subject, timeout))


class Eraser(Blocking):
    """Has the method `client.erase`."""

    _async_class = AsyncEraser
    erase = blocking(AsyncEraser.erase)


class _Erasure(Resource):
    async def count(self, subject: Subject) -> Erased:
        schedules, found = await self._schedules_of(subject), await self._read(inventory.take, subject)
        histories = await self._histories(subject, found, schedules)
        return found.report | {"schedules": len(schedules), "workflows": len(histories)}

    async def carry_out(self, subject: Subject, seconds: float) -> Erased:
        workflows, deadline = await self._workflows(), time.monotonic() + seconds
        for id in (schedules := await self._schedules_of(subject)):
            await self._sibling(AsyncSchedules).disable(id)
        found, cancelled = await self._stop(subject, deadline)
        await self._call(self._tell_others(found, cancelled))
        hosted = await self._read(item_removal.hosted, found.item_ids)
        histories = await self._histories(subject, found, schedules)
        await self._call(workflow_removal.delete(workflows, histories))
        for id in schedules:
            await self._call(workflow_removal.delete_schedule(workflows, id))
        await self._delete_stored(subject, found)
        pending = await self._call(workflow_removal.wait_until_gone(workflows, histories, deadline))
        await self._delete_refused_starts({*found.item_ids, *(each.id for each in histories)})
        busy = await self._delete_items(found, hosted)
        # A process that had read an item just before it was cancelled may have started its workflow since.
        late = await self._call(workflow_removal.of_work(workflows, cancelled, [])) - histories
        await self._call(workflow_removal.delete(workflows, late))
        pending += await self._call(workflow_removal.wait_until_gone(workflows, late, deadline))
        await self._rewrite_files()
        if busy:
            raise ItemBusy(
                f"The erasure is not finished: {counted(len(busy), 'item')} could not be deleted, such as "
                f"{min(busy)!r}, because a step is still running. Wait for that step to end or stop its "
                "process, and repeat the erasure."
            )
        return found.report | {
            "open_items": len(cancelled),
            "schedules": len(schedules),
            "workflows": len(histories | late),
            "workflows_pending": pending,
        }

    async def _schedules_of(self, subject: Subject) -> list[str]:
        """The schedules that would submit the user's text again. Their items have no tenant and no key."""
        if subject.given.keys() != {"user_id"}:
            return []
        return [
            each["id"]
            for each in await self._sibling(AsyncSchedules).list()
            if owners_of(previews.plain(values.encode_lossy(each["input"]))) == {subject.user_id}
        ]

    async def _histories(self, subject: Subject, found: Inventory, schedules: list[str]) -> set[Execution]:
        workflows = await self._workflows()
        histories = await self._call(workflow_removal.of_work(workflows, found.work.items, found.work.runs))
        for id in schedules:
            histories |= await self._call(workflow_removal.of_schedule(workflows, id))
        return histories | await self._call(workflow_removal.of_pruned_items(workflows, subject))

    async def _stop(self, subject: Subject, deadline: float) -> tuple[Inventory, list[ItemRow]]:
        """Cancel the subject's open items, and wait until their hosts have recorded the steps in flight.

        Returns what there then is to delete, and the items that were cancelled.
        """
        cancelled: dict[str, ItemRow] = {}
        is_last = False
        while True:
            found = await self._read(inventory.take, subject)
            await self._write_pages(item_removal.end_runs, (run.id for run in found.work.runs))
            await self._write_pages(
                functools.partial(item_removal.stop, request=subject.digest), found.item_ids
            )
            cancelled |= {row.id: row for row in found.work.items if row.status in OPEN}
            moving = [row.id for row in found.work.items if row.status in OPEN or row.host_id]
            if is_last or not moving:
                return found, list(cancelled.values())
            while await self._read(item_removal.hosted, moving) and time.monotonic() < deadline:
                await self._call(asyncio.sleep(_LOOK_SECONDS))
            is_last = time.monotonic() >= deadline

    async def _tell_others(self, found: Inventory, cancelled: list[ItemRow]) -> None:
        """Do what the cancelled items' workflows would have done for the parents and runs that go on."""
        workflows, ids = await self._connections.workflows(), set(found.item_ids)
        children = {row.run_id: row for row in found.work.items if row.parent_id and row.parent_id not in ids}
        for row in children.values():
            await child_workflows.follow_up(workflows, row, is_repeat=True)
        for run_id in {row.run_id for row in cancelled if row.run_id != row.id}:
            await operator_actions.wake_run(workflows, run_id, with_batches=False)

    async def _delete_stored(self, subject: Subject, found: Inventory) -> None:
        stored = found.stored
        await self._write_pages(store_removal.delete_memories, stored.memories)
        await self._write_pages(store_removal.delete_spaces, stored.spaces)
        await self._write_pages(store_removal.delete_cache_entries, stored.cache_entries)
        await self._write_pages(store_removal.delete_sessions, stored.sessions)
        shared = (key for key in stored.messages if key[0] in stored.shared_sessions)
        await self._write_pages(store_removal.delete_messages, shared)
        for column, keys in (
            (session_owners.c.session, stored.disowned_sessions),
            (replies.c.number, stored.reply_copies),
            (source_rows.c.item, stored.source_rows),
        ):
            await self._write_pages(functools.partial(store_removal.delete_rows, column=column), keys)
        await self._write_pages(quotations.delete_history, found.readers)
        await self._write_pages(item_removal.forget_creators, found.orphans)
        if found.report["eval_cases"]:
            await self._write(report_removal.delete, subject, set(found.item_ids))
        if subject.given.keys() == {"partition_key"}:
            await self._write(store_removal.delete_starts, subject.given["partition_key"])

    async def _delete_items(self, found: Inventory, hosted: set[str]) -> set[str]:
        """Returns the items that are still running. Their families stay too, so that costs add up."""
        rows, busy = found.work.items, set(hosted)
        families = {row.root_id or row.id for row in rows if row.id in hosted}
        for page in pages(row.id for row in rows if (row.root_id or row.id) not in families):
            busy |= await self._write(item_removal.delete, page)
        return busy

    async def _write_pages(self, operation: Callable[..., None], keys: Iterable[Any]) -> None:
        for page in pages(keys):
            await self._write(operation, page)

    async def _delete_refused_starts(self, ids: set[str]) -> None:
        if self._connections.embedded and ids:
            file = ServerFolder(self._settings.home).database
            await self._in_thread(sqlite_files.delete_refused_starts, file, ids)

    async def _rewrite_files(self) -> None:
        """This is done even if nothing was found, since an earlier erasure may have been cut off here."""
        if (ledger := await self._call(self._connections.ledger())).is_sqlite:
            await self._in_thread(sqlite_files.rewrite, Path(ledger.location))
        if self._connections.embedded:
            await self._in_thread(sqlite_files.rewrite, ServerFolder(self._settings.home).database)

    async def _in_thread(self, work: Callable[..., None], *arguments: Any) -> None:
        await self._waiter.result(in_thread(lambda: work(*arguments), name="papayya-erase"))
