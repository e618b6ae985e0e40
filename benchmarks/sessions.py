"""Appending a turn of two messages to a session of 10 and of 10,000, on both databases.

The two sizes take turns, and each append is undone. Exits 1 if the long session takes 1.25 times as long.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from papayya import db

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
from servers import Postgres, postgres_programs

SIZES, ROUNDS = (10, 10_000), 300
TURN = [{"role": role, "content": "word " * 100} for role in ("user", "assistant")]


async def measure(name: str) -> float:
    seconds: dict[int, list[float]] = {size: [] for size in SIZES}
    for size in SIZES:
        await db.session(str(size)).add_items(TURN * (size // 2))
    for _ in range(ROUNDS):
        for size in SIZES:
            session, started = db.session(str(size)), time.perf_counter()
            await session.add_items(TURN)
            seconds[size].append(time.perf_counter() - started)
            for _ in TURN:
                await session.pop_item()
    short, long = (1000 * statistics.median(seconds[size]) for size in SIZES)
    print(f"{name:<9} {short:.2f} ms at {SIZES[0]} messages, {long:.2f} ms at {SIZES[1]:,}")
    return long / short


if __name__ == "__main__":
    postgres = Postgres(postgres_programs())
    try:
        with tempfile.TemporaryDirectory() as folder:
            ratios = []
            for name, url in (
                ("SQLite", f"sqlite:///{folder}/bench.db"),
                ("Postgres", postgres.new_database()),
            ):
                os.environ["PAPAYYA_DATABASE_URL"] = url
                ratios.append(asyncio.run(measure(name)))
    finally:
        postgres.remove()
    sys.exit(max(ratios) >= 1.25)
