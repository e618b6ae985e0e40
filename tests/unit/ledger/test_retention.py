"""Which old runs are kept for the sake of others."""

from memory_ledger import lease_of

from papayya._ledger.commands import retention
from papayya._ledger.rows import run_rows
from papayya._statuses import ItemStatus

FAR_AHEAD = 4e9


def finished(ledger, id, **fields):
    ledger.submit(id, **fields)
    ledger.release(lease_of(ledger.claim(id)), ItemStatus.COMPLETED)


def test_a_run_is_kept_while_an_unfinished_one_reuses_it(ledger):
    finished(ledger, "old")
    ledger.add_run(reuses='["old"]')
    assert ledger.run(retention.old_runs, FAR_AHEAD) == {}

    ledger.run(run_rows.update, "run", delivered=True)
    assert ledger.run(retention.old_runs, FAR_AHEAD).keys() == {"old", "run"}


def test_a_parent_is_kept_while_its_child_is_open(ledger):
    finished(ledger, "parent")
    ledger.add_run(parent_id="parent", exhausted=True)
    ledger.submit("child", run_id="run", parent_id="parent", parent_run_id="parent")
    assert ledger.run(retention.old_runs, FAR_AHEAD) == {}
