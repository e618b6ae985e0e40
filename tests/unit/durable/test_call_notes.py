"""The typed view of `TaskEntry.call`, and the JSON that is stored there."""

import json

import pytest

from papayya.durable import DurableRunConfig, Item, TaskEntry
from papayya.durable._records import entries
from papayya.durable._records.call_notes import CallNotes, call_notes
from papayya.durable._records.transcript import conversation_of


def entry(call):
    return TaskEntry("work", 1, 0, "then", call=call)


@pytest.mark.parametrize("call", [None, {}, {"key": "k"}])
def test_a_missing_note_reads_as_its_default_and_a_misspelt_one_raises(call):
    notes = call_notes(entry(call))

    assert (notes.started, notes.error, notes.joins) == (False, None, ())
    with pytest.raises(AttributeError):
        _ = notes.stated


def test_amending_keeps_unknown_notes_adds_no_defaults_and_leaves_the_original():
    original = entry({"from_the_future": [1], "passed": True})
    amended = entries.amend(original, CallNotes(passed=False, usage=None))

    assert amended.call == {"from_the_future": [1], "passed": False, "usage": None}
    assert original.call == {"from_the_future": [1], "passed": True}
    assert entries.decode_entry(entries.encode_entry(amended)) == amended


@pytest.mark.parametrize(
    ("notes", "is_served"),
    [
        ({}, True),
        ({"fenced": True}, True),
        ({"started": True}, False),
        ({"objected": True}, False),
        ({"error": {"message": "no"}}, False),
        ({"error": {"message": "no"}, "passed": True}, True),
    ],
)
def test_which_entries_keep_their_step_from_running(notes, is_served):
    assert entries.can_serve(entry(notes)) is is_served


def test_the_stored_notes_are_as_earlier_versions_wrote_them():
    item = Item(DurableRunConfig("job"))
    item.step("outer", lambda: item.step("inner", lambda x: -x, repeatable=False)(-1))()
    inner, outer = (task.call for task in item.complete().tasks)
    inner.pop("made_at", None)  # It is left out if the call came within 5 ms.

    written = [
        {
            "id": "",
            "key": "c7824fc6c910ef1d842d330843ff61d6",
            "scope": "339016db51660d53719fdbcd29b75946",
            "label": "inner",
            "arguments": {"x": -1},
            "key_format": 2,
            "unrepeatable": True,
        },
        {
            "id": "",
            "key": "339016db51660d53719fdbcd29b75946",
            "scope": "",
            "label": "outer",
            "arguments": {},
            "key_format": 2,
        },
    ]
    assert json.dumps([inner | {"id": ""}, outer | {"id": ""}]) == json.dumps(written)


def test_a_request_with_another_system_prompt_is_shown_as_a_new_one():
    def request(system):
        messages = [{"role": "system", "text": system}, {"role": "user", "text": "Hi"}]
        return {"model": "m", "messages": messages, "reply": "Hello", "error": None}

    shown = conversation_of([request("Be brief"), request("Be brief"), request("Be kind")])
    assert [each["text"] for each in shown] == ["Be brief", "Hi", "Hello", "Hello", "Be kind", "Hi", "Hello"]
