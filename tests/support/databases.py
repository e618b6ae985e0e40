"""Marks that run a test on one database, where its fixture would run it on both."""

import pytest
from servers import FULL_SIZE

sqlite_client = pytest.mark.parametrize("client", ["sqlite"], indirect=True)
"""For a test that uses `client`, and whose SQL other tests run on Postgres."""
postgres_client = pytest.mark.parametrize(
    "client", ["postgres", pytest.param("sqlite", marks=pytest.mark.soak_only)], indirect=True
)
"""For a slow test that uses `client`, and whose neighbours run on SQLite."""


def on_one_database(name):
    """For a slow test that uses `database_url`. `make soak` runs it on both."""
    chosen = pytest.mark.parametrize(
        "database_url", ["sqlite", "postgres"] if FULL_SIZE else [name], indirect=True
    )
    return lambda test: pytest.mark.soak(chosen(test))


postgres_project = on_one_database("postgres")
"""For a test of locking between workers that uses `each_project`."""
