"""Adds papayya's worker to a Temporal worker of your own."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from papayya._settings import Settings
from papayya._util.options import check_count
from papayya._util.threads import result_of
from papayya.durable._steps.waiter import Waiter
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.errors import SetupError, UserError
from papayya.worker.connections import Connections
from papayya.worker.host import Host
from papayya.worker.item_worker import DEFAULT_CONCURRENCY, ItemWorker


class WorkerPlugin(SimplePlugin):
    """`Worker(client, ..., plugins=[WorkerPlugin([Support])])` hosts these agents for as long as it runs.

    papayya connects by its own settings, and polls its own task queue. So your worker's converter,
    interceptors and limits do not apply to items. If papayya's own worker fails, it releases its items
    and shuts yours down, whose `run` then raises a `PapayyaError`.
    """

    def __init__(self, agents: Iterable[Any], *, concurrency: int = DEFAULT_CONCURRENCY) -> None:
        super().__init__("papayya", workflow_runner=_passing_through)
        check_count("concurrency", concurrency)
        self._agents, self._concurrency = [_spec(each) for each in agents], concurrency

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        project, client = Connections.of(Settings.load()), config["client"]
        target = client.service_client.config.target_host
        if config["task_queue"] == project.settings.task_queue:
            raise SetupError(
                f"The task queue {config['task_queue']!r} is papayya's. "
                "Give your worker another, or set PAPAYYA_TASK_QUEUE."
            )
        if project.embedded and target.replace("localhost", "127.0.0.1") != project.address:
            raise SetupError(f"papayya would start a server of its own. Set TEMPORAL_ADDRESS={target}.")
        if client.namespace != project.namespace:
            raise SetupError(
                f"papayya would use another namespace. Set TEMPORAL_NAMESPACE={client.namespace}."
            )
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        project, waiter = Connections.of(Settings.load()), Waiter(is_async=True)
        # A host that has stopped takes no more items, so the one that direct calls use is left alone.
        host = Host(await project.call(project.workflows(), waiter))
        item_worker = ItemWorker(host, project.background, self._agents, self._concurrency)

        async def shut_down_on_failure() -> None:
            await result_of(host.failure)
            await worker.shutdown()

        await project.call(host.start(), waiter)
        try:
            await project.call(item_worker.start(), waiter)
            watch = asyncio.create_task(shut_down_on_failure())
            try:
                await super().run_worker(worker, next)
            finally:
                watch.cancel()
                await project.call(item_worker.stop(), waiter)
        finally:
            await project.call(host.stop(), waiter)
        host.raise_if_failed()


def _spec(agent: object) -> AgentSpec:
    if (spec := spec_of(agent)) is None:
        raise UserError(f"WorkerPlugin takes Agent classes and @agent functions, not {agent!r}.")
    return spec


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """The sandbox imports a workflow's module afresh, and that may be where the agents are."""
    if not isinstance(runner := runner or SandboxedWorkflowRunner(), SandboxedWorkflowRunner):
        return runner
    return dataclasses.replace(runner, restrictions=runner.restrictions.with_passthrough_modules("papayya"))
