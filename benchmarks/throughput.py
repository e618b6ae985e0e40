"""Steps a second, against a hand-written workflow of five activities on the same server.

Each contender runs in a fresh process, in turn, on one embedded server. Exits 1 if a ratio is under 0.8.
"""

import argparse
import asyncio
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


@activity.defn
async def plain_step(n: int) -> int:
    return n


@workflow.defn
class HandWritten:
    @workflow.run
    async def run(self, n: int) -> int:
        for i in range(STEPS):
            await workflow.execute_activity(plain_step, i, start_to_close_timeout=timedelta(seconds=60))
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


CONTENDERS = {"hand-written": hand_written, "papayya": direct}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender, and print its figure")
    options = parser.parse_args()
    if options.only:
        print(asyncio.run(CONTENDERS[options.only](options.items)))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["PAPAYYA_HOME"] = home
        address = asyncio.run(papayya.Papayya().temporal()).service_client.config.target_host
        rates = {name: [] for name in CONTENDERS}
        for _ in range(options.rounds):
            for name, found in rates.items():
                command = [sys.executable, __file__, "--only", name, "--items", str(options.items)]
                found.append(
                    float(subprocess.check_output(command, env={**os.environ, "TEMPORAL_ADDRESS": address}))
                )
    for name, found in rates.items():
        print(f"{name:<13}{statistics.median(found):5.0f} steps/s ({min(found):.0f} to {max(found):.0f})")
    ratios = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    print(f"{'ratio':<13}{statistics.median(ratios):5.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    sys.exit(statistics.median(ratios) < REQUIRED)


if __name__ == "__main__":
    main()
