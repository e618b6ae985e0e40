"""What a long agent run leaves in Temporal and in the ledger. Exits 1 if either is over its limit."""

import asyncio
import os
import random
import sqlite3
import sys
import tempfile
from pathlib import Path

import papayya
from papayya.testing import ScriptedModel, tool_call

HISTORY_LIMIT_KB = 450
TURNS = (10, 20, 40, 80)
GROWTH_LIMIT = 1.1
"""How much more the ledger may hold for each turn of the longest run than of the shortest."""


@papayya.tool
def fetch(page: int, size: int) -> str:
    """Fetch a page."""
    return random.Random(page).randbytes(size // 2).hex()


class Reader(papayya.Agent):
    name, tools, max_turns = "reader", [fetch], None


def ledger_bytes(home: str) -> int:
    """Every value in every table."""
    with sqlite3.connect(Path(home) / "papayya.db") as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        rows = (row for table in tables for row in db.execute(f"SELECT * FROM {table}"))
        return sum(len(str(value).encode()) for row in rows for value in row if value is not None)


async def history_bytes(id: str) -> int:
    temporal, total = await papayya.Papayya().temporal(), 0
    run_id = None
    await temporal.get_workflow_handle(id).result()
    while True:  # Back through any runs that it has continued from.
        events = (await temporal.get_workflow_handle(id, run_id=run_id).fetch_history()).events
        total += sum(event.ByteSize() for event in events)
        if not (run_id := events[0].workflow_execution_started_event_attributes.continued_execution_run_id):
            return total


async def measure(home: str, turns: int, size: int) -> tuple[float, float]:
    before = ledger_bytes(home)
    model = ScriptedModel(*(tool_call(fetch, page=page, size=size) for page in range(turns)), "Done.")
    run = await Reader(model=model).run("Read every page.")
    assert run.output == "Done." and len(model.requests[-1].input[-1]["content"]) == size, run.error
    history, ledger = await history_bytes(run.run_id) / 1000, (ledger_bytes(home) - before) / 1000
    print(f"{turns:>2} x {size // 1000:>4} KB: history {history:>4.0f} KB, ledger {ledger:>5.0f} KB")
    return history, ledger


async def main(home: str) -> None:
    await Reader(model=ScriptedModel("Ready.")).run("Start the server.")
    sizes = {turns: await measure(home, turns, 10_000) for turns in TURNS}
    await measure(home, 1, 3_000_000)
    first, last = (sizes[turns][1] / turns for turns in (TURNS[0], TURNS[-1]))
    print(f"ledger for each turn: {first:.1f} KB at {TURNS[0]} turns, {last:.1f} KB at {TURNS[-1]}")
    sys.exit(sizes[40][0] >= HISTORY_LIMIT_KB or last > first * GROWTH_LIMIT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["PAPAYYA_HOME"] = folder
        asyncio.run(main(folder))
