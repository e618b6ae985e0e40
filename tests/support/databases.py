"""Marks that run a test on one database, where its fixture would run it on both."""

import pytest
from servers import FULL_SIZE

sqlite_client = pytest.mark.parametrize("client", ["sqlite"], indirect=True)
"""For a test that uses `client`, and whose SQL other tests run on Postgres."""

postgres_project = pytest.mark.parametrize(
    "database_url", ["sqlite", "postgres"] if FULL_SIZE else ["postgres"], indirect=True
)
"""For a test of locking between workers that uses `each_project`. `make soak` runs it on SQLite too."""
