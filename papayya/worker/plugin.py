"""Adds papayya's worker to a Temporal worker of your own."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from papayya._util.options import Count, check_value
from papayya._util.threads import result_of
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.errors import SetupError, UserError
from papayya.worker.connections import Connections
from papayya.worker.host import Host
from papayya.worker.item_worker import DEFAULT_CONCURRENCY, ItemWorker


class WorkerPlugin(SimplePlugin):
    """Runs papayya's agents inside a Temporal worker of your own, for as long as that worker runs.

    papayya connects with its own settings, and polls its own task queue. So your worker's converter,
    interceptors and limits do not apply to items. If papayya's part fails, it releases its items and shuts
    your worker down, whose `run` then raises a `PapayyaError`.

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
        super().__init__("papayya", workflow_runner=_passing_through)
        check_value("concurrency", concurrency, Count)
        self._agents, self._concurrency = [_spec(each) for each in agents], concurrency

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        """Check that your worker uses papayya's server and namespace, and another task queue.

        Temporal calls this. It raises `SetupError` if a check fails.
        """
        connections, client = Connections.current(), config["client"]
        target = client.service_client.config.target_host
        if config["task_queue"] == connections.settings.task_queue:
            raise SetupError(
                f"The task queue {config['task_queue']!r} is papayya's. "
                "Give your worker another, or set PAPAYYA_TASK_QUEUE."
            )
        if connections.embedded and target.replace("localhost", "127.0.0.1") != connections.address:
            raise SetupError(f"papayya would start a server of its own. Set TEMPORAL_ADDRESS={target}.")
        if client.namespace != connections.namespace:
            remedy = f"Set TEMPORAL_NAMESPACE={client.namespace}."
            raise SetupError(f"papayya would use another namespace. {remedy}")
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Run the agents beside your worker, and hand their items over when it stops. Temporal calls this."""
        connections, waiter = Connections.current(), Waiter(is_async=True)
        # The plugin has a host of its own, so that direct calls still work after this one has stopped.
        host = Host(await connections.call(connections.workflows(), waiter))
        item_worker = ItemWorker(host, connections.background, self._agents, self._concurrency)

        async def shut_down_on_failure() -> None:
            await result_of(host.failure)
            await worker.shutdown()

        await connections.call(host.start(), waiter)
        try:
            await connections.call(item_worker.start(), waiter)
            watch = asyncio.create_task(shut_down_on_failure())
            try:
                await super().run_worker(worker, next)
            finally:
                watch.cancel()
                await connections.call(item_worker.stop(), waiter)
        finally:
            await connections.call(host.stop(), waiter)
        host.raise_if_failed()


def _spec(agent: object) -> AgentSpec:
    if (spec := spec_of(agent)) is None:
        raise UserError(f"WorkerPlugin takes Agent classes and @agent functions, not {agent!r}.")
    return spec


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Have the sandbox reuse papayya's modules. A workflow's module may import papayya to define agents."""
    if not isinstance(runner := runner or SandboxedWorkflowRunner(), SandboxedWorkflowRunner):
        return runner
    return dataclasses.replace(runner, restrictions=runner.restrictions.with_passthrough_modules("papayya"))
