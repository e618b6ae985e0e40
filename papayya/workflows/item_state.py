"""What the item workflow knows, and how reports change it. Nothing here calls Temporal."""

from typing import Annotated, Any, get_args

from pydantic import Field

from papayya._fences import FenceInputs, FenceViolation
from papayya._statuses import ItemStatus
from papayya.workflows import messages
from papayya.workflows.messages import (
    Decision,
    ItemSnapshot,
    Report,
    SignalResult,
    StepRequest,
    StepResult,
    Totals,
)

SIGNALS_KEPT = 20
"""How many of the latest signals the `status` query lists."""


class ItemState(messages.Message):
    """The item workflow's state. It is also the workflow's input, so it survives a continue-as-new."""

    snapshot: Annotated[ItemSnapshot, Field(alias="standing")] = Field(
        default_factory=lambda: ItemSnapshot(offered=True)
    )
    totals: Totals = Field(default_factory=Totals)
    outside_input: Any = None
    """The input of a workflow that was started from outside papayya, until the ledger has stored it."""

    # These describe the current attempt, and start afresh with each epoch.
    epoch_host: Annotated[str | None, Field(alias="driver")] = None
    """The host that claimed the item in this epoch. It is remembered after the host has released it."""
    last_report: Annotated[int, Field(alias="heard")] = 0
    last_request: Annotated[int, Field(alias="seen")] = 0
    requests: list[StepRequest] = Field(default_factory=list)
    """The requested steps whose activities have not ended."""
    wait_reason: Annotated[str | None, Field(alias="note")] = None
    fence_inputs: Annotated[FenceInputs, Field(alias="gauges")] = FenceInputs()
    refusal: FenceViolation | None = None
    """A refusal from the ledger. The fence interceptor parks the item for it."""
    host_is_elsewhere: bool = False
    """Whether a local activity has found that the host is another process than the workflow's."""

    # Each of these is a reason to run `sync_with_ledger`.
    decisions: list[Decision] = Field(default_factory=list)
    """The signals that the ledger has yet to apply, oldest first."""
    needs_ledger_check: Annotated[bool, Field(alias="doubts_host")] = False
    """Whether to ask the ledger about the item.

    It is set when the host may have died. It is also set when a report is older than `snapshot`, since the
    ledger may then have been restored from a backup.
    """
    host_timed_out: bool = False
    """Whether that check is for a host that may have died. This changes only what the item shows."""
    is_overdue: Annotated[bool, Field(alias="overdue")] = False
    """Whether an approval or a wait has reached its deadline."""

    followed_up: int = 0
    """The latest revision that `follow_up` has run for."""

    # These are only for the `status` query.
    signal_results: Annotated[list[SignalResult], Field(alias="settled")] = Field(default_factory=list)
    ignored_signals: Annotated[list[str], Field(alias="ignored")] = Field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.snapshot.status in (ItemStatus.COMPLETED, ItemStatus.FAILED, ItemStatus.CANCELLED)

    @property
    def next_expiry(self) -> float | None:
        """When the first of the pending approvals and waits expires, as a Unix time."""
        pending = (
            each.expires_at for kind in (self.snapshot.approvals, self.snapshot.waits) for each in kind
        )
        return min(filter(None, pending), default=None)

    @property
    def needs_follow_up(self) -> bool:
        return self.snapshot.needs_follow_up and self.followed_up < self.snapshot.revision

    def apply_report(self, report: Report) -> bool:
        """Keep whatever is new in a report, and ignore the rest.

        Returns whether the workflow's outstanding activities have become obsolete. They have if the item
        has another host or epoch, or if it has no host and its row has changed.
        """
        old, new, obsolete = self.snapshot, report.snapshot, False
        if new is not None and new.revision > old.revision:
            self._replace_snapshot(new)
            obsolete = not new.host or (old.epoch, old.host) != (new.epoch, new.host)
        if report.epoch == self.snapshot.epoch:
            self._apply_progress(report)
        return obsolete and not self.finished

    def _replace_snapshot(self, new: ItemSnapshot) -> None:
        old = self.snapshot
        # A ledger that was restored from a backup gives out epochs again, to other hosts.
        has_other_host = new.host not in (None, self.epoch_host or new.host)
        epoch_is_reused = new.epoch < old.epoch or (new.epoch == old.epoch and has_other_host)
        if epoch_is_reused:
            self.totals = Totals()
        if epoch_is_reused or new.epoch != old.epoch:
            self.epoch_host, self.last_report, self.last_request, self.requests = None, 0, 0, []
            self.wait_reason, self.fence_inputs, self.refusal = None, FenceInputs(), None
            self.host_is_elsewhere = False
        self.snapshot, self.outside_input, self.epoch_host = new, None, new.host or self.epoch_host

    def _apply_progress(self, report: Report) -> None:
        if report.totals.steps >= self.totals.steps:
            self.totals = report.totals
        if report.number > self.last_report:
            self.last_report = report.number
            self.wait_reason, self.fence_inputs = report.wait_reason, report.fence_inputs
        self.refusal = report.refusal or self.refusal
        for request in report.steps:
            if request.number > self.last_request:
                self.last_request = request.number
                self.requests.append(request)

    def apply_result(self, request: StepRequest, result: StepResult) -> bool:
        """Apply the result of a step's activity. Returns false if the step needs another activity."""
        request.is_quick = False
        request.was_admitted |= result.outcome == "running"
        self.host_is_elsewhere |= result.outcome == "elsewhere"
        # A step that the ledger refused is scheduled again, so that the interceptor parks the item.
        if result.workflow_report.refusal or result.outcome in get_args(messages.Handover):
            return False
        self.requests = [other for other in self.requests if other is not request]
        return True

    def record_signal_result(self, decision: Decision, refusal: str | None) -> None:
        """Note that the ledger has applied a decision, or has refused it."""
        self.decisions.remove(decision)
        if refusal is not None:
            self.ignored_signals = [*self.ignored_signals, refusal][-SIGNALS_KEPT:]
        call_id = decision.ruling.call_id if decision.ruling else None
        request_id, action = decision.request_id, decision.action
        result = SignalResult(request_id=request_id, action=action, call_id=call_id, refusal=refusal)
        self.signal_results = [*self.signal_results, result][-SIGNALS_KEPT:]
