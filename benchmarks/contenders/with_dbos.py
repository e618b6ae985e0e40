"""DBOS on SQLite: bare steps, or Pydantic AI's agent. Usage: with_dbos.py inline|agent"""

import asyncio
import sys

import load
from dbos import DBOS
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel

DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "enable_otlp": False})


@DBOS.step()
async def noop(n: int) -> int:
    return n


@DBOS.workflow()
async def steps(n: int) -> int:
    for i in range(load.INLINE_STEPS):
        await noop(i)
    return n


@DBOS.step()
async def fetch(size: int) -> str:
    return "x" * size


FETCHER = Agent(OpenAIChatModel("gpt-4o"), name="fetcher", tools=[fetch], capabilities=[DBOSDurability()])


@DBOS.workflow()
async def ask(question: str) -> str:
    return (await FETCHER.run(question)).output


async def main() -> None:
    DBOS.launch()
    await (load.report_inline_steps(steps) if sys.argv[1] == "inline" else load.report_agent_runs(ask))


asyncio.run(main())
