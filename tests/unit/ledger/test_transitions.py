"""The table of an item's transitions is enforced, and allows exactly what the ledger's operations do."""

import itertools

import pytest
from memory_ledger import LEASE_SECONDS, lease_of

from papayya import _statuses
from papayya._fences import Fence, FenceViolation
from papayya._ledger.commands import submissions
from papayya._ledger.limits.capacity import TenantLimits
from papayya._ledger.ownership import claims, eviction, leases
from papayya._ledger.reports import causes
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import ITEM_TRANSITIONS, ItemStatus
from papayya.durable import DurableRunConfig, Item, SQLiteStore

ALLOWED = {(old, new) for old, targets in ITEM_TRANSITIONS.items() for new in targets}


def test_only_the_transitions_in_the_table_are_written(ledger):
    for old, new in itertools.product(ItemStatus, repeat=2):
        ledger.submit(id := f"{old} to {new}")
        row = ledger.run(item_rows.overwrite_status, ledger.get(id), old)
        if (old, new) in ALLOWED:
            ledger.run(item_rows.change_status, row, new)
            assert (ledger.get(id).status, ledger.get(id).revision) == (new, row.revision + 1)
        else:
            with pytest.raises(item_rows.IllegalTransition, match=f"from {old} to {new}"):
                ledger.run(item_rows.change_status, row, new)
            assert ledger.get(id) == row


def test_the_operations_make_every_transition_in_the_table(ledger):
    ids = map(str, itertools.count())
    one_at_a_time = TenantLimits(concurrency=1)
    ledger.call("occupies the tenant's only place")
    ledger.add_run()

    def ended(status, **fields):
        ledger.submit(id := next(ids), **fields)
        ledger.release(lease_of(ledger.claim(id)), status)
        return id

    for status in (None, *ItemStatus):
        ended(status)
    for status, actions in {
        None: ["quarantine", "cancel"],
        ItemStatus.PAUSED: ["resume", "quarantine", "cancel"],
        ItemStatus.QUARANTINE: ["release", "discard"],
    }.items():
        for action in actions:
            ledger.decide(ended(status), action)
    ledger.claim(ended(None), limits=one_at_a_time)
    ledger.claim(ended(ItemStatus.FAILED), limits=one_at_a_time, again=True)
    ledger.claim(ended(ItemStatus.FAILED), again=True)
    ledger.call(ended(ItemStatus.COMPLETED))

    # A caller's item is released from quarantine while it is hosted, and again once it is not.
    lease = lease_of(ledger.call("called", call_style="input"))
    for action in ("quarantine", "release", "quarantine"):
        ledger.decide("called", action)
    ledger.release(lease)
    for action in ("release", "resume"):
        ledger.decide("called", action)
    ledger.claim("called")

    failed = ended(ItemStatus.FAILED, run_id="run")
    ledger.submit("fenced", run_id="run")
    ledger.run(run_rows.pause, "run", Fence.CREDIT, "credit")
    ledger.run(claims.park_if_fenced, "fenced")
    ledger.run(run_rows.update, "run", cancelled=True)
    ledger.claim(failed, again=True)

    assert ledger.transitions() == ALLOWED


def test_the_groups_of_statuses():
    assert _statuses.OPEN == ("queued", "running", "paused", "quarantine")
    assert _statuses.FINISHED == ("completed", "failed", "cancelled")
    assert _statuses.PARKED == ("paused", "quarantine")
    assert _statuses.QUARANTINABLE == ("queued", "running", "paused")


def test_cancelling_in_bulk_keeps_to_the_table(ledger):
    ledger.add_run()
    for id in ("waiting", "quarantined", "admitted"):
        ledger.submit(id, run_id="run", queue_position=1)
    ledger.decide("quarantined", "quarantine")
    ledger.run(submissions.admit, ["admitted"])

    assert [ledger.run(submissions.cancel_waiting, "run", "why") for _ in range(2)] == [False, True]
    assert [ledger.get(id).status for id in ("waiting", "quarantined", "admitted")] == [
        "cancelled",
        "cancelled",
        "queued",
    ]
    assert ledger.transitions() <= ALLOWED


@pytest.mark.parametrize("backed_up_at", ["queued", "running"])
def test_an_item_goes_on_from_a_restored_backup(ledger, backed_up_at):
    ledger.submit("item")
    if backed_up_at == "running":
        ledger.claim("item")
    ledger.db.exec_driver_sql("SAVEPOINT backup")
    lease = lease_of(ledger.claim("item"))
    finished = ledger.release(lease, ItemStatus.COMPLETED)
    ledger.db.exec_driver_sql("ROLLBACK TO backup")

    assert ledger.release(lease, ItemStatus.COMPLETED).status == backed_up_at
    assert ledger.run(item_rows.raise_revision_above, "item", finished.revision).revision > finished.revision
    ledger.now += LEASE_SECONDS
    ledger.renew("next")
    assert ledger.release(lease_of(ledger.claim("item", "next")), ItemStatus.COMPLETED).status == "completed"


@pytest.mark.parametrize(("submitted", "deaths"), [(True, 3), (False, 4)])
def test_an_item_that_keeps_killing_its_host_is_quarantined(ledger, submitted, deaths):
    ledger.submit("item", submitted=submitted)
    for number in range(deaths):
        ledger.renew(host := f"host {number}")
        ledger.run(leases.start_deferred, lease_of(ledger.claim("item", host)))
        ledger.now += LEASE_SECONDS
        row = ledger.run(eviction.evict_dead_host, "item")
        assert (row.status == "quarantine") == (number == deaths - 1)


def test_rows_carry_enums_and_clusters_keep_the_ids_that_strings_gave(ledger):
    ledger.submit("item")
    violation = FenceViolation(Fence.BUDGET, "budget")
    ledger.release(lease_of(ledger.claim("item")), ItemStatus.PAUSED, reason="budget", violation=violation)
    row = ledger.get("item")
    assert row.status is ItemStatus.PAUSED and row.fence is Fence.BUDGET
    assert row.cluster == causes.cluster_id("job", "paused", "budget", None, None, "budget")


def test_a_checkpoint_store_accepts_any_status_at_any_time(tmp_path):
    store = SQLiteStore(tmp_path / "store.db")
    Item(DurableRunConfig("job", run_id="item", store=store)).complete()
    for status, loaded in [("failed", "failed"), ("made up", "running"), ("completed", "completed")]:
        store.set_status("item", status)
        assert store.load("item").status == loaded
    store.close()


def test_a_step_that_is_known_to_be_new_is_still_committed_only_once(ledger):
    lease = lease_of(ledger.call("item"))
    for _ in range(2):
        row = ledger.commit(lease, cost_nanos=5, execution="one", new_at=0)
    assert (row.step_count, row.cost_nanos) == (1, 5) and row == ledger.get("item")
