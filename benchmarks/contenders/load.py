"""The load that every contender is put under. It prints one figure."""

import asyncio
import statistics
import sys
import time

STEPS, INLINE_STEPS = 5, 50
QUESTION, ANSWER = "Fetch twice.", "Fetched 2."
ROWS, ROWS_AT_ONCE, REPLY = 2000, 200, "Fetched 0."


def prompt(seconds: int, row: object) -> str:
    """A message that the model answers after this many seconds."""
    return f"{seconds} seconds, row {row}"


async def report_rate(run_one, *, count: int, at_once: int, units: int = 1, expected: object = None) -> None:
    """Units a second, after a warm-up. `run_one(n)` must give `expected`, or else `n`."""
    room = asyncio.Semaphore(at_once)

    async def one(n: int) -> None:
        async with room:
            assert await run_one(n) == (expected or n)

    await asyncio.gather(*map(one, range(at_once)))
    started = time.perf_counter()
    await asyncio.gather(*map(one, range(count)))
    print(count * units / (time.perf_counter() - started), flush=True)


async def report_steps(run_one) -> None:
    await report_rate(run_one, count=250, at_once=50, units=STEPS)


async def report_inline_steps(run_one) -> None:
    await report_rate(run_one, count=100, at_once=25, units=INLINE_STEPS)


async def report_agent_runs(ask) -> None:
    """With the argument `alone`, it prints the inverse of one run's median time."""
    if "alone" not in sys.argv:
        return await report_rate(lambda _: ask(QUESTION), count=150, at_once=25, expected=ANSWER)
    seconds = []
    for _ in range(50):
        started = time.perf_counter()
        assert await ask(QUESTION) == ANSWER
        seconds.append(time.perf_counter() - started)
    return print(1 / statistics.median(seconds[10:]), flush=True)
