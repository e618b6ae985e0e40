"""How many of the actions that Temporal Cloud bills an item takes, by the server's own `action` counter."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import papayya
from papayya.worker._dev_server.binary import temporal_binary

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
from servers import free_port

ITEMS = 50
SETTLING_SECONDS = 20


@papayya.step
def work(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


@papayya.step(inline=True)
def cheap() -> int:
    return 1


@papayya.step(needs_approval=True)
def pay() -> int:
    return 1


@papayya.agent
def job(steps: int = 0, seconds: float = 0.01, inline: int = 0, asks: bool = False) -> int:
    done = [work(seconds) for _ in range(steps)] + [cheap() for _ in range(inline)]
    return len(done) + (pay() if asks else 0)


def counted(port: int) -> Counter[str]:
    time.sleep(3)  # A workflow ends just after its item, and the server publishes its counters once a second.
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        found = re.findall(
            r'^action\{.*action_type="(\w+)".*\} (\S+)$', response.read().decode(), re.MULTILINE
        )
    totals: Counter[str] = Counter()
    for kind, count in found:
        totals[kind] += int(float(count))
    return totals


def measure(port: int) -> None:
    client = papayya.Papayya()

    def report(title: str, act: Callable[[], object], share: int = ITEMS) -> None:
        before = counted(port)
        act()
        added = counted(port) - before
        kinds = ", ".join(f"{kind} {count / share:.1f}" for kind, count in added.most_common())
        print(f"{title}: {added.total() / share:.1f} ({kinds})", flush=True)

    def run(until: str = "completed", **input: object) -> str:
        id = client.runs.create("job", [{"input": input}] * ITEMS)["id"]
        while (counts := client.runs.get(id)["counts"]).get(until) != ITEMS:
            assert not counts.get("failed"), counts
            time.sleep(0.5)
        return id

    def approve() -> None:
        paused = client.items.list(run_id=run("paused", steps=0, asks=True))
        time.sleep(SETTLING_SECONDS)
        report("a run that is waiting, for two minutes", lambda: time.sleep(120), share=1)
        for item in paused:
            client.items.approve(item["id"])
        while client.runs.get(paused[0]["group_id"])["status"] != "completed":
            time.sleep(0.5)

    run(steps=1)  # The worker starts meanwhile.
    report("an item of one step", lambda: run(steps=1))
    report("an item of five steps", lambda: run(steps=5))
    report("an item of 50 inline steps", lambda: run(steps=0, inline=50))
    report("an item of one step of a minute", lambda: run(steps=1, seconds=60))
    report("an item of one step that needs approval", approve)


def main() -> None:
    port, metrics = free_port(), free_port()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ.update(PAPAYYA_HOME=home, TEMPORAL_ADDRESS=f"127.0.0.1:{port}")
        server = [temporal_binary(), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        server += ["--port", str(port), "--metrics-port", str(metrics)]
        processes = []
        try:
            for command in (server, [sys.executable, "-m", "papayya", "worker", __file__]):
                processes.append(
                    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                )
                time.sleep(5)
            measure(metrics)
        finally:
            for process in reversed(processes):
                process.terminate()
                process.wait()


if __name__ == "__main__":
    main()
