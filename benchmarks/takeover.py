"""Seconds from `kill -9` in mid-step until the step is running again.

Exits 1 if a caller that is run again takes 5 seconds, or another worker 20.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import papayya

# When the kill falls in the cycles of heartbeats and lease renewals decides how soon it is noticed.
KILL_AFTER_SECONDS = (0.1, 2, 5, 7.5, 10)


@papayya.step
def hold(flag: str) -> str:
    again = Path(flag).exists()
    Path(flag).write_text(str(os.getpid()))
    time.sleep(0 if again else 600)
    return flag


@papayya.agent
def holder(flag: str) -> str:
    return hold(flag)


def start(*arguments: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", "papayya", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def next_host(flag: Path, previous: int = 0) -> int:
    while not (flag.exists() and (pid := int(flag.read_text() or previous)) != previous):
        time.sleep(0.01)
    return pid


def caller(flag: Path, delay: float) -> float:
    first = start("run", __file__, str(flag))
    next_host(flag)
    time.sleep(delay)
    first.kill()
    killed = time.perf_counter()
    first.wait()
    second = start("run", __file__, str(flag))
    next_host(flag, first.pid)
    took = time.perf_counter() - killed
    second.wait()
    return took


def worker(flag: Path, delay: float) -> float:
    workers = {process.pid: process for process in (start("worker", __file__) for _ in range(2))}
    try:
        time.sleep(4)
        papayya.Papayya().items.create("holder", str(flag))
        first = next_host(flag)
        time.sleep(delay)
        workers[first].kill()
        killed = time.perf_counter()
        next_host(flag, first)
        return time.perf_counter() - killed
    finally:
        for process in workers.values():
            process.terminate()
            process.wait()


def main() -> None:
    too_slow = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["PAPAYYA_HOME"] = home
        for measure, limit in ((caller, 5), (worker, 20)):
            found = [measure(Path(home, str(uuid.uuid4())), delay) for delay in KILL_AFTER_SECONDS]
            print(
                f"{measure.__name__}: {statistics.median(found):.1f} s ({min(found):.1f} to {max(found):.1f})"
            )
            too_slow |= max(found) >= limit
    sys.exit(too_slow)


if __name__ == "__main__":
    main()
