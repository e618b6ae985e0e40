"""An event loop whose clock moves only when a test moves it."""

import asyncio
import selectors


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


class _Skipping(selectors.DefaultSelector):
    def select(self, timeout=None):
        self.loop.now += timeout or 0
        return super().select(0)


def simulate(work):
    """Like `run`, but the clock jumps to the next timer whenever no task is ready."""

    def new_loop():
        selector = _Skipping()
        selector.loop = _Loop(selector)
        return selector.loop

    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(work)
