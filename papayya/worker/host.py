"""The host: what makes a process able to run items' bodies."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from papayya.activities.callbacks import Callbacks
from papayya.activities.heartbeat import BEAT_SECONDS
from papayya.activities.item import Activities
from papayya.activities.link import Link
from papayya.activities.outages import OutageInterceptor
from papayya.activities.run import RunActivities
from papayya.activities.site import Site
from papayya.db import claims, hosts, leases, room
from papayya.db.claims import Claim
from papayya.db.items import ItemRow
from papayya.db.ledger import LedgerUnavailable
from papayya.db.room import TenantLimits
from papayya.durable import rows
from papayya.durable.drive import Drive
from papayya.durable.gate import Ending
from papayya.durable.types import RunCheckpoint
from papayya.errors import ItemBusy, WorkloadPaused
from papayya.fences import Trip
from papayya.threads import post, result_of, spawn
from papayya.worker import suspects
from papayya.workflows import messages
from papayya.workflows.fences import FenceInterceptor
from papayya.workflows.item import ItemWorkflow
from papayya.workflows.run import FireWorkflow, RunWorkflow

logger = logging.getLogger("papayya")

_TICK_SECONDS = 1
_RENEW_SECONDS = hosts.LEASE_SECONDS / 4
_ROOM_SECONDS = 0.2
_CACHED_WORKFLOWS = 5000
_POLLERS = PollerBehaviorSimpleMaximum(32)
"""A task that finds no poll waiting is written to the server's database, and read back."""


class Host:
    """Holds a lease, polls the shared queue and one of its own, and keeps the items it has claimed."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.id = f"{os.getpid()}@{socket.gethostname()}-{secrets.token_hex(3)}"
        self.links: dict[str, Link] = {}
        self.activities = Activities(site, self.id, self.links)
        self.agent_queues: dict[str, int] = {}
        """Those that it serves as a worker, with its slots for each."""
        self.on_offer: Callable[[dict[str, Any]], Awaitable[dict[str, Any] | None]] | None = None
        """A worker's answer when a workflow task in this process offers it a new item."""
        self.leaving: Ending | None = None
        """Set once the host takes no more items."""
        self._parting: set[Drive] = set()
        """Released in the ledger, with their workflows yet to hear."""
        self._waits_told: set[str] = set()
        self._workers: list[Worker] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        site, runs = self.site, RunActivities(self.site)
        await result_of(site.ledger.write(hosts.renew, self.id, {}))
        self.poll(
            site.task_queue,
            workflows=[ItemWorkflow, RunWorkflow, FireWorkflow],
            activities=[
                *(self.activities.settle, self.activities.park, self._offer, Callbacks(site).send),
                *(runs.feed, runs.resume, runs.cancel, runs.submit),
            ],
            max_concurrent_activities=10_000,
            workflow_runner=UnsandboxedWorkflowRunner(),
            workflow_task_executor=_OnLoop(),
            max_cached_workflows=_CACHED_WORKFLOWS,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            workflow_task_poller_behavior=_POLLERS,
            nonsticky_to_sticky_poll_ratio=0.05,  # A frozen host's polls swallow tasks that others could do.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        )
        self.poll(
            messages.host_queue(site.task_queue, self.id),
            activities=[self.activities.step, self.activities.drive],
            max_concurrent_activities=1_000_000,
            activity_task_poller_behavior=_POLLERS,
        )
        self._tasks = [spawn(self._keep_lease()), spawn(self._watch_items())]

    @activity.defn(name=messages.OFFER)
    async def _offer(self, order: dict[str, Any]) -> dict[str, Any] | None:
        return await self.on_offer(order) if self.on_offer else None

    def poll(self, task_queue: str, **options: Any) -> Worker:
        worker = Worker(
            self.site.temporal,
            task_queue=task_queue,
            interceptors=[FenceInterceptor(), OutageInterceptor()],
            build_id="papayya",  # The default is a hash of every loaded module, which is slow.
            max_heartbeat_throttle_interval=timedelta(seconds=BEAT_SECONDS / 2),
            **options,
        )
        self._workers.append(worker)
        spawn(worker.run())
        return worker

    async def open(
        self, link: Link, new: ItemRow, input: str | None, shown: Any, limits: TenantLimits
    ) -> RunCheckpoint | None:
        """Claim an item for code in this process. Gives its checkpoint, or `None` if it is new."""
        await self._make_way(new.id)
        with self.reserve(new.id, link):
            claim = await self._claim(link.drive, new, input, limits)
            checkpoint = None if claim.created else await self.load(claim.row)
            await self.offer_reuse(link.drive, claim.row)
            self.bind(link, claim)
        link.outbox.announce(shown)
        if self.leaving is not None:
            link.drive.stop(self.leaving)
        await suspects.wait_for_turn(self.site.ledger, link, claim.row)
        return checkpoint

    async def _claim(self, drive: Drive, new: ItemRow, input: str | None, limits: TenantLimits) -> Claim:
        while not (ending := self.leaving or drive.ending):
            asked = self.site.ledger.write(claims.for_caller, new, input, self.id, limits, drive.resuming)
            answer = await result_of(asked)
            if isinstance(answer, Trip):
                raise WorkloadPaused(answer.reason, new.run_id)
            if isinstance(answer, Claim):
                if answer.row.status == "quarantine":
                    with contextlib.suppress(RPCError):  # The workflow also asks when its activity times out.
                        await self.site.inform(answer.row)
                    raise WorkloadPaused(answer.row.reason or answer.row.status, new.id)
                return answer
            if answer.limit not in self._waits_told:
                self._waits_told.add(answer.limit)
                logger.warning("Items of %s are %s.", new.agent, answer.reason)
            await asyncio.sleep(min(answer.seconds, 1 if answer.limit == room.TENANT_RATE else _ROOM_SECONDS))
        raise ending.error(new.id)

    @contextlib.contextmanager
    def reserve(self, id: str, link: Link) -> Iterator[None]:
        """Keep others in this process from an item while it is being claimed."""
        self.links[id] = link
        try:
            yield
        finally:
            if not link.bound:
                del self.links[id]

    def bind(self, link: Link, claim: Claim, on_release: Callable[[], None] = lambda: None) -> None:
        row = claim.row

        def released() -> None:
            del self.links[row.id]
            suspects.lineup().leave(link)
            self._parting.add(link.drive)
            loop = asyncio.get_running_loop()
            link.drive.released.add_done_callback(lambda _: post(loop, self._parting.discard, link.drive))
            on_release()
            if claim.limited:
                spawn(self._wake_next(row))

        link.bind(self.site, row, released)

    async def _wake_next(self, left: ItemRow) -> None:
        with contextlib.suppress(RPCError, LedgerUnavailable):  # Each waiting item has a timer too.
            for row in await result_of(self.site.ledger.write(room.wake_next, left)):
                await self.site.inform(row)

    async def load(self, row: ItemRow) -> RunCheckpoint:
        """The checkpoint of an item just claimed. The claim is undone if it cannot be read."""
        ledger = self.site.ledger
        try:
            if row.unpriced_steps:
                await result_of(ledger.write(rows.reprice_item, row.id))
            checkpoint = await result_of(ledger.read(rows.load_checkpoint, row.id))
        except BaseException:
            ledger.insist(leases.release, leases.Lease(row.id, self.id, row.epoch), leases.Release())
            raise
        assert checkpoint is not None
        return checkpoint

    async def offer_reuse(self, drive: Drive, row: ItemRow) -> None:
        """Give a replay's drive the steps that it may take over from its source."""
        if row.reuse_before:
            drive.reusable = await result_of(self.site.ledger.insist(rows.load_reusable, row))

    async def hand_over(self, ending: Ending, *, now: bool = False) -> None:
        """Take no more items, and let go of each as soon as its steps in flight are recorded."""
        self.leaving = self.leaving or ending
        drives = [link.drive for link in self.links.values() if hasattr(link, "drive")]
        drives += self._parting
        for drive in drives:
            drive.stop(ending, now=now)
        await asyncio.gather(*(result_of(drive.released) for drive in drives), return_exceptions=True)

    async def stop(self) -> None:
        """Let go of everything at once, and stop polling."""
        await self.hand_over(Ending(status="released"), now=True)
        for task in self._tasks:
            task.cancel()
        retired = self.site.ledger.write(hosts.retire, self.id)
        await asyncio.gather(
            result_of(retired), *(w.shutdown() for w in self._workers), return_exceptions=True
        )

    async def _make_way(self, id: str) -> None:
        """A new handle replaces an idle one in the same process, as when a notebook cell is run again."""
        while (other := self.links.get(id)) is not None:
            drive = other.drive if other.bound else None
            if drive is None or (drive.ending is None and (drive.has_body or drive.calls)):
                raise ItemBusy(f"Item {id!r} is already being run in this process. Wait for it to finish.")
            drive.stop(Ending(status="lost"))
            await asyncio.gather(result_of(drive.released), return_exceptions=True)

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await self.renew_lease()

    async def renew_lease(self) -> None:
        await result_of(self.site.ledger.insist(hosts.renew, self.id, self.agent_queues))

    async def _watch_items(self) -> None:
        """Notice what was decided elsewhere: a cancellation, a quarantine, or another host's claim."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            links = [link for link in self.links.values() if link.bound]
            for link in links:
                link.drive.check_duration()
                link.outbox.watch()
            if not links:
                continue
            with contextlib.suppress(LedgerUnavailable):  # `_keep_lease` reports that.
                running = await result_of(self.site.ledger.read(leases.still_running, self.id))
                changed = (link for link in links if running.get(link.lease.item) != link.lease.epoch)
                await asyncio.gather(*(link.check_lease() for link in changed), return_exceptions=True)


class _OnLoop(concurrent.futures.ThreadPoolExecutor):
    """Runs workflow tasks on the host's loop, between its other callbacks.

    They are short and run no user code. A thread pool would cost two thread switches for each, and
    refuses work once the interpreter is exiting, which is when a caller's items are parked.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        loop = asyncio.get_running_loop()
        future: Future[Any] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                try:
                    result = fn(*args, **kwargs)
                finally:
                    asyncio._set_running_loop(loop)  # A workflow installs its own loop, and then clears it.
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        loop.call_soon(run)
        return future
