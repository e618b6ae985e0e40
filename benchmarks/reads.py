"""Triage, listing and the dashboard's pages over a ledger of 100,000 items, a tenth of them failed.

The items are submitted as usual, and then given endings in the ledger, since running them would take an
hour. `PAPAYYA_DATABASE_URL` may name an empty Postgres database. Exits 1 if a read takes 1.5 s or more,
or a page's first view, which sums every item twice, 3 s.
"""

import os
import statistics
import sys
import tempfile
import time

import sqlalchemy as sa
from starlette.testclient import TestClient

import papayya
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.tables import items as table
from papayya._settings import Settings
from papayya.dashboard.app import create_dashboard
from papayya.worker.connections import Connections

ITEMS = 100_000
LIMIT_SECONDS = 1.5
ERRORS = ("KeyError: 'topic'", "TimeoutError: order {} timed out", "ValueError: row {} has no customer")


def finish(db: sa.Connection, run_id: str, first: int) -> None:
    page, fails = table.c.number.between(first, first + 4999), table.c.number % 10 == 0
    started = {"status": "running", "queue_position": None, "epoch": 1, "cost_nanos": 210_000}
    db.execute(table.update().where(page), started)
    db.execute(table.update().where(page, ~fails), {"status": "completed"})
    for found in db.execute(sa.select(table).where(page, fails)).all():
        item_rows.change_status(
            db, item_rows.to_row(found), "failed", ERRORS[found.number % 3].format(found.number)
        )
    run_rows.update(db, run_id, delivered=True)


def main() -> None:
    client, project = papayya.Papayya(), Connections.of(Settings.load())
    rows = (
        {"input": f"row {n}", "item_id": f"key-{n}", "partition_key": f"tenant-{n % 97}"}
        for n in range(ITEMS)
    )
    started = time.perf_counter()
    id = client.runs.create("job", rows)["id"]
    print(f"{ITEMS:,} items submitted in {time.perf_counter() - started:.0f} s")
    for first in range(1, ITEMS + 1, 5000):
        project.run(project.ledger()).write(finish, id, first).result()
    assert [cluster["count"] for cluster in client.triage.clusters()] == [3334, 3333, 3333]

    reads = {
        "triage.clusters()": client.triage.clusters,
        "triage.list()": client.triage.list,
        "triage.list(), last page": lambda: client.triage.list(cursor="500"),
        "triage.list(tenant=)": lambda: client.triage.list(tenant="tenant-5"),
        "items.list(limit=50)": lambda: client.items.list(limit=50),
        "items.list(run_id=, status=, limit=50)": lambda: client.items.list(
            run_id=id, status="failed", limit=50
        ),
        "items.list(item_id_prefix=)": lambda: client.items.list(item_id_prefix="key-9999"),
        "items.cohort(run_id=, limit=50)": lambda: client.items.cohort(run_id=id, limit=50),
        "runs.get()": lambda: client.runs.get(id),
        "runs.list(limit=20)": lambda: client.runs.list(limit=20),
    }
    pages = ["/", f"/run?id={id}", f"/run?id={id}&show=degraded", "/inbox", "/agents", "/search?q=key-5"]
    pages.append(f"/item?id={client.items.get('key-5')['id']}")
    http = TestClient(create_dashboard(None), "http://localhost")
    for page in pages:
        reads[f"{page.replace(id, '')[:36]}, first"] = lambda page=page: (
            TestClient(create_dashboard(None), "http://localhost").get(page).raise_for_status()
        )
        reads[f"{page.replace(id, '')[:36]}, again"] = lambda page=page: http.get(page).raise_for_status()
    slowest = 0.0
    for name, read in reads.items():
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            assert read()
            seconds.append(time.perf_counter() - started)
        slowest = max(slowest, statistics.median(seconds) / (2 if name.endswith("first") else 1))
        print(f"{name:<46}{statistics.median(seconds):.3f} s")
    sys.exit(slowest >= LIMIT_SECONDS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["PAPAYYA_HOME"] = home
        main()
