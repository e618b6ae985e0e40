"""Adds papayya's worker to a Temporal worker of your own."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from papayya import _runtime
from papayya._runtime import TemporalSetup
from papayya._settings import Settings
from papayya._util.options import Concurrency, check_value
from papayya._util.threads import result_of
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.errors import SetupError, UserError
from papayya.worker.connections import Connections
from papayya.worker.host import Host
from papayya.worker.item_worker import DEFAULT_CONCURRENCY, ItemWorker
from papayya.worker.temporal_connection import PLUGIN_NAME


class WorkerPlugin(SimplePlugin):
    """Runs papayya's agents inside a Temporal worker of your own, for as long as that worker runs.

    papayya uses your worker's connection, namespace, data converter and interceptors, and polls its own task
    queue with its own limits. If papayya's part fails, it releases its items and shuts your worker down,
    whose `run` then raises a `PapayyaError`.

    Args:
        agents: The `Agent` classes and `@agent` functions to run.
        concurrency: How many items of each agent run at once. The default is 50.

    Raises:
        UserError: One of `agents` is neither of those.
        ValueError: `concurrency` is not a positive whole number.

    Example:
        ```python
        worker = Worker(client, task_queue="orders", workflows=[Order], plugins=[WorkerPlugin([Support])])
        await worker.run()
        ```
    """

    def __init__(self, agents: Iterable[Any], *, concurrency: int = DEFAULT_CONCURRENCY) -> None:
        super().__init__(PLUGIN_NAME, workflow_runner=_passing_through)
        check_value("concurrency", concurrency, Concurrency)
        self._agents, self._concurrency = [_spec(each) for each in dict.fromkeys(agents)], concurrency
        names = [each.name for each in self._agents]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two agents are called {twice!r}. Give one another name.")

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        """Have the rest of this process use your worker's client too, unless papayya already has one.

        Temporal calls this. It raises `SetupError` if your worker has papayya's task queue, or if papayya
        already uses another server or namespace.
        """
        connections, client, runtime = Connections.current(), config["client"], _runtime.current()
        target = client.service_client.config.target_host
        if config["task_queue"] == connections.settings.task_queue:
            raise SetupError(
                f"The task queue {config['task_queue']!r} is papayya's. "
                "Give your worker another, or set PAPAYYA_TASK_QUEUE."
            )
        if not runtime.is_connected and runtime.temporal.client is None:
            runtime.temporal = dataclasses.replace(runtime.temporal, client=client)
        remedy = "Call papayya.configure(client=...) with your worker's client before papayya is first used."
        if connections.embedded and target.replace("localhost", "127.0.0.1") != connections.address:
            raise SetupError(f"papayya already uses a server of its own. {remedy}")
        if client.namespace != connections.namespace:
            raise SetupError(f"papayya already uses the namespace {connections.namespace!r}. {remedy}")
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Run the agents beside your worker, and hand their items over when it stops. Temporal calls this."""
        connections, waiter = Connections(Settings.load(), _inherited(worker)), Waiter(is_async=True)
        async with contextlib.AsyncExitStack() as stack:
            try:
                # The plugin has a host of its own, so that direct calls still work after it has stopped.
                host = Host(await connections.call(connections.workflows(), waiter))
                item_worker = ItemWorker(host, connections.background, self._agents, self._concurrency)
                await connections.call(host.start(is_worker=True), waiter)
                stack.push_async_callback(lambda: connections.call(host.stop(), waiter))
                await connections.call(item_worker.start(), waiter)
                stack.push_async_callback(lambda: connections.call(item_worker.stop(), waiter))
            except Exception:
                # The `shutdown` of a worker that has never run would wait for ever, and hide the error.
                await asyncio.gather(worker.shutdown(), next(worker), return_exceptions=True)
                raise

            async def shut_down_on_failure() -> None:
                await result_of(host.failure)
                await worker.shutdown()

            stack.callback(asyncio.create_task(shut_down_on_failure()).cancel)
            await super().run_worker(worker, next)
        host.raise_if_failed()


def _inherited(worker: Worker) -> TemporalSetup:
    """The worker's client and interceptors, with what `configure` adds. Its plugins have already acted."""
    configured, theirs = _runtime.current().temporal, worker.config(active_config=True)
    applied = (*worker.client.config()["plugins"], *theirs.get("plugins", ()))
    client: Any = worker.client.config(active_config=True) | {"plugins": []}
    return dataclasses.replace(
        configured,
        client=Client(**client),
        interceptors=(*theirs.get("interceptors", ()), *configured.interceptors),
        plugins=tuple(each for each in configured.plugins if each not in applied),
    )


def _spec(agent: object) -> AgentSpec:
    if (spec := spec_of(agent)) is None:
        raise UserError(f"WorkerPlugin takes Agent classes and @agent functions, not {agent!r}.")
    return spec


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Have the sandbox reuse papayya's modules. A workflow's module may import papayya to define agents."""
    if not isinstance(runner := runner or SandboxedWorkflowRunner(), SandboxedWorkflowRunner):
        return runner
    return dataclasses.replace(runner, restrictions=runner.restrictions.with_passthrough_modules("papayya"))
