"""The memory that 1,000 async items take while each is inside a step. Exits 1 at 200 MB or more."""

import asyncio
import os
import sys
import tempfile
import time

import psutil

import papayya

ITEMS = 1000
HOLD_SECONDS = 20  # Longer than the heartbeat timeout.
LIMIT_MB = 200

entered = 0
leave = asyncio.Event()


@papayya.step
async def hold(n: int) -> int:
    global entered
    entered += 1
    await leave.wait()
    return n


@papayya.agent
async def waiter(n: int) -> int:
    return await hold(n) if n >= 0 else n


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


async def main() -> None:
    await waiter(-1)
    idle, started = resident_mb(), time.perf_counter()
    run = asyncio.create_task(papayya.map.aio(waiter, range(ITEMS), concurrency=ITEMS))
    peak, full_at = idle, None
    while not run.done():
        await asyncio.wait([run], timeout=0.1)
        peak = max(peak, resident_mb())
        if entered >= ITEMS and full_at is None:
            full_at = time.perf_counter() - started
            asyncio.get_running_loop().call_later(HOLD_SECONDS, leave.set)
    assert run.result() == list(range(ITEMS)) and entered == ITEMS
    print(f"{ITEMS} items in flight after {full_at:.0f} s, done after {time.perf_counter() - started:.0f} s")
    print(f"idle {idle:.0f} MB, peak {peak:.0f} MB: {peak - idle:.0f} MB more")
    sys.exit(peak - idle >= LIMIT_MB)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["PAPAYYA_HOME"] = home
        asyncio.run(main())
