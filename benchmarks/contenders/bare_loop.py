"""OpenAI's SDK under a semaphore. It stores nothing."""

import asyncio
import time

import load
import openai


async def main() -> None:
    model, room = openai.AsyncOpenAI(max_retries=0), asyncio.Semaphore(load.ROWS_AT_ONCE)

    async def row(n: int) -> str:
        async with room:
            messages = [{"role": "user", "content": load.prompt(1, n)}]
            reply = await model.chat.completions.create(model="gpt-4o", messages=messages)
        return reply.choices[0].message.content

    started = time.perf_counter()
    assert await asyncio.gather(*map(row, range(load.ROWS))) == [load.REPLY] * load.ROWS
    print(load.ROWS / (time.perf_counter() - started))


asyncio.run(main())
