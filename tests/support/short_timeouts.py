"""Shortens the times that recovery waits for, in the test's process and in those that it starts."""

import pytest

from papayya import _runtime
from papayya._timings import Timings


@pytest.fixture
def set_timings(monkeypatch):
    """Call `set_timings(lease=3)` before the test's project connects. Do not use it with a shared project."""

    def set_seconds(**seconds):
        for name, value in seconds.items():
            monkeypatch.setenv(f"PAPAYYA_{name.upper()}_SECONDS", str(value))
        monkeypatch.setattr(_runtime.current(), "timings", Timings.load())

    _ = _runtime.current().timings  # They are read on first use, and the usual ones must be restored.
    return set_seconds


@pytest.fixture
def short_timeouts(set_timings):
    """These are safe on a busy machine, where a spurious timeout only makes a workflow check the lease."""
    set_timings(heartbeat=3, pickup=2)
