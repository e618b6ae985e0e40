"""A process's connections to the ledger and to Temporal, and its host."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import json
import os
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from urllib.parse import quote

from temporalio.service import RPCError

from papayya import _runtime
from papayya._control.worker_metrics import Metrics
from papayya._control.workflow_client import WorkflowClient
from papayya._ledger.ledger import Ledger, Operation
from papayya._ledger.limits.capacity import TenantLimits
from papayya._ledger.open_databases import opening
from papayya._runtime import TemporalSetup
from papayya._serialization import digests, previews
from papayya._settings import Settings
from papayya._util.threads import BackgroundLoop, in_thread, program_context, shared_loop, spawn
from papayya.durable._attempt.attempt import ItemAttempt, Opener
from papayya.durable._attempt.backend import OpenedItem, encode_input
from papayya.durable._records import ledger_rows
from papayya.durable._steps.waiter import Waiter, run_sync
from papayya.durable.agent_spec import AgentSpec
from papayya.errors import SetupError
from papayya.worker import temporal_connection
from papayya.worker._dev_server.server_folder import ServerFolder, ServerState, use_server
from papayya.worker._upkeep.ledger_copy_guard import refuse_a_second_copy
from papayya.worker.shutdown import hand_over_on_sigterm, stop_at_exit

if TYPE_CHECKING:  # A command that only reads need not import Temporal's worker.
    from papayya.worker.host import Host

P = ParamSpec("P")
T = TypeVar("T")


_connections: dict[tuple[int, Settings], Connections] = {}
"""The key has the process id, so that a forked child never uses its parent's connections."""


class Connections:
    """The ledger, the workflow client and the host for one project's settings. Each is made on first use.

    The coroutines here must run on the `background` loop, so pass them to `run` or `call`.
    """

    def __init__(self, settings: Settings, setup: TemporalSetup | None = None) -> None:
        """`setup` takes the place of what `configure` was given."""
        self.settings, self._own_setup = settings, setup
        self._made: dict[str, asyncio.Task[Any]] = {}

    @classmethod
    def of(cls, settings: Settings) -> Connections:
        """The one instance that this process has for these settings."""
        return _connections.setdefault((os.getpid(), settings), cls(settings))

    @classmethod
    def current(cls) -> Connections:
        """Return the connections for the settings that the environment has now."""
        return cls.of(Settings.load())

    @property
    def background(self) -> BackgroundLoop:
        return shared_loop("papayya")

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Block until the work is done. It is safe on any other thread, even one with a running loop."""
        result: T = run_sync(functools.partial(self.call, work))
        return result

    async def call(self, work: Coroutine[Any, Any, T], waiter: Waiter) -> T:
        """Like `run`, for a caller that may be async."""
        future = self._submit(work)
        try:
            return await waiter.result(future)
        except RPCError as error:
            raise temporal_connection.unreachable(self.address, error) from None
        finally:
            future.cancel()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start the work where the program's interceptors can see its context, such as the current span."""
        if self.setup == TemporalSetup():
            return self.background.submit(work)
        return program_context().run(self.background.submit, work, with_context=True)

    def read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a read on the ledger, and block until it has answered."""
        return self.run(self.ledger()).read(operation, *args, **kwargs).result()

    @property
    def setup(self) -> TemporalSetup:
        return self._own_setup or _runtime.current().temporal

    @functools.cached_property
    def _environment_options(self) -> dict[str, Any]:
        return temporal_connection.temporal_options(self.settings)

    @property
    def _uses_ready_client(self) -> bool:
        return self.setup.client is not None and not self.settings.has_own_server

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `Client.connect`. There are none for a ready client."""
        return {} if self._uses_ready_client else self._environment_options

    @property
    def embedded(self) -> bool:
        return not self._uses_ready_client and "target_host" not in self.options

    @property
    def address(self) -> str:
        if self.embedded:
            return str(ServerFolder(self.settings.home).read().address)
        return temporal_connection.destination(self.options, self.setup)[0]

    @property
    def namespace(self) -> str:
        return "default" if self.embedded else temporal_connection.destination(self.options, self.setup)[1]

    def ui_url(self, *, item: str | None = None, run: str | None = None) -> str | None:
        """A link into Temporal's Web UI, if its address is known."""
        base = os.environ.get("PAPAYYA_TEMPORAL_UI", "").rstrip("/")
        if not base and self.embedded:
            base = ServerFolder(self.settings.home).read().ui_url
        if not base or (item is None and run is None):
            return base or None
        workflows = f"{base}/namespaces/{quote(self.namespace, safe='')}/workflows"
        if item is not None:
            return f"{workflows}/{quote(item, safe='')}"
        return f"{workflows}?query={quote(f'PapayyaRun={json.dumps(run)}', safe='')}"

    async def ledger(self) -> Ledger:
        return await self._once("ledger", self._open_ledger)

    async def workflows(self) -> WorkflowClient:
        return await self._once("workflows", self._connect)

    async def host(self, *, is_worker: bool = False) -> Host:
        """This process's host. An app may run an item as it is imported, so a caller can become a worker."""
        host = await self._once("host", functools.partial(self._start_host, is_worker))
        if is_worker:
            await host.become_worker()
        return host

    def item_opener(
        self, agent: AgentSpec | None, call_style: str | None, *, identity: Any = None, **fields: Any
    ) -> Opener:
        """The opener for an item that this process calls. With a `call_style`, a worker may take it over.

        `identity` is the part of the input that must be the same when the item's id is used again. By
        default that is all of it. `fields` are more fields of the item's row.
        """
        hand_over_on_sigterm()
        limits = agent.tenant_limits if agent else TenantLimits()

        def opener(attempt: ItemAttempt) -> Future[OpenedItem]:
            given = attempt.checkpoint.input_snapshot
            input, outline = encode_input(given), previews.outline(given if identity is None else identity)
            row = dataclasses.replace(
                ledger_rows.item_row(attempt.checkpoint),
                task_queue=self.settings.task_queue,
                model=agent.model or None if agent else None,
                call_style=None if input is None else call_style,
                input_fingerprint=None if given is None else digests.fingerprint(outline),
                **fields,
            )
            shown = previews.preview(outline, "input")

            async def claim() -> OpenedItem:
                return await (await self.host()).items.claim_for_caller(attempt, row, input, shown, limits)

            return self._submit(claim())

        return opener

    async def _once(self, name: str, make: Callable[[], Awaitable[T]]) -> T:
        """Call `make` once, and keep its result. After a failure, the next caller tries again."""
        task = self._made.get(name)
        if task is None or (task.done() and task.exception() is not None):
            task = self._made[name] = contextvars.Context().run(asyncio.ensure_future, make())
        result: T = task.result() if task.done() else await asyncio.shield(task)
        return result

    async def _open_ledger(self) -> Ledger:
        ledger = await opening(self.settings.database_url, self.settings)
        _runtime.current().is_connected = True
        return ledger

    async def _connect(self) -> WorkflowClient:
        from papayya.worker import codec_check  # It imports Temporal's client.

        temporal_connection.refuse_if_forked()
        # This comes first, so that a bad address for metrics is not reported as Temporal being unreachable.
        metrics = Metrics(temporal_connection.meter(self.setup))
        ledger, options = await self.ledger(), self.options
        if self.embedded:
            self.settings.make_home()
            options = {"target_host": (await self._use_embedded_server()).address}
        elif ledger.is_sqlite:
            use = ledger.id, Path(ledger.location), self.address, self.namespace, self.settings.task_queue
            await in_thread(lambda: refuse_a_second_copy(*use), name="papayya-open")
        client, extensions = await temporal_connection.connect(options, self.setup, embedded=self.embedded)
        await codec_check.check(client, ledger, self.settings.task_queue)
        indexed = await temporal_connection.register_search_attributes(client)
        if self.embedded:
            spawn(self._keep_embedded_server())
        return WorkflowClient(
            ledger=ledger,
            temporal=client,
            task_queue=self.settings.task_queue,
            indexed=indexed,
            metrics=metrics,
            timings=_runtime.current().timings,
            encodes=await codec_check.sample_of(client) is not None,
            worker_extensions=extensions,
        )

    async def _use_embedded_server(self) -> ServerState:
        return await in_thread(lambda: use_server(self.settings.home), name="papayya-open")

    async def _keep_embedded_server(self) -> None:
        """Restart the embedded server's supervisor if it dies. The supervisor restarts the server itself."""
        folder = ServerFolder(self.settings.home)
        while True:
            await asyncio.sleep(2)
            if folder.users.is_dir() and not folder.read().supervised:
                with contextlib.suppress(SetupError):
                    await self._use_embedded_server()

    async def _start_host(self, is_worker: bool) -> Host:
        from papayya.worker.host import Host

        host = Host(await self.workflows())
        await host.start(is_worker=is_worker)
        stop_at_exit(host)
        return host
