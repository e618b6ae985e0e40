"""A workflow of five activities, with no sandbox, and its client and worker in one process."""

import asyncio
import os
import uuid
from datetime import timedelta

import load
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@activity.defn
async def noop(n: int) -> int:
    return n


@workflow.defn
class Steps:
    @workflow.run
    async def run(self, n: int) -> int:
        for i in range(load.STEPS):
            await workflow.execute_activity(noop, i, start_to_close_timeout=timedelta(minutes=1))
        return n


async def main() -> None:
    client, runner = await Client.connect(os.environ["TEMPORAL_ADDRESS"]), UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="q", workflows=[Steps], activities=[noop], workflow_runner=runner):
        await load.report_steps(
            lambda n: client.execute_workflow(Steps.run, n, id=str(uuid.uuid4()), task_queue="q")
        )


asyncio.run(main())
