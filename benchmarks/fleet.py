"""The rate of one, two and three workers of 20 slots, with 3-second calls and Postgres 10 ms away.

The workers join one run in turn. Exits 1 if one adds less than 80% of the first one's rate.
"""

import contextlib
import itertools
import os
import sys
import time

import speed

import papayya

SLOTS, CALL_SECONDS = 20, 3
SETTLE_SECONDS, MEASURE_SECONDS = 15, 45


def rate(client: papayya.Papayya, run_id: str) -> float:
    def completed() -> tuple[int, float]:
        return client.runs.get(run_id)["counts"].get("completed", 0), time.perf_counter()

    time.sleep(SETTLE_SECONDS)
    before, began = completed()
    time.sleep(MEASURE_SECONDS)
    after, ended = completed()
    return (after - before) / (ended - began)


def main() -> bool:
    with speed.arena("tuned", far_ledger=True) as place, contextlib.ExitStack() as workers:
        os.environ |= place["env"] | {"PAPAYYA_HOME": place["cwd"]}
        client, rates = papayya.Papayya(), [0.0]
        inputs = [{"input": [f"{CALL_SECONDS} seconds, row {n}"]} for n in range(4000)]
        run_id = client.runs.create("row", inputs)["id"]
        worker = [sys.executable, "-m", "papayya", "worker", speed.CONTENDERS / "ours.py"]
        for count in (1, 2, 3):
            workers.enter_context(speed.running([*worker, "--concurrency", str(SLOTS)], **place))
            rates.append(rate(client, run_id))
            added, ideal = rates[-1] - rates[-2], count * SLOTS / CALL_SECONDS
            print(
                f"worker {count}: {rates[-1]:.1f} items/s in all, {rates[-1] / ideal:.0%} of the ideal; "
                f"it added {added / rates[1]:.0%} of the first one's rate",
                flush=True,
            )
    return all(now - before >= 0.8 * rates[1] for before, now in itertools.pairwise(rates))


if __name__ == "__main__":
    sys.exit(not main())
