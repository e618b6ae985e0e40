"""Runs a peer's agent workflow, with its client and worker in one process."""

import os
import uuid

import load
from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions


async def report(flow: type, plugin: object, activities: list) -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[plugin])
    # The sandbox would otherwise import the agent's module again for each run.
    passing = SandboxRestrictions.default.with_passthrough_modules(flow.__module__)
    runner = SandboxedWorkflowRunner(restrictions=passing)
    async with Worker(
        client, task_queue="q", workflows=[flow], activities=activities, workflow_runner=runner
    ):
        await load.report_agent_runs(
            lambda question: client.execute_workflow(flow.run, question, id=str(uuid.uuid4()), task_queue="q")
        )
