"""Measures how the time for each row, and memory, change over a large run."""

import contextlib
import statistics
import time

import psutil


class Gauges:
    def __init__(self, world):
        self._world, self._tenths = world, 0
        self._last, self._sampled_at = None, 0
        self._calm_seconds = self._calm_rows = self._calm_cpu = 0
        self._sums = []
        self.worker_megabytes = []
        """The oldest worker's memory after each tenth of the rows."""

    def _now(self):
        return time.monotonic(), self._world.rows_answered, self._cpu_seconds()

    def _cpu_seconds(self):
        """The CPU time of the test, its workers and its servers."""
        postmaster = int((self._world.postgres.folder / "postmaster.pid").read_text().split()[0])
        roots, seconds = (psutil.Process(), psutil.Process(postmaster)), 0
        for process in {each for root in roots for each in (root, *root.children(recursive=True))}:
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def begin_calm(self):
        """The last fault is over, and rows are moving again."""
        self._last = self._now()

    def sample_speed(self):
        """Time a fixed sum every few seconds, because a shared machine's own speed drifts."""
        if time.monotonic() - self._sampled_at > 3:
            self._sampled_at, began = time.monotonic(), time.thread_time()
            sum(n * n for n in range(200_000))
            self._sums.append(time.thread_time() - began)

    def end_calm(self):
        seconds, rows, cpu = (now - last for now, last in zip(self._now(), self._last, strict=True))
        self._calm_seconds += seconds
        self._calm_rows += rows
        self._calm_cpu += cpu
        if (tenths := round(100 * self._world.rows_answered / self._world.rows) // 10) > self._tenths:
            self._tenths = tenths
            self._print()
            self._calm_seconds = self._calm_rows = self._calm_cpu = 0
            self._sums = self._sums[-1:]

    def _print(self):
        world, rows = self._world, max(self._calm_rows, 1)
        worker, temporal = (
            psutil.Process(each.pid).memory_info().rss / 1e6
            for each in (world.veteran, world.project.temporal.process)
        )
        self.worker_megabytes.append(worker)
        seconds, cpu, fixed = self._calm_seconds / rows, self._calm_cpu / rows, statistics.mean(self._sums)
        print(
            f"After {world.rows_answered:,} rows: {1000 * seconds:.0f} ms a row between faults, and "
            f"{1000 * cpu:.0f} ms of CPU, which is {cpu / fixed:.1f} fixed sums of {1000 * fixed:.1f} ms. "
            f"The oldest worker has {worker:.0f} MB, and Temporal {temporal:.0f} MB."
        )

    def print_disk(self, items):
        world = self._world
        ledger = int(world.postgres.sql("test1", "SELECT pg_database_size('test1')").split()[2]) / items
        temporal = (world.project.temporal.folder / "temporal.db").stat().st_size / items
        print(f"An item takes {ledger / 1e3:.1f} kB in the ledger, and {temporal / 1e3:.1f} kB in Temporal.")
