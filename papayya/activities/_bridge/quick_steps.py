"""Decides which steps to run as local activities, and how long to wait for each.

A local activity costs no round trip to Temporal's server. But it keeps its workflow task open, and until that
task ends the workflow sees no signal, answers no query and shows nothing new. So the local activities of one
workflow task, a *stretch*, share a time limit.
"""

import time

from papayya._timings import Timings
from papayya._util.recent import Recent

MAX_LOCAL_STEPS = 400
"""How many may run at once in a process. The workflow tasks of other items need slots too."""
_STRETCH_STEPS = 100
"""Their results go to the server in one message, whose size is limited."""


class QuickSteps:
    """What a host's items share. It runs on the host's loop."""

    def __init__(self, timings: Timings) -> None:
        self.stretch_seconds = timings.stretch_seconds
        self.runs_workflows = False
        """Whether this host polls for workflow tasks. If it does not, no local activity can reach it."""
        self.running = 0
        """How many local activities are waiting for their steps."""
        self.durations = Recent[tuple[str, str], float](1000)
        """The seconds that each step took last time, by its agent and its label."""


class Stretch:
    """The local activities that an item has had since its last ordinary one."""

    def __init__(self, host: QuickSteps, agent: str) -> None:
        self._host, self._agent = host, agent
        self._began: float | None = None
        self._steps = 0

    @property
    def grace_seconds(self) -> float:
        """How long a local activity waits for something that should take no time. It is 1 by default."""
        return self._host.stretch_seconds / 4

    def has_room_for(self, label: str) -> bool:
        host = self._host
        has_slot = host.runs_workflows and host.running < MAX_LOCAL_STEPS and self._steps < _STRETCH_STEPS
        return has_slot and self._expected_seconds(label) < self._seconds_left()

    def extend(self, label: str) -> float:
        """Count one more step, and return how many seconds to wait for it."""
        seconds = min(self.grace_seconds + 2 * self._expected_seconds(label), self._seconds_left())
        self._began, self._steps = self._began or time.monotonic(), self._steps + 1
        return seconds

    def end(self) -> None:
        self._began, self._steps = None, 0

    def note_duration(self, label: str, seconds: float) -> None:
        self._host.durations.put((self._agent, label), seconds)

    def note_overrun(self, label: str) -> None:
        """Take a step that has outlasted its local activity for slow, until a call of it ends."""
        self.note_duration(label, self._host.stretch_seconds)

    def _expected_seconds(self, label: str) -> float:
        return self._host.durations.get((self._agent, label)) or 0

    def _seconds_left(self) -> float:
        return self._host.stretch_seconds - (0 if self._began is None else time.monotonic() - self._began)
