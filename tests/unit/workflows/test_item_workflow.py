"""When the item workflow continues as new, and how it treats a host that is slow or silent."""

from types import SimpleNamespace
from unittest import mock

import pytest
from temporalio.exceptions import ActivityError, TimeoutError, TimeoutType

from papayya.workflows import item_activity_calls, item_workflow, web_ui
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import ENVELOPE, ItemSnapshot, Report, StepRequest


@pytest.fixture
def sdk(monkeypatch):
    monkeypatch.setattr(item_workflow, "workflow", sdk := mock.Mock())
    monkeypatch.setattr(item_activity_calls, "workflow", sdk)
    monkeypatch.setattr(item_workflow, "decode", list)
    return sdk


@pytest.mark.parametrize(
    ("events", "has_step", "continues"),
    [(2000, False, False), (2001, False, True), (4000, True, False), (4001, True, True)],
)
def test_a_long_history_waits_a_while_for_a_quiet_moment(sdk, events, has_step, continues):
    item = item_workflow.ItemWorkflow([])
    item.state, item._step_tasks = ItemState(last_request=7), {7: mock.Mock()} if has_step else {}
    sdk.info.return_value = SimpleNamespace(
        get_current_history_length=lambda: events, is_continue_as_new_suggested=lambda: False
    )
    item._continue_as_new_if_long()

    expected = [mock.call(args=[None, {ENVELOPE: {"seen": 7}}])] if continues else []
    assert sdk.continue_as_new.call_args_list == expected


def test_the_pickup_limit_doubles_after_each_miss_until_the_host_changes(sdk):
    item, missed = item_workflow.ItemWorkflow([]), ActivityError.__new__(ActivityError)
    missed.__cause__ = TimeoutError("late", type=TimeoutType.SCHEDULE_TO_START, last_heartbeat_details=[])

    def limit_then_miss():
        item._start_step(StepRequest(number=1, label="step", name="step"), None)
        item._suspect_host_if_timed_out(missed)
        return sdk.start_activity.call_args.kwargs["schedule_to_start_timeout"].total_seconds()

    assert [limit_then_miss() for _ in range(7)] == [5, 10, 20, 40, 80, 120, 120]
    item._apply_report(Report(snapshot=ItemSnapshot(revision=1, epoch=1, host="next", pickup_seconds=2)))
    assert [limit_then_miss() for _ in range(2)] == [2, 4]


def test_a_host_is_said_to_have_stopped_answering_after_a_timeout_and_not_after_a_late_report(sdk):
    item, missed = item_workflow.ItemWorkflow([]), ActivityError.__new__(ActivityError)
    missed.__cause__ = TimeoutError("silent", type=TimeoutType.HEARTBEAT, last_heartbeat_details=[])
    for revision, status, reason in ((2, "quarantine", "looks odd"), (1, "running", None)):
        snapshot = ItemSnapshot(revision=revision, epoch=1, host="host", status=status, reason=reason)
        item._apply_report(Report(snapshot=snapshot))

    assert item.state.needs_ledger_check and web_ui.status(item.state, "job").reason == "looks odd"
    item._suspect_host_if_timed_out(missed)
    assert "stopped answering" in web_ui.status(item.state, "job").reason
