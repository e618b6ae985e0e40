"""An item as the ledger holds it. `item_rows` reads and writes these, and exports them too."""

import dataclasses

from papayya import _statuses
from papayya._fences import NANOS, Fence
from papayya._ledger.reports import causes
from papayya._statuses import RAN_TO_END, ItemStatus, Outcome
from papayya._util.clock import timestamp

DETACHED = "detached"
"""The stored `pause_reason` of an item whose caller has gone."""


@dataclasses.dataclass(kw_only=True)
class ItemRow:
    """An item without its values and steps. Never change one in place: it is unfrozen only for speed."""

    number: int = 0
    id: str
    run_id: str
    agent: str
    agent_version: str | None = None
    item_id: str | None = None
    partition_key: str | None = None
    parent_run_id: str | None = None
    metadata: str | None = None
    model: str | None = None
    max_steps: int | None = None
    budget_nanos: int | None = None
    """The item's own budget, which overrides its agent's."""
    task_queue: str | None = None
    """The shared queue of the item's workflow, or `None` for an item that runs without Temporal."""
    submitted: bool = False
    direct: bool = False
    """The item was called by hand or by an evaluation, so the rate fence neither counts nor pauses it."""
    queue_position: int | None = None
    """The item's place among its tenant's items, until its run admits it."""
    call_style: str | None = None
    """How a worker passes the input to the agent, or `None` if no worker can rebuild the call."""
    input_fingerprint: str | None = None
    status: ItemStatus = ItemStatus.RUNNING
    reason: str | None = None
    pause_reason: str | None = None
    fence: Fence | None = None
    """What paused the item, or what it is waiting for."""
    error_code: str | None = None
    cluster: str | None = None
    """An id that is shared by the items that need a person for the same cause."""
    cause: str | None = None
    dlq_disposition: _statuses.Disposition | None = None
    replayed_from: str | None = None
    replayed_by: str | None = None
    replay_root: str | None = None
    """For a replay, the original item, however many replays lie between."""
    reuse_before: int = 0
    """A replay may reuse its source's steps before this position."""
    callback_url: str | None = None
    callback_status: str | None = None
    quarantine_disposition: _statuses.QuarantineDisposition | None = None
    superseded: bool = False
    """The item's input row was edited or removed, so its run no longer counts the item."""
    wake_at: float | None = None
    host_id: str | None = None
    epoch: int = 0
    """It rises with each claim. Every write by a host checks it."""
    revision: int = 1
    """It rises with each change of status or host, so that the workflow can recognise a stale report."""
    crashes: int = 0
    """How many hosts have died while running the item, since it last recorded a step."""
    active_ms: int = 0
    last_position: int = 0
    step_count: int = 0
    degraded_steps: int = 0
    failed_steps: int = 0
    outcome_reason: str | None = None
    outcome_step: str | None = None
    tokens: int = 0
    cost_nanos: int = 0
    unpriced_steps: int = 0
    created_at: str = dataclasses.field(default_factory=timestamp)
    updated_at: str = dataclasses.field(default_factory=timestamp)
    approvals: str | None = None
    """A short JSON list of the open requests for approval, for the item's workflow to show."""
    waits: str | None = None
    """A short JSON list of the open waits for events, for the item's workflow to show and time."""
    parent_id: str | None = None
    """For a child, the item whose call of `map` made it."""
    root_id: str | None = None
    """For a child, its furthest ancestor. Locking that item locks the whole family."""
    element_key: str | None = None
    """For a child, what identifies its element within the call, and within any replay of the call."""
    child_run: str | None = None
    """The run of the item's latest children."""
    child_nanos: int = 0
    """The part of `cost_nanos` that its descendants have spent."""
    child_tokens: int = 0
    streams: bool = False
    """Whether an `Agent` asks its model to stream, so that the item's stream gets each token as it comes."""
    kept_from: str | None = None
    """The item that ran the same row in a sample, and whose work this one may take over."""

    @property
    def awaits_admission(self) -> bool:
        """Whether the item still waits for its run to admit it. Until then it has no workflow."""
        return self.queue_position is not None

    @property
    def error_type(self) -> str | None:
        """The name of the exception's class, for a failed item. Its reason is stored as `Type: message`."""
        return self.reason.partition(":")[0] if self.reason and self.status == ItemStatus.FAILED else None

    @property
    def step_outcome(self) -> Outcome:
        """The worst outcome among the latest executions of the item's steps."""
        if self.failed_steps:
            return Outcome.FAILED
        return Outcome.DEGRADED if self.degraded_steps else Outcome.OK

    @property
    def outcome(self) -> Outcome:
        return Outcome.FAILED if self.status == ItemStatus.FAILED else self.step_outcome

    @property
    def worked(self) -> bool:
        return self.status == ItemStatus.COMPLETED and self.outcome == Outcome.OK

    @property
    def cost_usd(self) -> float | None:
        return dollars(self.cost_nanos, self.unpriced_steps)

    @property
    def blamed_step(self) -> str | None:
        """The label, without its number, of the step that the item's reason comes from."""
        if self.outcome_step is None or self.status not in RAN_TO_END:
            return None
        from_step = self.reason is None or self.reason[:100] == (self.outcome_reason or "")[:100]
        return causes.unnumbered(self.outcome_step) if from_step or self._has_root_cause else None

    @property
    def full_reason(self) -> str | None:
        """Why the item needs a person. A bad reply comes before the exception that it led to."""
        if self._has_root_cause and self.reason not in (None, self.outcome_reason):
            return f"{self.outcome_reason}, and then {self.reason}"
        return self.reason or self.outcome_reason

    @property
    def _has_root_cause(self) -> bool:
        is_failed = self.status == ItemStatus.FAILED and self.outcome_reason is not None
        return is_failed and self.cause == causes.fold(self.outcome_reason or "", self.item_id)

    @property
    def replay_style(self) -> str | None:
        """How a worker would pass the input to a replay. An element of a `map` is passed as it is."""
        return self.call_style or ("element" if self.run_id != self.id and not self.direct else None)

    @property
    def detached(self) -> bool:
        """Whether the item is paused only because its caller has gone."""
        return self.status == ItemStatus.PAUSED and self.pause_reason == DETACHED

    @property
    def offered(self) -> bool:
        """Whether a worker that has the agent may claim the item now."""
        partly_decided = self.fence == Fence.APPROVAL and self.wake_at is not None
        left_to_workers = self.detached and self.call_style is not None
        return self.status == ItemStatus.QUEUED or partly_decided or left_to_workers


@dataclasses.dataclass(frozen=True)
class ItemValues:
    """An item's input and output as encoded text, and its error."""

    input: str | None = None
    output: str | None = None
    error: str | None = None
    traceback: str | None = None
    exception: str | None = None
    """A failed child's exception as JSON, so that its parent can raise it."""


def dollars(nanos: int, unpriced_steps: int) -> float | None:
    """Convert the priced part of a cost. A cost that is wholly unknown is `None`, never zero."""
    return None if unpriced_steps and not nanos else nanos / NANOS
