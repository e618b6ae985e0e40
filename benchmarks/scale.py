"""A submitted run of 1,000 items against one of 10,000, each with a fresh server, submitter and worker.

Exits 1 if the time per item grows by 20% or more, or either process's peak memory by 15% or more.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import psutil

import papayya

SIZES = (1_000, 10_000)
TEXT = "x" * 2000


@papayya.step
async def measure(text: str) -> int:
    return len(text)


@papayya.agent
async def job(text: str) -> int:
    return await measure(text)


def submit(count: int) -> None:
    runs, started = papayya.Papayya().runs, time.perf_counter()
    id = runs.create("job", ({"input": f"{n} {TEXT}", "item_id": str(n)} for n in range(count)))["id"]
    submitted = time.perf_counter() - started
    assert runs.wait(id)["counts"] == {"completed": count}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        json.dumps(
            {"submit_s": submitted, "ms": (time.perf_counter() - started) / count * 1e3, "submitter": peak}
        )
    )


def run(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        env = {**os.environ, "PAPAYYA_HOME": home}
        command = [sys.executable, "-m", "papayya", "worker", __file__]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:
            next(line for line in worker.stdout if line.startswith(b"Ready"))
            submitter = subprocess.Popen(
                [sys.executable, __file__, str(count)], env=env, stdout=subprocess.PIPE
            )
            peak = 0.0
            while submitter.poll() is None:
                peak = max(peak, psutil.Process(worker.pid).memory_info().rss / 1e6)
                time.sleep(0.2)
            worker.terminate()
    return {**json.loads(submitter.stdout.read()), "worker": peak}


def main() -> None:
    small, large = results = [run(count) for count in SIZES]
    for count, result in zip(SIZES, results, strict=True):
        print(
            f"{count:>6} items: {result['ms']:.1f} ms each, submitted in {result['submit_s']:.1f} s; "
            f"submitter {result['submitter']:.0f} MB, worker {result['worker']:.0f} MB"
        )
    growth = {key: large[key] / small[key] for key in ("ms", "submitter", "worker")}
    print(", ".join(f"{key} x{ratio:.2f}" for key, ratio in growth.items()))
    sys.exit(growth["ms"] >= 1.2 or max(growth["submitter"], growth["worker"]) >= 1.15)


if __name__ == "__main__":
    submit(int(sys.argv[1])) if sys.argv[1:] else main()
