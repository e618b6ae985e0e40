"""Typed messages are sent as the same bytes that earlier releases sent."""

import base64
import gzip
import json
from pathlib import Path

import pytest

from papayya._fences import Fence, FenceInputs, FenceViolation
from papayya.workflows import messages, web_ui
from papayya.workflows.data_converter import DATA_CONVERTER
from papayya.workflows.item_state import ItemState

CONVERTER = DATA_CONVERTER.payload_converter
HISTORIES = sorted((Path(__file__).parents[2] / "upgrades" / "releases").glob("*/histories.json.gz"))
STEP = messages.StepInput, messages.StepResult
INPUT_AND_RESULT = {
    messages.POLL_ITEM: (messages.AttemptInput, messages.Report),
    messages.SYNC_WITH_LEDGER: (messages.SyncInput, messages.SyncResult),
    messages.FEED: (messages.RunWorkflowInput, messages.RunProgress),
    messages.CANCEL_RUN: (messages.RunWorkflowInput, messages.RunProgress),
    messages.RESUME_RUN: (messages.RunWorkflowInput, None),
    messages.CALLBACK: (messages.RunWorkflowInput, None),
    messages.SUBMIT: (messages.ScheduleInput, None),
    messages.FOLLOW_UP: (messages.Origin, None),
    messages.NOTIFY: (messages.RunWorkflowInput, None),
    messages.ADVANCE_BATCHES: (messages.BatchWorkflowInput, messages.BatchProgress),
}


def sent(value):
    return json.loads(CONVERTER.to_payload(value).data)


def saved_messages(history):
    """The type and the bytes of each message in a history."""

    def last(payloads):
        return base64.b64decode(payloads["payloads"][-1]["data"])

    result_types = {}
    for event in history["events"]:
        if scheduled := event.get("activityTaskScheduledEventAttributes"):
            name, data = scheduled["activityType"]["name"], last(scheduled["input"])
            is_park_of_item = name == messages.PARK and b'"origin"' in data
            types = INPUT_AND_RESULT.get(messages.POLL_ITEM if is_park_of_item else name, STEP)
            result_types[event["eventId"]] = types[1]
            yield types[0], data
        elif completed := event.get("activityTaskCompletedEventAttributes"):
            if type := result_types[completed["scheduledEventId"]]:
                yield type, last(completed["result"])
        elif "result" in (marker := event.get("markerRecordedEventAttributes", {}).get("details", {})):
            is_offer = json.loads(last(marker["data"]))["activity_type"] == messages.OFFER_ITEM
            if "data" in marker["result"]["payloads"][-1]:  # An offer that is declined returns nothing.
                yield messages.Report if is_offer else messages.StepResult, last(marker["result"])
        elif signal := event.get("workflowExecutionSignaledEventAttributes"):
            if signal["signalName"] == messages.REPORT:
                yield messages.Report, last(signal["input"])
        elif (started := event.get("workflowExecutionStartedEventAttributes")) and (
            state := json.loads(last(started["input"])).get(messages.ENVELOPE)
        ):
            yield ItemState, CONVERTER.to_payload(state).data


@pytest.mark.parametrize("path", HISTORIES, ids=lambda path: path.parent.name)
def test_a_releases_messages_are_read_and_written_back_unchanged(path):
    types = set()
    for history in json.loads(gzip.decompress(path.read_bytes())).values():
        for type, data in saved_messages(history):
            message = CONVERTER.from_payload(CONVERTER.to_payload(json.loads(data)), type)
            assert isinstance(message, type) and CONVERTER.to_payload(message).data == data
            types.add(type)
    assert types >= {ItemState, messages.Report, messages.SyncResult, messages.RunProgress, *STEP}


def test_renamed_fields_keep_their_names_on_the_wire():
    decision = messages.Decision(action="resume", request_id="1")
    state = ItemState(
        snapshot=messages.ItemSnapshot(epoch=1),
        epoch_host="host",
        last_report=2,
        last_request=3,
        wait_reason="a lock",
        fence_inputs=FenceInputs(streak=1),
        decisions=[decision],
        needs_ledger_check=True,
        is_overdue=True,
    )
    state.record_signal_result(decision, "no")
    step = messages.StepInput(number=1, epoch=1, last_request=1, violation=FenceViolation(Fence.CAP, "why"))

    assert sent(state) == {
        "standing": {"epoch": 1},
        "driver": "host",
        "heard": 2,
        "seen": 3,
        "note": "a lock",
        "gauges": {"streak": 1},
        "doubts_host": True,
        "overdue": True,
        "ignored": ["no"],
        "settled": [{"request_id": "1", "action": "resume", "call_id": None, "refusal": "no"}],
    }
    assert ItemState.model_validate(sent(state)) == state
    assert sent(step) == {"number": 1, "epoch": 1, "seen": 1, "trip": {"fence": "cap", "reason": "why"}}


def test_the_answer_to_a_query_has_every_field():
    approval = messages.ApprovalPreview(call_id="c", name="refund", agent="job")
    state = ItemState(snapshot=messages.ItemSnapshot(status="paused", approvals=[approval]))

    assert sent(web_ui.status(state, "job")) == {
        "state": "paused",
        "reason": None,
        "outcome": "ok",
        "steps": 0,
        "pending_steps": [],
        "tokens": 0,
        "cost_usd": 0.0,
        "cost_priced": True,
        "pending_approvals": [
            {"call_id": "c", "name": "refund", "agent": "job", "arguments": None, "expires_at": None}
        ],
        "pending_waits": [],
        "signals": [],
        "unsettled_signals": 0,
        "ignored_signals": [],
        "revision": 0,
    }
    assert sent(messages.RunQueryResult(ignored_signals=[])) == {
        "state": "queued",
        "reason": None,
        "counts": {},
        "cost_usd": 0.0,
        "cost_priced": True,
        "ignored_signals": [],
    }
