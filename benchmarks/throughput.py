"""Steps a second, against a hand-written workflow of five activities on the same server.

Each contender runs in a fresh process, in turn, on one embedded server. Exits 1 if a ratio is under 0.8.
"""

import argparse
import asyncio
import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import papayya

STEPS = 5
AT_ONCE = 50
REQUIRED = 0.8
# The server handles each activity's timer when it comes due, even if the activity is long over. With a
# short timeout, the baseline's timers would fall due while another contender is being measured.
TIMEOUT = timedelta(hours=1)


@activity.defn
async def plain_step(n: int) -> int:
    return n


@workflow.defn
class HandWritten:
    @workflow.run
    async def run(self, n: int) -> int:
        for i in range(STEPS):
            await workflow.execute_activity(plain_step, i, start_to_close_timeout=TIMEOUT)
        return n


@papayya.step
async def noop(n: int) -> int:
    return n


@papayya.agent
async def five_steps(n: int) -> int:
    for i in range(STEPS):
        await noop(i)
    return n


async def steps_per_second(run_one, items: int) -> float:
    room = asyncio.Semaphore(AT_ONCE)

    async def one(n: int) -> None:
        async with room:
            assert await run_one(n) == n

    await asyncio.gather(*map(one, range(AT_ONCE)))
    started = time.perf_counter()
    await asyncio.gather(*map(one, range(items)))
    return items * STEPS / (time.perf_counter() - started)


async def hand_written(items: int) -> float:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    queue = str(uuid.uuid4())

    async def run_one(n: int) -> int:
        return await client.execute_workflow(HandWritten.run, n, id=str(uuid.uuid4()), task_queue=queue)

    runner = UnsandboxedWorkflowRunner()  # The sandbox would only slow the baseline down.
    async with Worker(
        client, task_queue=queue, workflows=[HandWritten], activities=[plain_step], workflow_runner=runner
    ):
        return await steps_per_second(run_one, items)


async def direct(items: int) -> float:
    return await steps_per_second(five_steps, items)


async def on_a_worker(items: int) -> float:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])

    async def run_one(n: int) -> int:
        return await client.execute_workflow("five_steps", n, id=str(uuid.uuid4()), task_queue="papayya")

    command = [sys.executable, "-m", "papayya", "worker", __file__]
    worker = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        return await steps_per_second(run_one, items)
    finally:
        worker.terminate()
        await worker.wait()


CONTENDERS = {"hand-written": hand_written, "direct": direct, "worker": on_a_worker}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender, and print its figure")
    options = parser.parse_args()
    if options.only:
        print(asyncio.run(CONTENDERS[options.only](options.items)))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["PAPAYYA_HOME"] = home
        address = asyncio.run(papayya.Papayya().temporal()).service_client.config.target_host
        rates = {name: [] for name in CONTENDERS}
        turns = collections.deque(rates.items())
        for _ in range(options.rounds):
            turns.rotate()  # The server slows as its database grows, and each leaves work for the next.
            for name, found in turns:
                command = [sys.executable, __file__, "--only", name, "--items", str(options.items)]
                found.append(
                    float(subprocess.check_output(command, env={**os.environ, "TEMPORAL_ADDRESS": address}))
                )
    too_slow = False
    for name, found in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(found, rates["hand-written"], strict=True)]
        print(f"{name:<13}{spread(found, 0)} steps/s, ratio {spread(ratios, 2)}")
        too_slow |= statistics.median(ratios) < REQUIRED
    sys.exit(too_slow)


def spread(figures: list[float], digits: int) -> str:
    return f"{statistics.median(figures):.{digits}f} ({min(figures):.{digits}f} to {max(figures):.{digits}f})"


if __name__ == "__main__":
    main()
