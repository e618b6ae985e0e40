"""`client.items` without a worker, and the ledger's schema."""

from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import papayya
from papayya._ledger import store_tables, tables
from papayya._ledger.ledger import Ledger
from papayya._ledger.migrator import HEAD, VERSION_TABLE


def test_refusals_carry_a_status(client):
    item = client.item("job")
    item.complete()
    for call, status in [
        (lambda: client.items.get("nothing"), 404),
        (lambda: client.items.steps("nothing"), 404),
        (lambda: client.items.cancel(item.id), 409),
        (lambda: client.items.resume(item.id), 409),
        (client.item("another", run_id=item.id).init, 409),
        (lambda: client.items.quarantine(item.id, " "), 400),
        (lambda: client.items.list(status="done"), 400),
        (lambda: client.items.create("", 1), 400),
        (lambda: client.items.create("job", object()), 400),
        (lambda: client.items.create("job", 1, item_id="x" * 257), 400),
    ]:
        with pytest.raises(papayya.PapayyaAPIError) as refused:
            call()
        assert refused.value.status == status


def test_a_cancelled_callers_step_is_recorded_and_its_next_is_refused(client):
    item = client.item("job")
    assert item.step("first", lambda: client.items.cancel(item.id)["status"])() == "cancelled"
    with pytest.raises(papayya.ItemCancelled):
        item.step("second", lambda: 2)()
    with pytest.raises(papayya.ItemCancelled):
        client.item("job", run_id=item.id).init()
    assert [step["label"] for step in client.items.steps(item.id)] == ["first"]


def test_the_migrations_build_the_schema_that_the_code_uses(database_url, tmp_path):
    ledger = Ledger.open(database_url or f"sqlite:///{tmp_path}/ledger.db")

    def differences(db):
        context = MigrationContext.configure(db, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, store_tables.metadata)

    assert ledger.read(differences).result() == []
    assert ScriptDirectory(str(Path(tables.__file__).parent / "migrations")).get_current_head() == HEAD
    ledger.close()
