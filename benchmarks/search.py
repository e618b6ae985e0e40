"""Vector search over 10,000 and 100,000 chunks, on both databases, against a bare NumPy scan.

The chunks are lines of prose from the Python that runs this, and the queries are other such lines, all
embedded by all-MiniLM-L6-v2 and kept in `build/`. A rotation gives SQLite them in 1,536 dimensions too.
A search is timed from its query's vector to its five texts. Exits 1 if recall is under 0.95, or if SQLite
takes over twice as long as the scan. Name `sqlite` or `postgres` to measure only that.
"""

import asyncio
import random
import re
import statistics
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

from papayya._ledger.ledger import Ledger
from papayya.context._vectors.collection import VectorCollection, record_change
from papayya.context._vectors.embedder import Embedder

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests" / "support"))
from minilm import MiniLM  # noqa: E402
from servers import Postgres, postgres_programs  # noqa: E402

SIZES, QUERIES, K, BATCH = (10_000, 100_000), 200, 5, 256
PROSE = re.compile(r"^\s*(?:# )?((?:[A-Za-z',.-]+ ){7,}[A-Za-z',.-]+)$", re.M)


def embedded() -> np.ndarray:
    if not (kept := ROOT / "build" / "search-vectors.npy").exists():
        files = (
            file for name in ("stdlib", "purelib") for file in Path(sysconfig.get_path(name)).rglob("*.py")
        )
        lines = sorted(
            {
                line
                for file in files
                if file.is_file()
                for line in PROSE.findall(file.read_text(errors="replace"))
            }
        )
        texts, model = random.Random(0).sample(lines, max(SIZES) + QUERIES), MiniLM()
        kept.parent.mkdir(exist_ok=True)
        np.save(kept, np.concatenate([model.embed(texts[n : n + 32])[0] for n in range(0, len(texts), 32)]))
    return np.load(kept)


def add(db, space: VectorCollection, vectors: np.ndarray, first: int) -> None:
    space.create(db)
    space.insert(
        db, [{"text": f"{first + n:<1000}", "embedding": row.tobytes()} for n, row in enumerate(vectors)]
    )
    record_change(db, space.id, len(vectors))


def scan(matrix: np.ndarray, query: np.ndarray) -> np.ndarray:
    """The least that finds the nearest unit vectors."""
    return np.argpartition(matrix @ query, -K)[-K:]


async def measure(name: str, url: str, vectors: np.ndarray) -> bool:
    ledger, queries, dimensions = Ledger.open(url), vectors[-QUERIES:], vectors.shape[1]
    space, stored, is_good = (
        VectorCollection.of(ledger, ["benchmark"], Embedder("minilm", dimensions)),
        0,
        True,
    )
    await space.prepare()
    for size in SIZES:
        matrix, started = vectors[:size].copy(), time.perf_counter()
        for first in range(stored, size, BATCH):
            ledger.write(add, space, matrix[first : first + BATCH], first).result()
        rate, stored, started = (size - stored) / (time.perf_counter() - started), size, time.perf_counter()
        await space.nearest(queries[0].tobytes(), K)
        first_search, ours, bare, right = time.perf_counter() - started, [], [], 0
        for block in np.split(
            queries, 10
        ):  # In turns, each long enough to have the processor's cache to itself.
            exact = []
            for query in block:
                started = time.perf_counter()
                exact.append(scan(matrix, query))
                bare.append(time.perf_counter() - started)
            for query, best in zip(block, exact, strict=True):
                started = time.perf_counter()
                hits = await space.nearest(query.tobytes(), K)
                ours.append(time.perf_counter() - started)
                right += len({int(hit.text) for hit in hits} & set(best.tolist()))
        ms, scan_ms, recall = (
            1000 * statistics.median(ours),
            1000 * statistics.median(bare),
            right / K / QUERIES,
        )
        print(
            f"{name:<9}{size:>8,} x {dimensions:<5} {ms:6.2f} ms, scan {scan_ms:6.2f} ms, "
            f"ratio {ms / scan_ms:5.2f}, recall {recall:.3f}, "
            f"first search {first_search:.2f} s, {rate:,.0f} stored a second",
            flush=True,
        )
        is_good &= recall >= 0.95 and (not ledger.is_sqlite or ms <= 2 * scan_ms)
    ledger.close()
    return is_good


def main(wanted: list[str]) -> bool:
    small, results = embedded(), []
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(1536, small.shape[1])))[0].astype(
        np.float32
    )
    for vectors in (small, small @ rotation.T):
        if "sqlite" in wanted:
            with tempfile.TemporaryDirectory() as folder:
                results.append(asyncio.run(measure("SQLite", f"sqlite:///{folder}/bench.db", vectors)))
        if "postgres" in wanted and vectors is small:
            postgres = Postgres(postgres_programs())
            try:
                postgres.sql("postgres", "ALTER SYSTEM SET shared_buffers = '2GB'")
                postgres.stop()
                postgres.start()
                results.append(asyncio.run(measure("Postgres", postgres.new_database(), vectors)))
            finally:
                postgres.remove()
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or ["sqlite", "postgres"]))
