"""A connection that is dropped in silence is noticed, and one that is only slow is left alone.

Statements have no time limit here, so only the watchdog can end a wait. The promised ten seconds are checked
under `make soak`, because a machine that runs other tests at the same time could miss them.
"""

import threading
import time
from types import SimpleNamespace

import pytest
from ledgers import sql
from servers import FULL_SIZE, until

from papayya._ledger.backends import postgres_watchdog
from papayya._ledger.ledger import LedgerUnavailable
from papayya._util.threads import in_thread

ADD, COUNT = "UPDATE counter SET n = n + 1", "SELECT n FROM counter"
NO_IDLE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = 0"
LIMIT = 10 if FULL_SIZE else 90
ROUTES = ("direct", "transaction", "session")

pytestmark = pytest.mark.soak


def routes(*usual):
    """Run a test on these routes to the server, and on the others too under `make soak`."""
    cases = [pytest.param(each, marks=() if each in usual else pytest.mark.soak_only) for each in ROUTES]
    return pytest.mark.parametrize("behind", cases, indirect=True)


@pytest.fixture(scope="module")
def url(postgres):
    url = postgres.new_database()
    postgres.sql(url, "CREATE TABLE counter AS SELECT 0 AS n")
    return url


@pytest.fixture
def behind(request, url, postgres, start_firewall, open_ledger, monkeypatch):
    """A ledger behind a firewall, and the same ledger reached directly."""
    is_direct = request.param == "direct"
    server = postgres if is_direct else request.getfixturevalue("start_pgbouncer")(request.param)
    firewall, direct = start_firewall(server.port), open_ledger(url)
    direct.write(sql, "UPDATE counter SET n = 0").result()
    ledger = open_ledger(url.replace(f":{postgres.port}/", f":{firewall.port}/") + "?command_timeout=0")
    if not FULL_SIZE:
        monkeypatch.setattr(postgres_watchdog, "_ASK_AFTER", 1)
    return SimpleNamespace(firewall=firewall, ledger=ledger, direct=direct)


@routes("direct")
def test_idle_connections_are_all_replaced_at_once(behind, caplog):
    for each in [behind.ledger.read(sql, "SELECT pg_sleep(0.1)") for _ in range(4)]:
        each.result()
    behind.firewall.drop()
    behind.ledger.write(sql, ADD).result(LIMIT)
    assert [behind.ledger.read(sql, COUNT).result(LIMIT) for _ in range(4)] == [1] * 4
    assert caplog.text.count("stopped answering") == 1


@routes("direct", "transaction")
def test_a_write_that_is_dropped_midway_frees_its_locks_and_is_applied_once(behind):
    def add(db):
        for statement in (NO_IDLE_LIMIT, ADD, "SELECT 'midway'"):
            sql(db, statement)

    behind.firewall.drop_after = b"midway"
    behind.ledger.write(add).result(LIMIT)
    assert behind.firewall.drop_after is None and behind.direct.read(sql, COUNT).result() == 1


@routes("direct")
@pytest.mark.parametrize(
    ("when", "count"), [("drop_after", 1), pytest.param("drop_at", 0, marks=pytest.mark.soak_only)]
)
def test_a_commit_that_is_not_answered_is_reported_and_not_repeated(behind, when, count):
    setattr(behind.firewall, when, b"COMMIT;")
    with pytest.raises(LedgerUnavailable, match="may or may not have been saved"):
        behind.ledger.write(sql, ADD).result(LIMIT)
    assert behind.ledger.read(sql, COUNT).result(LIMIT) == count


@routes("direct", "transaction")
def test_statements_that_wait_for_a_lock_are_left_alone(behind, caplog):
    def hold(db):
        for statement in (NO_IDLE_LIMIT, "LOCK counter"):
            sql(db, statement)
        is_held.set()
        may_end.wait()

    def add_many(db):
        db.exec_driver_sql("UPDATE counter SET n = n + $1", [(1,), (2,)])

    def add_untracked(db):
        sql(db, "SET LOCAL track_activities = off")
        sql(db, ADD)

    def inquiries():
        return sum(b"pg_stat_activity" in each for each in behind.firewall.sent)

    read, write = behind.ledger.read, behind.ledger.write
    for start in (lambda: read(sql, COUNT), lambda: write(add_many), lambda: write(add_untracked)):
        is_held, may_end = threading.Event(), threading.Event()
        holder = behind.direct.write(hold)
        is_held.wait()
        behind.firewall.sent.clear()
        waiting = start()
        try:
            # Inquiries do not overlap, and each sends its statement at most twice. So one has then ended.
            until(lambda: inquiries() > 2)
        finally:
            may_end.set()
        holder.result()
        waiting.result()
    assert behind.direct.read(sql, COUNT).result() == 4
    assert not caplog.records


@routes("direct")
def test_a_server_that_vanishes_fails_every_operation_that_does_not_retry(behind):
    behind.firewall.is_down = True
    behind.firewall.drop()
    deadline = time.monotonic() + LIMIT
    patient = behind.ledger.write_with_retry(sql, ADD)
    for each in [behind.ledger.read(sql, COUNT) for _ in range(40)]:
        with pytest.raises(LedgerUnavailable, match="did not answer in time"):
            each.result(deadline - time.monotonic())
    behind.firewall.is_down = False
    patient.result(LIMIT)
    assert behind.direct.read(sql, COUNT).result() == 1


@routes("direct")
def test_closing_does_not_wait_for_a_dropped_connection(behind):
    behind.firewall.drop()
    assert in_thread(behind.ledger.close, name="close").exception(LIMIT) is None
