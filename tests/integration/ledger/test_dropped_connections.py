"""A connection that is dropped in silence is noticed, and one that is only slow is left alone."""

import threading
import time
from types import SimpleNamespace

import pytest
from ledgers import sql
from servers import until

from papayya._ledger.backends import postgres_watchdog
from papayya._ledger.ledger import LedgerUnavailable

ADD, COUNT = "UPDATE counter SET n = n + 1", "SELECT n FROM counter"
real_times = pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.soak_only)])


@pytest.fixture(scope="module")
def url(postgres):
    url = postgres.new_database()
    postgres.sql(url, "CREATE TABLE counter AS SELECT 0 AS n")
    return url


@pytest.fixture
def quick():
    return True


@pytest.fixture(params=["direct", "transaction", pytest.param("session", marks=pytest.mark.soak_only)])
def behind(request, url, postgres, start_firewall, open_ledger, monkeypatch, quick):
    """A ledger behind a firewall, and the same ledger reached directly."""
    if quick:
        monkeypatch.setattr(postgres_watchdog, "_ASK_AFTER", 1)
        monkeypatch.setattr(postgres_watchdog, "_GRACE_TICKS", 3)
    is_direct = request.param == "direct"
    server = postgres if is_direct else request.getfixturevalue("start_pgbouncer")(request.param)
    firewall, direct = start_firewall(server.port), open_ledger(url)
    direct.write(sql, "UPDATE counter SET n = 0").result()
    ledger = open_ledger(url.replace(f":{postgres.port}/", f":{firewall.port}/"))
    return SimpleNamespace(firewall=firewall, ledger=ledger, direct=direct)


@real_times
def test_idle_connections_are_replaced(behind):
    for each in [behind.ledger.read(sql, "SELECT pg_sleep(0.1)") for _ in range(4)]:
        each.result()
    behind.firewall.drop()
    behind.ledger.write(sql, ADD).result(10)
    assert [behind.ledger.read(sql, COUNT).result(10) for _ in range(4)] == [1] * 4


@real_times
def test_a_write_that_is_dropped_midway_frees_its_locks_and_is_applied_once(behind):
    def add(db):
        sql(db, ADD)
        sql(db, "SELECT 'midway'")

    behind.firewall.drop_after = b"midway"
    behind.ledger.write(add).result(9)  # The server would free the row by itself after ten seconds.
    assert behind.firewall.drop_after is None and behind.direct.read(sql, COUNT).result() == 1


@pytest.mark.parametrize(("when", "count"), [("drop_after", 1), ("drop_at", 0)])
def test_a_commit_that_is_not_answered_is_reported_and_not_repeated(behind, when, count):
    setattr(behind.firewall, when, b"COMMIT;")
    with pytest.raises(LedgerUnavailable, match="may or may not have been saved"):
        behind.ledger.write(sql, ADD).result(10)
    assert behind.ledger.read(sql, COUNT).result(10) == count


def test_a_long_query_and_a_wait_for_a_lock_are_left_alone(behind, caplog):
    def hold(db):
        sql(db, ADD)
        is_held.set()
        sql(db, "SELECT pg_advisory_xact_lock(7)")

    is_held = threading.Event()
    long_query = behind.ledger.read(sql, "SELECT 'done' FROM pg_advisory_xact_lock(7), pg_sleep(2.5)")
    until(lambda: behind.direct.read(sql, "SELECT 1 FROM pg_locks WHERE objid = 7").result())
    holder = behind.ledger.write(hold)
    is_held.wait()
    behind.ledger.write(sql, ADD).result()
    holder.result()
    assert (long_query.result(), behind.direct.read(sql, COUNT).result()) == ("done", 2)
    assert any(b"pg_stat_activity" in each for each in behind.firewall.sent) and not caplog.records


@real_times
@pytest.mark.parametrize(
    "behind", ["direct", pytest.param("transaction", marks=pytest.mark.soak_only)], indirect=True
)
def test_a_server_that_vanishes_fails_every_operation_within_ten_seconds(behind):
    behind.firewall.is_down = True
    behind.firewall.drop()
    deadline = time.monotonic() + 10
    patient = behind.ledger.write_with_retry(sql, ADD)
    for each in [behind.ledger.read(sql, COUNT) for _ in range(40)]:
        with pytest.raises(LedgerUnavailable, match="did not answer in time"):
            each.result(deadline - time.monotonic())
    behind.firewall.is_down = False
    patient.result(30)
    assert behind.direct.read(sql, COUNT).result() == 1


@pytest.mark.parametrize("behind", ["direct"], indirect=True)
def test_closing_does_not_wait_for_a_dropped_connection(behind):
    behind.firewall.drop()
    began = time.monotonic()
    behind.ledger.close()
    assert time.monotonic() - began < 10
