"""Which of the ledger's tables erasure has to clear, and how stored values name a user."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest

import papayya
from papayya.client._erasure import sqlite_files
from papayya.client._erasure.subject import owners_of

GO_WITH_THEIR_OWNER = {
    "items": (
        "item_values steps decisions approvals waits events stream_events replies batch_requests "
        "unsaved_turns item_links erasures"
    ),
    "batch_requests": "batch_bodies",
    "sessions": "messages saved_turns",
    "runs": "maps estimates reservations delays batches batch_destinations run_decisions source_rows",
}
"""The database deletes these tables' rows together with the row that they refer to."""

ERASED_BY_A_QUERY = (
    "items runs sessions session_owners messages source_rows replies notifications starts traces reports "
    "spaces vectors cache_entries"
)

HOLD_NO_PERSONAL_DATA = {
    "ledger": "a random id",
    "version": "the number of the last migration",
    "readers": "the number of a migration",
    "hosts": "machines and processes",
    "members": "what each host can do",
    "codec_samples": "a fixed text",
    "agents": "each agent's name, and whether its latest items worked",
    "endpoints": "providers' rate limits and outages",
    "locks": "digests of names, and only while a lock is held",
    "documents": "the names of the application's own files of knowledge",
}


@pytest.fixture
def schema(tmp_path, monkeypatch):
    """For each table of a migrated ledger that has a cache, the tables whose deletions cascade to it."""
    monkeypatch.setenv("PAPAYYA_HOME", str(tmp_path))
    asyncio.run(papayya.db.cache().set("key", 1))
    cascades = "SELECT \"table\" FROM pragma_foreign_key_list(?) WHERE on_delete = 'CASCADE'"
    tables = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    with contextlib.closing(sqlite3.connect(papayya.db.sqlite_path())) as db:
        return {
            short(name): {short(owner) for (owner,) in db.execute(cascades, [name])}
            for (name,) in db.execute(tables).fetchall()
        }


def short(table):
    return table.removeprefix("papayya_")


def test_every_table_is_erased_or_holds_no_personal_data(schema):
    erased = set(ERASED_BY_A_QUERY.split())
    for owner, tables in GO_WITH_THEIR_OWNER.items():
        assert owner in erased
        assert [table for table in tables.split() if owner not in schema[table]] == []
        erased.update(tables.split())

    assert not erased & HOLD_NO_PERSONAL_DATA.keys()
    assert schema.keys() == erased | HOLD_NO_PERSONAL_DATA.keys(), (
        "List each table above. If it can hold a person's text or ids, make papayya/client/_erasure clear it."
    )


@pytest.mark.parametrize(
    ("data", "owners"),
    [
        ([{"user_id": "ann"}], {"ann"}),
        ([{"user_id": 7}], {"7"}),
        ([{"user_id": 7.0}], {"7"}),
        ([{"user_id": ""}, {"user_id": None}, "ann", None], set()),
        ([{"order": {"user_id": "ann"}}], {"ann"}),
        ([{"user_id": "ann", "friend": {"user_id": "bob"}}], {"ann"}),
        ([{"friend": {"user_id": "bob"}}, {"user_id": "ann"}], {"ann"}),
        ([[{"user_id": "ann"}, {"user_id": "bob"}]], {"ann", "bob"}),
    ],
)
def test_whose_a_value_is(data, owners):
    assert owners_of(*data) == owners


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "Nothing was named"),
        ({"user_id": None, "dry_run": False}, "Nothing was named"),
        ({"user_id": " "}, "user_id must be a string that is not blank"),
        ({"partition_key": "acme", "item_id": 7}, "item_id must be a string"),
        ({"user_id": "ann", "dry_run": "no"}, "dry_run"),
        ({"user_id": "ann", "timeout": -1}, "timeout"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_opened(arguments, complaint, tmp_path, monkeypatch):
    monkeypatch.setenv("PAPAYYA_HOME", str(tmp_path / "home"))
    with pytest.raises(papayya.PapayyaAPIError, match=complaint) as raised:
        papayya.Papayya().erase(**arguments)
    assert raised.value.status == 400
    assert not (tmp_path / "home").exists()


def test_a_file_is_rewritten_beside_a_writer_that_runs_checkpoints(tmp_path):
    path, done = tmp_path / "ledger.db", threading.Event()
    db = sqlite3.connect(path, isolation_level=None, timeout=90, check_same_thread=False)
    db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t(x); INSERT INTO t VALUES (zeroblob(5000000))")

    def write():
        while not done.wait(0.001):
            db.execute("INSERT INTO t VALUES (1)")

    (writer := threading.Thread(target=write)).start()
    with contextlib.closing(db):
        try:
            for _ in range(8):
                sqlite_files.rewrite(path)
        finally:
            done.set()
            writer.join()
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
