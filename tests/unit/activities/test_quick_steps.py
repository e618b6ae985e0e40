"""Which steps a host asks to have run as local activities."""

import pytest

from papayya._timings import Timings
from papayya.activities._bridge.quick_steps import QuickSteps, Stretch


@pytest.fixture
def host():
    host = QuickSteps(Timings())
    host.runs_workflows = True
    return host


def test_a_step_that_overran_is_slow_for_every_item_until_a_call_of_it_ends(host):
    first, second = Stretch(host, "triage"), Stretch(host, "triage")
    assert second.has_room_for("ask")

    first.note_overrun("ask")
    assert not second.has_room_for("ask")
    assert second.has_room_for("save") and Stretch(host, "other").has_room_for("ask")

    first.note_duration("ask", 1.5)
    assert second.has_room_for("ask")


def test_a_stretch_is_full_after_a_hundred_steps(host):
    stretch = Stretch(host, "triage")
    for _ in range(100):
        stretch.extend("save")
    assert not stretch.has_room_for("save")

    stretch.end()
    assert stretch.has_room_for("save")
