"""papayya. Usage: ours.py steps|inline|agent|batch"""

import asyncio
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


async def batch(items: int = 1000, at_once: int = 40, calls: int = 3) -> None:
    """Prints the ideal time as a share of the time taken, which includes starting the server."""
    import openai

    model = openai.AsyncOpenAI(max_retries=0)

    @papayya.llm
    async def call(text: str):
        return await model.chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": text}]
        )

    @papayya.agent
    async def slow(n: int) -> int:
        for i in range(calls):
            await call(f"{n} {i}")
        return n

    started = time.perf_counter()
    assert await papayya.map.aio(slow, range(items), concurrency=at_once) == list(range(items))
    print(2 * calls * items / at_once / (time.perf_counter() - started))


WORK = {
    "steps": lambda: load.report_steps(steps),
    "inline": lambda: load.report_inline_steps(inline_steps),
    "agent": lambda: load.report_agent_runs(ask),
    "batch": batch,
}

if __name__ == "__main__":
    asyncio.run(WORK[sys.argv[1]]())
