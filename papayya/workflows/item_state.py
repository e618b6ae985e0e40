"""All that the item workflow knows. It is the workflow's input, and what it continues as new with."""

from typing import Any

from pydantic import Field

from papayya._fences import FenceInputs, FenceViolation
from papayya.workflows.messages import Decision, ItemSnapshot, Message, Report, StepRequest, Totals

_SIGNALS_KEPT = 20


class ItemState(Message):
    standing: ItemSnapshot = Field(default_factory=lambda: ItemSnapshot(offered=True))
    totals: Totals = Field(default_factory=Totals)
    gauges: FenceInputs = FenceInputs()
    refusal: FenceViolation | None = None
    note: str | None = None
    driver: str | None = None
    """The host of this epoch, which is remembered after it has let go."""
    heard: int = 0
    """The number of the latest report from this drive."""
    seen: int = 0
    requests: list[StepRequest] = Field(default_factory=list)
    """Steps whose activities have not ended."""
    decisions: list[Decision] = Field(default_factory=list)
    """Signals that the ledger has yet to settle."""
    ignored: list[str] = Field(default_factory=list)
    settled: list[dict[str, Any]] = Field(default_factory=list)
    """What became of the latest signals."""
    doubts_host: bool = False
    overdue: bool = False
    """A request for approval has expired, and the ledger has yet to be told."""
    outside_input: Any = None
    """The input of a start from outside papayya, until the ledger has it."""

    def apply_report(self, report: Report) -> None:
        standing = report.standing
        if standing is not None and standing.revision > self.standing.revision:
            # A ledger that was restored from a backup gives out epochs again, to other hosts.
            is_repeat = standing.epoch < self.standing.epoch or (
                standing.epoch == self.standing.epoch
                and standing.host not in (None, self.driver or standing.host)
            )
            if is_repeat:
                self.totals = Totals()
            if is_repeat or standing.epoch != self.standing.epoch:
                self.driver = None
                self.heard, self.seen, self.requests, self.note = 0, 0, [], None
                self.gauges, self.refusal = FenceInputs(), None
            self.standing, self.outside_input, self.driver = standing, None, standing.host or self.driver
        if report.epoch != self.standing.epoch:
            return
        if report.totals.steps >= self.totals.steps:
            self.totals = report.totals
        if report.number > self.heard:
            self.heard, self.note, self.gauges = report.number, report.note, report.gauges
        self.refusal = report.refusal or self.refusal
        for request in report.steps:
            if request.number > self.seen:
                self.seen = request.number
                self.requests.append(request)

    def record_signal_result(self, decision: Decision, refusal: str | None) -> None:
        self.decisions.remove(decision)
        if refusal is not None:
            self.ignored = [*self.ignored, refusal][-_SIGNALS_KEPT:]
        call_id = decision.ruling.call_id if decision.ruling else None
        result = {"request_id": decision.request_id, "action": decision.action, "call_id": call_id}
        self.settled = [*self.settled, {**result, "refusal": refusal}][-_SIGNALS_KEPT:]

    @property
    def next_expiry(self) -> float | None:
        return min((each.expires_at for each in self.standing.approvals if each.expires_at), default=None)

    @property
    def finished(self) -> bool:
        return self.standing.status in ("completed", "failed", "cancelled")
