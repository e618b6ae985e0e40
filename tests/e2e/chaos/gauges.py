"""Prints how the time for each row, and memory, change over a large run. It asserts nothing."""

import time

import psutil


class Gauges:
    def __init__(self, world):
        self._world, self._tenths = world, 0
        self._last = self._now()
        self._calm_seconds = self._calm_rows = 0
        self._calm_cpu = 0.0

    def _now(self):
        cpu = psutil.cpu_times()
        return time.monotonic(), self._world.rows_answered, cpu.user + cpu.system + cpu.softirq

    def begin_calm(self):
        """The last fault is over, and rows are moving again."""
        self._last = self._now()

    def end_calm(self):
        seconds, rows, cpu = (now - last for now, last in zip(self._now(), self._last, strict=True))
        self._calm_seconds += seconds
        self._calm_rows += rows
        self._calm_cpu += cpu
        if (tenths := round(100 * self._world.rows_answered / self._world.rows) // 10) > self._tenths:
            self._tenths = tenths
            self._print()
            self._calm_seconds = self._calm_rows = self._calm_cpu = 0

    def _print(self):
        world, rows = self._world, max(self._calm_rows, 1)
        worker, temporal = (
            psutil.Process(each.pid).memory_info().rss / 1e6
            for each in (world.veteran, world.project.temporal.process)
        )
        seconds, cpu = self._calm_seconds / rows, self._calm_cpu / rows
        print(
            f"After {world.rows_answered:,} rows: {1000 * seconds:.0f} ms a row between faults, "
            f"and {1000 * cpu:.0f} ms of the machine's CPU. A fixed sum takes {_fixed_sum_ms():.0f} ms. "
            f"The oldest worker has {worker:.0f} MB, and Temporal {temporal:.0f} MB."
        )

    def print_disk(self, items):
        world = self._world
        ledger = int(world.postgres.sql("test1", "SELECT pg_database_size('test1')").split()[2]) / items
        temporal = (world.project.temporal.folder / "temporal.db").stat().st_size / items
        print(f"An item takes {ledger / 1e3:.1f} kB in the ledger, and {temporal / 1e3:.1f} kB in Temporal.")


def _fixed_sum_ms():
    """A shared machine's own speed drifts, and this shows by how much."""
    began = time.thread_time()
    sum(n * n for n in range(2_000_000))
    return 1000 * (time.thread_time() - began)
