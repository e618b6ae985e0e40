"""`client.runs.prune`, on a ledger that a checkpoint store has written."""

from datetime import timedelta

import pytest

import papayya
from papayya.durable import SQLiteStore


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PAPAYYA_HOME", str(tmp_path))
    monkeypatch.setenv("PAPAYYA_DATABASE_URL", f"sqlite:///{tmp_path}/ledger.db")
    papayya.map(lambda n: 1 / n, [1, 0], on_error="continue", store=SQLiteStore(tmp_path / "ledger.db"))
    return papayya.Papayya().runs


def test_a_dry_run_counts_what_would_be_deleted(runs):
    assert runs.prune(older_than=timedelta(days=1), dry_run=False)["runs"] == 0
    with pytest.raises(TypeError, match="dry_run"):
        runs.prune(older_than=timedelta(0))
    for dry_run in (True, False):
        found = runs.prune(older_than=timedelta(0), dry_run=dry_run)
        assert (found["runs"], found["items"], found["items_in_triage"]) == (1, 2, 1)
        assert len(runs.list()) == dry_run


@pytest.mark.parametrize("age", [30, "30d", timedelta(days=-1)])
def test_an_age_must_be_a_timedelta_that_is_not_negative(runs, age):
    with pytest.raises(papayya.PapayyaAPIError, match="older_than must be a timedelta"):
        runs.prune(older_than=age, dry_run=False)
    assert len(runs.list()) == 1
