"""Pydantic AI on Temporal, with one model object for all runs."""

import on_temporal
from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from temporalio import workflow


async def fetch(size: int) -> str:
    return "x" * size


FETCHER = Agent(OpenAIChatModel("gpt-4o"), name="fetcher", tools=[fetch], capabilities=[TemporalDurability()])


@workflow.defn
class Fetcher(PydanticAIWorkflow):
    __pydantic_ai_agents__ = [FETCHER]

    @workflow.run
    async def run(self, question: str) -> str:
        return (await FETCHER.run(question)).output


async def main() -> None:
    await on_temporal.report(Fetcher, PydanticAIPlugin(), [])
