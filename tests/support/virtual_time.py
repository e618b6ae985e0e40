"""An event loop whose clock moves only when a test moves it."""

import asyncio


class _Loop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


def run(work):
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(work)


async def advance(seconds=0):
    """Move the clock, and let the tasks that are due take a few turns each."""
    asyncio.get_running_loop().now += seconds
    for _ in range(6):
        await asyncio.sleep(0)
