"""Erasure finds what version 0.1.0 stored, although that version recorded no links and no owners."""

import contextlib
import gzip
import sqlite3

import pytest
from erasing import counts, found_in, ledger_of
from saving import RELEASES, stored


@pytest.mark.parametrize(
    "database_url", ["sqlite", pytest.param("postgres", marks=pytest.mark.soak_only)], indirect=True
)
def test_a_users_turns_and_memories_are_erased(each_project, database_url, request):
    project, name = each_project, "postgres" if database_url else "sqlite"
    dump = gzip.decompress((RELEASES / f"0.1.0/{name}.sql.gz").read_bytes()).decode()
    # The saved turns had no user. With one, that version stored this input and nothing else.
    turn = '{"message":"Hello","session_id":"chat"}'
    assert dump.count(turn) == 1
    dump = dump.replace(turn, '{"message":"Hello","user_id":"ann","session_id":"chat"}')
    if database_url:
        request.getfixturevalue("postgres").load(database_url, dump)
    else:
        (project.folder / ".papayya").mkdir()
        with contextlib.closing(sqlite3.connect(project.folder / ".papayya/papayya.db")) as db:
            db.executescript(dump)
    client = project.client
    before = stored(client)
    turns = [each["id"] for each in client.items.list() if isinstance(each["input"], dict)]
    texts = [*turns, "Ann likes tea", '"ann"', '"chat"']
    assert found_in(ledger_of(project, request), *texts) == texts

    report = counts(client.erase(user_id="ann", timeout=0))

    assert report.pop("steps") == sum(len(before[id][-1]) for id in turns)
    assert report == {"items": 2, "open_items": 1, "traces": 2, "sessions": 1, "messages": 2, "memories": 1}
    assert found_in(ledger_of(project, request), *texts) == []
    after = stored(client)
    assert {id: after.get(id) for id in before} == before | dict.fromkeys(turns)
    assert spent(after) == pytest.approx(spent(before))


def spent(items):
    return sum(cost for *_, cost, _ in items.values())
