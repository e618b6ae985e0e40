"""papayya. Usage: ours.py steps|inline|agent|rows|batch|uncapped|capped"""

import asyncio
import functools
import sys
import time

import load

import papayya


async def noop(n: int) -> int:
    return n


plain_step, inline_step = papayya.step(noop), papayya.step(noop, inline=True)


@papayya.agent
async def steps(n: int) -> int:
    for i in range(load.STEPS):
        await plain_step(i)
    return n


@papayya.agent
async def inline_steps(n: int) -> int:
    for i in range(load.INLINE_STEPS):
        await inline_step(i)
    return n


@papayya.tool
async def fetch(size: int) -> str:
    return "x" * size


class Fetcher(papayya.Agent):
    name, model, tools = "fetcher", "gpt-4o", [fetch]


async def ask(question: str) -> str:
    return (await Fetcher().run(question)).output


@functools.cache
def model():
    import openai

    return openai.AsyncOpenAI(max_retries=0)


@papayya.llm
async def call(text: str):
    return await model().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": text}])


@papayya.agent
async def row(prompts: list[str]) -> str:
    for text in prompts:
        reply = await call(text)
    return reply.choices[0].message.content


async def rows_a_second(count: int, at_once: int, *, calls: int = 1, seconds: int = 1, **options) -> float:
    """The time includes connecting, and starting the embedded server if that is used."""
    rows = [[load.prompt(seconds, (n, i)) for i in range(calls)] for n in range(count)]
    model()
    started = time.perf_counter()
    assert await papayya.map.aio(row, rows, concurrency=at_once, **options) == [load.REPLY] * count
    return count / (time.perf_counter() - started)


async def report_rows(count: int, at_once: int, **options) -> None:
    print(await rows_a_second(count, at_once, **options))


async def report_share_of_ideal() -> None:
    print(await rows_a_second(1000, 40, calls=3, seconds=2) / (40 / 6))


WORK = {
    "steps": lambda: load.report_steps(steps),
    "inline": lambda: load.report_inline_steps(inline_steps),
    "agent": lambda: load.report_agent_runs(ask),
    "rows": lambda: report_rows(load.ROWS, load.ROWS_AT_ONCE),
    "batch": report_share_of_ideal,
    "uncapped": lambda: report_rows(1000, 50),
    "capped": lambda: report_rows(1000, 50, budget_usd=100),
}

if __name__ == "__main__":
    asyncio.run(WORK[sys.argv[1]]())
