"""What a query costs on each route to Postgres, and how soon a connection dropped in silence is noticed.

A proxy stands in for the network. It stops forwarding but keeps acknowledging, so TCP's own timeouts never
fire. Exits 1 if anything takes ten seconds to notice. It needs PgBouncer.
"""

import contextlib
import logging
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from papayya._ledger import migrator
from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._ledger.tables import identity

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
from servers import Firewall, PgBouncer, Postgres, pgbouncer_program, postgres_programs

QUERIES, DROPS, LIMIT = 2000, 3, 10


def read_row(db: sa.Connection) -> object:
    return db.scalar(sa.select(identity.c.id))


def query_times(url: str) -> Iterator[float]:
    """The median milliseconds of a read, and of a write."""
    with contextlib.closing(Ledger.open(url)) as ledger:
        for run, operation in ((ledger.read, read_row), (ledger.write, migrator.probe_write)):
            found = []
            for _ in range(QUERIES):
                began = time.perf_counter()
                run(operation).result()
                found.append(1000 * (time.perf_counter() - began))
            yield statistics.median(found)


def seconds_to_notice(url: str, port: int, *, vanishes: bool) -> float:
    """From the drop until a write has succeeded or, if the server has vanished, has failed."""
    with (
        contextlib.closing(Firewall(port)) as firewall,
        contextlib.closing(Ledger.open(url.replace(f":{port}/", f":{firewall.port}/"))) as ledger,
    ):
        firewall.is_down = vanishes
        firewall.drop()
        began = time.perf_counter()
        error = ledger.write(migrator.probe_write).exception()
        assert isinstance(error, LedgerUnavailable) if vanishes else error is None, error
        return time.perf_counter() - began


def measure(name: str, url: str, port: int) -> bool:
    read, write = query_times(url)
    dropped, vanished = (
        max(seconds_to_notice(url, port, vanishes=each) for _ in range(DROPS)) for each in (False, True)
    )
    print(f"{name}: read {read:.2f} ms, write {write:.2f} ms, drop {dropped:.1f} s, outage {vanished:.1f} s")
    return max(dropped, vanished) < LIMIT


def main() -> bool:
    logging.disable(logging.WARNING)
    program = pgbouncer_program() or sys.exit("Install PgBouncer to run this benchmark.")
    with contextlib.ExitStack() as stack:
        stack.callback((postgres := Postgres(postgres_programs())).remove)
        url = postgres.new_database()
        results = [measure("direct", url, postgres.port)]
        for mode in ("session", "transaction"):
            stack.callback((pooler := PgBouncer(program, postgres, mode)).remove)
            results.append(measure(f"PgBouncer, {mode} mode", pooler.url(url), pooler.port))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
