"""Opens Postgres ledgers in the test's own process."""

import pytest
from servers import Firewall

from papayya._ledger.ledger import Ledger


def sql(db, statement):
    """A ledger operation that runs a statement, and returns its first value if it has one."""
    result = db.exec_driver_sql(statement)
    return result.scalar() if result.returns_rows else None


@pytest.fixture
def open_ledger():
    opened = []
    yield lambda url: opened.append(Ledger.open(url)) or opened[-1]
    for ledger in opened:
        ledger.close()


@pytest.fixture
def start_firewall():
    started = []
    yield lambda port: started.append(Firewall(port)) or started[-1]
    for firewall in started:
        firewall.close()
