import pytest
from memory_ledger import MemoryLedger


@pytest.fixture
def ledger():
    """An empty ledger with one live host, whose id is `host`."""
    with MemoryLedger() as ledger:
        ledger.renew("host")
        yield ledger
