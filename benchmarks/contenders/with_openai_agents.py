"""The OpenAI Agents SDK on Temporal."""

from datetime import timedelta

import on_temporal
from agents import Agent, OpenAIProvider, Runner, set_tracing_disabled
from temporalio import activity, workflow
from temporalio.openai_agents import OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool


@activity.defn
async def fetch(size: int) -> str:
    return "x" * size


FETCH = activity_as_tool(fetch, start_to_close_timeout=timedelta(minutes=1))


@workflow.defn
class Fetcher:
    @workflow.run
    async def run(self, question: str) -> str:
        return (await Runner.run(Agent(name="fetcher", model="gpt-4o", tools=[FETCH]), question)).final_output


async def main() -> None:
    set_tracing_disabled(True)
    await on_temporal.report(
        Fetcher, OpenAIAgentsPlugin(model_provider=OpenAIProvider(use_responses=False)), [fetch]
    )
