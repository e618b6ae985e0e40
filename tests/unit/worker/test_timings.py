"""The settings for leases and heartbeats."""

import pytest

from papayya._timings import Timings
from papayya.errors import SetupError
from papayya.workflows.messages import ItemSnapshot, RunWorkflowInput


@pytest.mark.parametrize("name", ["lease", "heartbeat", "pickup", "stall", "sweep"])
def test_each_time_is_read_from_the_environment(name, monkeypatch):
    variable = f"PAPAYYA_{name.upper()}_SECONDS"
    monkeypatch.setenv(variable, "3")
    assert getattr(Timings.load(), f"{name}_seconds") == 3
    monkeypatch.setenv(variable, "0")
    with pytest.raises(SetupError, match=f"{variable} must be a whole number from 1"):
        Timings.load()


def test_the_default_times_are_not_sent_to_workflows():
    heartbeat, pickup = Timings().heartbeat_seconds, Timings().pickup_seconds
    assert ItemSnapshot(heartbeat_seconds=heartbeat, pickup_seconds=pickup).to_wire() == {}
    assert RunWorkflowInput(heartbeat_seconds=heartbeat).to_wire() == {}
