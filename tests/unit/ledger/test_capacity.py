"""A run's concurrency cap, the limits on each tenant, and the admission of a submitted run's items."""

import pytest
from memory_ledger import LEASE_SECONDS, NO_LIMITS, lease_of

import papayya
from papayya._fences import Fence
from papayya._ledger.commands import retention, submissions
from papayya._ledger.limits import capacity
from papayya._ledger.limits.capacity import TenantLimits
from papayya._ledger.tables import starts
from papayya._statuses import ItemStatus

ONE_AT_ONCE, TWO_A_MINUTE = TenantLimits(concurrency=1), TenantLimits(rate="2/min")


def submit_and_claim(ledger, ids, limits=NO_LIMITS, **fields):
    for id in ids:
        ledger.submit(id, **fields)
    return [ledger.claim(id, limits=limits) for id in ids]


def test_items_beyond_a_runs_cap_wait_and_are_woken_in_order(ledger):
    ledger.add_run(concurrency_cap=2)
    rows = submit_and_claim(ledger, "abcd", run_id="run")
    assert [row.fence for row in rows] == [None, None, Fence.RUN_FULL, Fence.RUN_FULL]
    assert (rows[2].status, rows[2].reason) == ("queued", "waiting: its run is at concurrency_cap=2")
    assert [row.wake_at - ledger.now for row in rows[2:]] == [10, 11]

    released = ledger.release(lease_of(rows[0]), ItemStatus.PAUSED)
    assert [(row.id, row.wake_at) for row in ledger.run(capacity.wake_next, released)] == [("c", None)]
    assert [ledger.claim(id).status for id in "cd"] == ["running", "queued"]


def test_the_items_of_a_dead_host_use_no_capacity(ledger):
    submit_and_claim(ledger, "ab", ONE_AT_ONCE)
    ledger.now += LEASE_SECONDS
    ledger.renew("other")
    assert ledger.claim("b", "other", ONE_AT_ONCE).status == "running"


def test_each_tenant_of_each_agent_has_its_own_limit(ledger):
    for n, fields in enumerate([{}, {"partition_key": "x"}, {"partition_key": "x", "agent": "other"}]):
        first, second = submit_and_claim(ledger, [f"a{n}", f"b{n}"], ONE_AT_ONCE, **fields)
        assert (first.status, second.fence) == ("running", Fence.TENANT_FULL)
    assert ledger.get("b0").reason == "waiting: items without a tenant are at concurrency_per_key=1"
    assert ledger.get("b1").reason == "waiting: tenant 'x' is at concurrency_per_key=1"


def test_a_callers_item_is_not_created_until_there_is_capacity(ledger):
    lease = lease_of(ledger.call("a", limits=ONE_AT_ONCE))
    assert ledger.call("b", limits=ONE_AT_ONCE).limit == Fence.TENANT_FULL and ledger.get("b") is None
    ledger.release(lease, ItemStatus.COMPLETED)
    assert ledger.call("b", limits=ONE_AT_ONCE).status == "running"


def test_each_item_over_the_rate_waits_for_a_start_of_its_own_to_expire(ledger):
    submit_and_claim(ledger, "a", TWO_A_MINUTE)
    ledger.now += 5
    started, *waiting = submit_and_claim(ledger, "bcde", TWO_A_MINUTE)
    assert started.status == "running" and {row.fence for row in waiting} == {Fence.TENANT_RATE}
    assert [row.wake_at - ledger.now for row in waiting] == [55, 60, 115]

    ledger.now += 55
    assert [ledger.claim(id, limits=TWO_A_MINUTE).status for id in "cd"] == ["running", "queued"]


def test_only_an_items_first_start_counts_against_the_rate(ledger):
    first, _ = submit_and_claim(ledger, "ab", TWO_A_MINUTE)
    ledger.release(lease_of(first))
    assert ledger.claim("a", limits=TWO_A_MINUTE).status == "running"


def test_admission_takes_tenants_in_rotation_and_skips_one_that_is_full(ledger):
    def plan():
        return [row.id for row, _ in ledger.run(submissions.plan_admissions, "run", "queue").next]

    ledger.add_run()
    for tenant in "xy":
        for position in range(1, 5):
            ledger.submit(f"{tenant}{position}", run_id="run", partition_key=tenant, queue_position=position)
    assert plan() == []

    ledger.renew("host", queues={"queue": 2})
    assert plan() == ["x1", "y1", "x2", "y2"]
    for id in ("x1", "x2"):
        ledger.claim(id, limits=ONE_AT_ONCE)
    assert plan() == ["y1", "y2", "y3"]


@pytest.mark.parametrize(
    "options", [{"concurrency_per_key": 0}, {"rate_limit": "0/min"}, {"rate_limit": "5/hour"}]
)
def test_a_bad_limit_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        papayya.agent(**options)


def test_pruning_forgets_the_starts_of_tenants_that_have_gone(ledger):
    submit_and_claim(ledger, "a", TWO_A_MINUTE, partition_key="gone")
    ledger.now += 61
    ledger.renew("host")
    submit_and_claim(ledger, "b", TWO_A_MINUTE, partition_key="here")

    ledger.run(retention.delete_old_starts)

    assert [row.tenant for row in ledger.db.execute(starts.select())] == ["here"]
