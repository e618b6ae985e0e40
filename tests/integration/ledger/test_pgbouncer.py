"""The ledger works through a stock PgBouncer, in as few round trips as without it."""

import asyncio
import json
import os
import subprocess
import sys

import asyncpg
import pytest
from ledgers import sql
from servers import until

from papayya._ledger.backends import pooler_places
from papayya._ledger.backends import postgres as postgres_backend
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.ownership import hosts, standby_renewer
from papayya._ledger.tables import lock_name
from papayya._util.threads import in_thread

both_modes = pytest.mark.parametrize("mode", ["session", "transaction"])
IDLE_LIMIT = "SHOW idle_in_transaction_session_timeout"


@pytest.fixture(scope="module")
def url(postgres):
    """An address whose tables are found only if its setting is applied."""
    url = postgres.new_database()
    postgres.sql(url, "CREATE SCHEMA ours")
    return f"{url}?schema=ours"


@both_modes
def test_processes_migrate_at_once_and_share_fewer_sessions(mode, postgres, start_pgbouncer, open_ledger):
    def add(db):
        lock_name(db, "counter")
        sql(db, f"UPDATE counter SET n = {sql(db, 'SELECT n FROM counter') + 1}")

    pooler = start_pgbouncer(mode, **{"default_pool_size": 3} if mode == "transaction" else {})
    url = pooler.url(postgres.new_database())
    ledgers = [each.result() for each in [in_thread(lambda: open_ledger(url), name="open") for _ in "ab"]]
    assert ledgers[0].id == ledgers[1].id
    ledgers[0].write(sql, "CREATE TABLE counter AS SELECT 0 AS n").result()
    work = [(each.write(add), each.read(hosts.alive)) for each in ledgers * 20]
    assert [(write.result(), read.result()) for write, read in work] == [(None, [])] * 40
    assert ledgers[1].read(sql, "SELECT n FROM counter").result() == 40


def test_settings_hold_in_each_transaction_and_reach_no_other_client(url, start_pgbouncer, open_ledger):
    async def what_a_neighbour_sees():
        db = await asyncpg.connect(pooled.partition("?")[0], statement_cache_size=0)
        left = (
            "SELECT count(*) FROM pg_prepared_statements UNION SELECT count(*) FROM pg_locks WHERE objid > 0"
        )
        seen = [await db.fetch(each) for each in (IDLE_LIMIT, "SHOW search_path", left)]
        await db.close()
        return [value for rows in seen for (value,) in rows]

    ledger = open_ledger(pooled := start_pgbouncer("transaction", default_pool_size=1).url(url))
    assert ledger.write(sql, IDLE_LIMIT).result() == "10s"
    assert ledger.write_lease_with_retry(sql, IDLE_LIMIT).result() == "1s"
    assert ledger.read(sql, "SELECT current_schema").result() == "ours"
    ledger.write(lock_name, "anything").result()
    assert asyncio.run(what_a_neighbour_sees()) == ["0", '"$user", public', 0]


@both_modes
def test_a_transaction_that_is_ended_for_idling_runs_again(
    mode, url, start_pgbouncer, open_ledger, monkeypatch
):
    def stall_once(db):
        tries.append(sql(db, "SELECT pg_backend_pid()"))
        if len(tries) == 1:
            sql(db, "SET LOCAL idle_in_transaction_session_timeout = 1")
            is_there = f"SELECT 1 FROM pg_stat_activity WHERE pid = {tries[0]}"
            until(lambda: not direct.read(sql, is_there).result())  # This blocks the ledger's loop.

    monkeypatch.setattr(postgres_backend, "_LONG_SECONDS", 0)
    tries, direct = [], open_ledger(url)
    open_ledger(start_pgbouncer(mode).url(url)).write(stall_once).result()
    assert len(tries) == 2


@pytest.mark.parametrize(
    ("mode", "has_settings", "trips"),
    [
        (None, True, [3, 1]),
        ("session", False, [3, 1]),
        ("transaction", False, [3, 1]),
        ("transaction", True, [3, 3]),
    ],
)
def test_the_round_trips_of_a_write_and_a_read(
    mode, has_settings, trips, url, postgres, start_pgbouncer, start_firewall, open_ledger, monkeypatch
):
    def count(run):
        run(sql, "SELECT 1").result()
        firewall.sent.clear()
        run(sql, "SELECT 1").result()
        return len(firewall.sent)

    monkeypatch.setattr(pooler_places, "IDLE_SECONDS", 0)  # A pause must not cost a sign-in either.
    url = url if has_settings else url.partition("?")[0]
    firewall = start_firewall((start_pgbouncer(mode) if mode else postgres).port)
    ledger = open_ledger(url.replace(f":{postgres.port}/", f":{firewall.port}/"))
    assert [count(ledger.write), count(ledger.read)] == trips
    assert ledger.write(sql, IDLE_LIMIT).result() == "10s"


def test_the_standby_renews_a_lease(url, start_pgbouncer, open_ledger):
    ledger = open_ledger(pooled := start_pgbouncer("transaction").url(url))
    ledger.write(hosts.renew, "stalled", {}).result()
    ledger.write(sql, "UPDATE papayya_hosts SET lease_until = 0").result()
    settings = {
        "url": pooled,
        "host": "stalled",
        "pid": os.getpid(),
        "path": sys.path,
        "lease": 1,
        "limit": 600,
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-S", standby_renewer.__file__], stdin=subprocess.PIPE
    ) as it:
        it.stdin.write(json.dumps(settings).encode() + b"\n")
        it.stdin.flush()
        until(lambda: ledger.read(sql, "SELECT lease_until FROM papayya_hosts").result(), "a renewal")


def sessions_used(ledger):
    reads = [ledger.read(sql, "SELECT pg_backend_pid() FROM pg_sleep(0.01)") for _ in range(20)]
    return len({each.result() for each in reads})


def test_operations_take_turns_on_the_places_that_a_session_pool_has(
    url, start_pgbouncer, open_ledger, monkeypatch
):
    monkeypatch.setattr(pooler_places, "IDLE_SECONDS", 600)
    ledger = open_ledger(start_pgbouncer("session", default_pool_size=3).url(url))
    until(lambda: sessions_used(ledger) == 3)
    assert sessions_used(ledger) == 3


def test_idle_connections_leave_a_session_pool_to_other_processes(url, start_pgbouncer, open_ledger):
    pooled = start_pgbouncer("session", default_pool_size=3).url(url) + "&connect_timeout=90"
    first, own_pid = open_ledger(pooled), "SELECT pg_backend_pid()"
    lease_pid = first.write_lease_with_retry(sql, own_pid).result()
    until(lambda: sessions_used(first) == 2)
    second = open_ledger(pooled)
    assert len({lease_pid, second.read(sql, own_pid).result(), first.read(sql, own_pid).result()}) == 3


@pytest.mark.soak_only
def test_a_full_session_pool_is_named(url, start_pgbouncer, open_ledger, caplog):
    pooled = start_pgbouncer("session", default_pool_size=2).url(url)
    first, second = open_ledger(pooled), open_ledger(pooled)
    with pytest.raises(LedgerUnavailable, match="a pooler is full"):
        open_ledger(pooled)
    waiting = first.write_lease_with_retry(sql, "SELECT 1")
    until(lambda: "Enlarge the pool" in caplog.text)
    second.close()
    assert waiting.result(90) == 1


def test_a_setting_that_the_server_refuses_is_named(url, start_pgbouncer, open_ledger):
    for each in (url, start_pgbouncer("transaction").url(url)):
        with pytest.raises(LedgerUnavailable, match=r"refuses a setting in the address .*work_mum"):
            open_ledger(f"{each}&work_mum=1MB")
