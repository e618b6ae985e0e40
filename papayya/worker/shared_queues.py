"""Decides whether a host polls the task queues that all hosts share.

Workers always do. A caller does only while no worker is up, because its own workflows must run somewhere.
So a script that is pointed at production neither runs other people's workflows nor sends their webhooks.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any

from temporalio.worker import PatchActivationInput

from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.ownership import fleet
from papayya.errors import SetupError
from papayya.worker import codec_check
from papayya.workflows.data_converter import CODEC_REMEDY
from papayya.workflows.patches import PATCHES

_CHECK_SECONDS = 1

Stop = Callable[[], Coroutine[Any, Any, None]]
Start = Callable[[], Stop]
"""Starts polling a task queue, and returns the function that stops it."""

_pollers: dict[tuple[object, ...], "SharedQueues"] = {}
"""Who polls each task queue through each connection. Temporal's SDK allows only one poller for the pair, and
a `WorkerPlugin` shares its connection with the process's direct calls."""


class SharedQueues:
    """`notifications` is `None` in a process that has no webhook."""

    def __init__(
        self, workflows: WorkflowClient, host_id: str, items: Start, notifications: Start | None
    ) -> None:
        self._workflows, self._items, self._notifications = workflows, items, notifications
        self._member = fleet.Member(
            host=host_id,
            task_queue=workflows.task_queue,
            is_worker=False,
            has_webhook=notifications is not None,
            has_codec=workflows.temporal.data_converter.payload_codec is not None,
            patches=PATCHES,
        )
        self._polling: dict[Start, Stop] = {}
        self._usable_patches: frozenset[str] = frozenset()
        self._lock = asyncio.Lock()

    @property
    def is_worker(self) -> bool:
        return self._member.is_worker

    @property
    def sends_notifications(self) -> bool:
        return self._notifications in self._polling

    def may_patch(self, input: PatchActivationInput) -> bool:
        """Hold a patch back while a host that could not replay it may be given the workflow."""
        return input.patch_id not in PATCHES or input.patch_id in self._usable_patches

    async def start(self, *, is_worker: bool) -> None:
        """Join the task queue. Raises `SetupError` for a caller whose payloads the workers could not read."""
        workflows, queue = self._workflows, self._workflows.task_queue
        self._member = dataclasses.replace(self._member, is_worker=is_worker)
        workers = (await workflows.ledger.read(fleet.roster, queue)).workers
        if is_worker or not workers:
            if self._member.has_codec:
                sample = await codec_check.sample_of(workflows.temporal)
                await workflows.ledger.write(fleet.set_codec_sample, queue, sample)
        elif workflows.encodes and not any(each.has_codec for each in workers):
            raise SetupError(
                f"This process has a payload codec, and the workers of the task queue {queue!r} have none. "
                f"{CODEC_REMEDY}"
            )
        await workflows.ledger.write(fleet.join, self._member)
        await self._adjust()

    async def keep_adjusting(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(LedgerUnavailable):  # The lease's renewal reports an outage.
                await self._adjust()

    async def _adjust(self) -> None:
        async with self._lock:
            ledger, me = self._workflows.ledger, self._member
            workers, in_charge = await ledger.read(fleet.roster, me.task_queue)
            workers = [] if me.is_worker else workers
            if not workers and me not in in_charge:  # The row is deleted after a long loss of the lease.
                await ledger.write(fleet.join, self._member)
            self._usable_patches = PATCHES.intersection(*(each.patches for each in in_charge))
            await self._set(self._items, not workers)
            if self._notifications is not None:
                await self._set(self._notifications, not any(each.has_webhook for each in workers))

    async def _set(self, start: Start, is_wanted: bool) -> None:
        key = (self._workflows.temporal.service_client, self._member.task_queue, start is self._items)
        if is_wanted and start not in self._polling and _pollers.setdefault(key, self) is self:
            self._polling[start] = start()
        elif not is_wanted and start in self._polling:
            await self._polling.pop(start)()
            _pollers.pop(key, None)

    def leave(self) -> None:
        """Let the other hosts of this process poll. Call it once this host's workers have shut down."""
        for key, poller in list(_pollers.items()):
            if poller is self:
                del _pollers[key]
