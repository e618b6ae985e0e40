"""The host's half of the report protocol: what the workflow has been told, and what it has not.

The workflow's half is `ItemState.apply_report`. Neither does any I/O.
"""

import math
from typing import Any

from papayya._fences import FenceInputs
from papayya.workflows.messages import ItemSnapshot, Report, StepRequest, Totals


class ReportBuffer:
    """Numbers an attempt's step requests, and repeats each in every report until it is acknowledged."""

    def __init__(self, snapshot: ItemSnapshot) -> None:
        self.snapshot = snapshot
        self.wait_reason: str | None = None
        self.ended = False
        self._epoch = snapshot.epoch
        self._requests: dict[int, StepRequest] = {}
        """The requests whose activities have not ended, by number."""
        self._last_report = 0
        self.last_request = 0
        self._last_sent = 0
        """The highest request number that has been put in a report."""
        self._last_acknowledged = 0
        """The highest request number that the workflow is known to have."""
        self._known_to_local: int | None = None
        """If the latest activity was local, the highest request number that the workflow had at its start."""
        self._sent_wait_reason: str | None = None
        self._sent_revision = snapshot.revision

    def add_request(self, label: str, name: str, kind: str | None, input: Any, *, is_quick: bool) -> int:
        number = self.last_request = self.last_request + 1
        self._requests[number] = StepRequest(
            number=number, label=label, name=name, kind=kind, input=input, is_quick=is_quick
        )
        return number

    def remove_request(self, number: int) -> None:
        self._requests.pop(number, None)

    def acknowledge(self, last_request: int) -> None:
        self._last_acknowledged = max(self._last_acknowledged, last_request)

    def rewind(self, last_request: int, wait_reason: str | None) -> None:
        """Resend every request numbered above `last_request`. After a workflow reset, it can go down."""
        self._last_sent = self._last_acknowledged = last_request
        self._sent_wait_reason = wait_reason

    def note_activity(self, last_request: int, *, is_local: bool) -> None:
        """Take in how many requests the workflow had when it scheduled an activity.

        A local activity acknowledges none, because its workflow task may yet fail and forget them. And its
        result reaches the workflow ahead of any signal that Temporal has accepted during that task.
        """
        self._known_to_local = last_request if is_local else None
        if not is_local:
            self.acknowledge(last_request)

    @property
    def is_local(self) -> bool:
        """Whether the latest activity was a local one."""
        return self._known_to_local is not None

    def end(self) -> None:
        """Request no more steps, and send the snapshot even if its revision has been sent."""
        self.ended, self._sent_revision = True, 0

    @property
    def has_news(self) -> bool:
        has_new_request = self.last_request > self._last_sent
        return has_new_request or self.wait_reason != self._sent_wait_reason or self._has_new_snapshot

    @property
    def is_urgent(self) -> bool:
        """Whether news cannot wait for a poll. The workflow polls only while it has no step outstanding."""
        return next(iter(self._requests), math.inf) <= self._last_sent or self._has_new_snapshot

    @property
    def may_have_lost_request(self) -> bool:
        return self._last_acknowledged < self._last_sent

    @property
    def _has_new_snapshot(self) -> bool:
        return self.snapshot.revision > self._sent_revision

    def take_report(self, totals: Totals, fence_inputs: FenceInputs, *, with_snapshot: bool) -> Report:
        """Make the next report, and count everything in it as sent."""
        with_snapshot = with_snapshot or self.ended or self._has_new_snapshot
        self._last_sent, self._sent_wait_reason = self.last_request, self.wait_reason
        self._sent_revision = self.snapshot.revision
        self._last_report += 1
        known = min(self._last_acknowledged, self._known_to_local or self._last_acknowledged)
        unacknowledged = [each for each in self._requests.values() if each.number > known]
        return Report(
            epoch=self._epoch,
            number=self._last_report,
            steps=[] if self.ended else unacknowledged,
            totals=totals,
            fence_inputs=fence_inputs,
            wait_reason=self.wait_reason,
            snapshot=self.snapshot if with_snapshot else None,
        )
