"""Mixed items through every kind of fault. `make chaos` runs it at full size, on both databases.

The seed fixes the faults, their order and lengths, the provider's errors and the decisions, but not timing.
"""

import collections
import contextlib
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faults
import promises
import pytest
from gauges import Gauges
from servers import Postgres, until
from world import World

import papayya

ITEMS, SEED = int(os.environ.get("CHAOS_ITEMS", 80)), int(os.environ.get("CHAOS_SEED", 1))
ROWS = int(os.environ.get("CHAOS_ROWS", 0))
"""`make chaos-large` adds a run of this many rows of one model call, which lasts through every fault."""
ROUNDS = max(ITEMS // 300, 1)
STUCK_SECONDS = 150
SPARED = "support-3"
"""Its approval waits through every fault."""


@pytest.fixture(params=["postgres", "sqlite"] if "CHAOS_ITEMS" in os.environ else ["postgres"])
def world(request, make_project, own_temporal):
    with contextlib.ExitStack() as stack:
        postgres = None
        if request.param == "postgres":
            stack.callback((postgres := Postgres(request.getfixturevalue("postgres_bin"))).remove)
        world = World(make_project(own_temporal, postgres and postgres.new_database()), postgres, SEED, ROWS)
        stack.callback(world.close)
        yield world
        (world.project.folder.parent / "record.json").write_text(json.dumps(world.record))


@contextlib.contextmanager
def operated(world):
    def operate():
        while not done.wait(1):
            world.operate(SPARED)

    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        operating = pool.submit(operate)
        try:
            yield
        finally:
            done.set()
            operating.result()


def advance(world, wanted):
    """Wait until so many items have completed, for as long as any does."""
    count, since = 0, time.monotonic()
    while count < wanted:
        with contextlib.suppress(papayya.PapayyaError):
            for id, run in world.runs.items():
                world.runs[id] = run if run and run["status"] == "completed" else world.client.runs.get(id)
            runs = world.runs.values()
            now = sum(run["counts"].get(kind, 0) for run in runs for kind in ("completed", "degraded"))
            assert not any(run["counts"].get("failed") for run in runs), world.client.triage.clusters()
            count, since = now, since if now == count else time.monotonic()
        assert all(worker.poll() is None for worker in world.workers)
        assert time.monotonic() - since < STUCK_SECONDS, [
            (item["item_id"], item["id"], item["status"], item["reason"])
            for item in world.client.items.list()
            if item["status"] != "completed"
        ][-20:]
        time.sleep(0.5 * (count < wanted))


def advance_large_run(world, wanted, gauges):
    """Wait until the provider has answered so many rows, and measure the time once they are moving."""

    def wait_for(count):
        while (before := world.rows_answered) < count:
            until(lambda before=before: world.rows_answered > before, "another row", STUCK_SECONDS)
            assert all(worker.poll() is None for worker in world.workers)
            gauges.sample_speed()
            time.sleep(0.2)

    until(lambda: not world.has_spell, "the provider to recover", STUCK_SECONDS)
    wait_for(min(world.rows_answered + 200, wanted))
    gauges.begin_calm()
    wait_for(wanted)
    gauges.end_calm()


@pytest.mark.timeout(600 + 3 * ITEMS + ROWS // 5)
def test_every_promise_holds_through_every_fault(world):
    chance, kinds = random.Random(SEED), faults.each_for(world)
    plan = [fault for _ in range(ROUNDS) for fault in chance.sample(kinds, len(kinds))]
    started, gauges = time.monotonic(), Gauges(world)
    if ROWS:
        world.submit_large_run()
    with operated(world):
        for number, fault in enumerate(plan):
            first, last = (n * ITEMS // len(plan) for n in (number, number + 1))
            advance(world, first - (last - first) // 2)
            if ROWS:
                advance_large_run(world, number * ROWS // len(plan), gauges)
            if fault is faults.kill_during_a_charge:
                world.hold_the_next_charge()
            world.submit(range(first, last))
            advance(world, first - (last - first) // 2 + chance.randrange(1, (last - first) // 2))
            print(f"{time.monotonic() - started:4.0f} s: {fault.__name__}")
            world.note("fault", name=fault.__name__)
            fault(world, chance)
        advance(world, ITEMS - 1)
        if ROWS:
            advance_large_run(world, ROWS, gauges)
            until(lambda: all(cap.is_over for cap in world.caps if cap.run == world.large_run), seconds=600)

    spared = world.client.items.get(SPARED)
    shown = world.project.query(spared["id"])
    assert "refund" in spared["reason"] and shown["reason"] == spared["reason"]
    until(lambda: world.operate(None) or world.client.items.get(SPARED)["status"] == "completed")
    until(lambda: world.project.open_workflows() == 0, "every workflow to close", STUCK_SECONDS)

    evidence = promises.Evidence(world)
    assert len(evidence.items) == ITEMS + ROWS
    if ROWS:
        gauges.print_disk(ITEMS + ROWS)
    for promise in promises.ALL:
        promise(evidence)
    counts = collections.Counter(event["event"] for event in evidence.events)
    print(
        f"Seed {SEED}: {ITEMS + ROWS:,} items and {len(evidence.steps):,} steps through {len(plan)} faults "
        f"and {counts['errored']} provider errors in {time.monotonic() - started:.0f} s. "
        f"{len(list(evidence.repeats()))} steps in flight were repeated, {counts['released']} items were "
        f"released from quarantine, and the cap was raised {counts['raised']} times."
    )
    if ROWS >= 50_000:  # In a smaller run, a worker is still filling its caches after the first tenth.
        assert gauges.worker_megabytes[-1] < 1.15 * gauges.worker_megabytes[0]
