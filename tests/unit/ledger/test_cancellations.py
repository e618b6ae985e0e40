"""Cancellations that papayya makes by itself."""

import pytest
from memory_ledger import lease_of

from papayya._control.operator_actions import record_cancellation
from papayya._ledger.commands import replays
from papayya._ledger.rows import item_rows
from papayya._statuses import ItemStatus


def failed(ledger, id):
    ledger.submit(id)
    return ledger.release(lease_of(ledger.claim(id)), ItemStatus.FAILED)


def test_a_cancellation_that_came_too_late_does_not_block_one_after_a_retry(ledger):
    failed(ledger, "a")
    assert ledger.run(record_cancellation, "a", "its run was cancelled").status == "failed"

    ledger.call("a")

    assert ledger.run(record_cancellation, "a", "its run was cancelled").status == "cancelled"


@pytest.mark.parametrize("running", "ab")
def test_a_replay_that_is_refused_cancels_no_child(ledger, running):
    ledger.run(item_rows.update, failed(ledger, "parent"), child_run="run")
    ledger.add_run(parent_id="parent")
    for id in "ab":
        ledger.submit(id, run_id="run", parent_id="parent")
    ledger.claim(running)
    ledger.add_run("replay", task_queue="queue")

    ledger.run(replays.replay_all, ledger.get_run("replay"), {"parent": 1}, fresh=False, by=None)

    assert {ledger.get(id).status for id in "ab"} == {"running", "queued"}
