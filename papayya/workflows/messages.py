"""What workflows and their activities say to each other. They travel as plain JSON objects."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from temporalio.common import SearchAttributeKey

from papayya._fences import FenceInputs, FenceViolation
from papayya.workflows import search_attributes

RUN_WORKFLOW = "papayya.run"
SCHEDULE_WORKFLOW = "papayya.schedule"

DRIVE = "papayya.drive"
OFFER = "papayya.offer"
SETTLE = "papayya.settle"
PARK = "papayya.park"
CALLBACK = "papayya.callback"
FEED = "papayya.feed"
RESUME_RUN = "papayya.resume"
CANCEL_RUN = "papayya.cancel"
SUBMIT = "papayya.submit"

REPORT = "papayya.report"
WAKE = "papayya.wake"
ENVELOPE = "papayya"
"""The key of the workflow's second argument, which only papayya itself sends."""

RUN, ITEM_ID, TENANT, STATUS, OUTCOME = SEARCH_ATTRIBUTES = [
    SearchAttributeKey.for_keyword(name) for name in search_attributes.NAMES
]


def agent_queue(task_queue: str, agent: str) -> str:
    return f"{task_queue}/{agent}"


def slots_by_agent(task_queue: str, slots: Mapping[str, int]) -> dict[str, int]:
    """The slots of this task queue's agent queues, by the agent's name."""
    prefix = agent_queue(task_queue, "")
    return {queue.removeprefix(prefix): count for queue, count in slots.items() if queue.startswith(prefix)}


def host_queue(task_queue: str, host_id: str) -> str:
    return f"{task_queue}@{host_id}"


class Message(BaseModel):
    model_config = ConfigDict(defer_build=True)  # A command that only reads the ledger sends none.

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


class Totals(Message):
    steps: int = 0
    tokens: int = 0
    cost_usd: float | None = 0.0
    cost_priced: bool = True
    outcome: str = "ok"
    outcome_reason: str | None = None


class ApprovalPreview(Message):
    """A tool call that waits for a person."""

    call_id: str
    name: str
    agent: str
    arguments: Any = None
    """A preview."""
    expires_at: float | None = None


class ItemSnapshot(Message):
    """The ledger's word on an item. Of two, the one with the higher revision is right."""

    ledger: str | None = None
    revision: int = 0
    epoch: int = 0
    status: str = "queued"
    reason: str | None = None
    host: str | None = None
    """The task queue of the host that holds it."""
    offered: bool = False
    """Whether a worker that has the agent may take it."""
    wake_at: float | None = None
    run: str | None = None
    item_id: str | None = None
    tenant: str | None = None
    indexed: bool = False
    """Whether the namespace has papayya's search attributes."""
    heartbeat_seconds: int = 14
    pickup_seconds: int = 5
    has_callback: bool = False
    approvals: list[ApprovalPreview] = Field(default_factory=list)
    output: Any = None
    error: str | None = None
    error_code: str | None = None

    def is_ahead_of(self, other: "ItemSnapshot") -> bool:
        """Whether `other` is older than this, or says something else under the same revision."""
        if self.revision != other.revision:
            return self.revision > other.revision
        return (self.epoch, self.status, self.host) != (other.epoch, other.status, other.host)


class StepRequest(Message):
    number: int
    """Counts up within a drive, so that a request heard twice is scheduled once."""
    label: str
    name: str
    kind: str | None = None
    input: Any = None


class Report(Message):
    """News of an item. It repeats every request not known to have arrived, so losing one is harmless."""

    epoch: int = 0
    number: int = 0
    steps: list[StepRequest] = Field(default_factory=list)
    totals: Totals = Field(default_factory=Totals)
    gauges: FenceInputs = FenceInputs()
    note: str | None = None
    standing: ItemSnapshot | None = None
    refusal: FenceViolation | None = None
    """The ledger would not let the item start, or pay for a step."""


class Origin(Message):
    """What a process needs to find an item, or to create one that was started from outside papayya."""

    task_queue: str
    ledger: str | None = None
    input: Any = None
    tenant: str | None = None


class AttemptInput(Message):
    origin: Origin
    epoch: int = 0
    seen: int = 0
    """The highest request number that the workflow has."""
    note: str | None = None


class StepInput(Message):
    input: Any = None
    number: int
    epoch: int
    seen: int
    trip: FenceViolation | None = None
    """A fence objects to the step, so the item is to be parked instead."""


class StepResult(Message):
    result: Any = None
    outcome: str | None = None
    reason: str | None = None
    model: str | None = None
    tokens: int | None = None
    cost_usd: float | None = None
    cost_priced: bool = True
    workflow_report: Report
    """Named to sort last, since the Web UI shows keys in order."""


class Ruling(Message):
    """The fields of an `approve` or `reject` signal."""

    approve: bool
    call_id: str | None = None
    always: bool = False
    message: str | None = None
    edit: str | None = None
    """New arguments, as JSON."""


class Decision(Message):
    action: str
    request_id: str
    reason: str | None = None
    by: str | None = None
    budget_usd: float | None = None
    ruling: Ruling | None = None
    malformed: str | None = None
    """What is wrong with the signal, which is then only recorded."""


class SyncInput(Message):
    origin: Origin
    decision: Decision | None = None
    known: ItemSnapshot | None = None
    """What the workflow last heard. The ledger can be behind this only if it was restored from a backup."""


class SyncResult(Message):
    report: Report
    refusal: str | None = None


class RunWorkflowInput(Message):
    ledger: str | None = None
    budget_usd: float | None = None
    heartbeat_seconds: int = 14


class RunProgress(Message):
    state: str = "queued"
    reason: str | None = None
    counts: dict[str, int] = Field(default_factory=dict)
    cost_usd: float | None = 0.0
    cost_priced: bool = True
    finished: bool = False
    busy: bool = False
    """Its items are moving, so it is to be fed again at once."""
    has_callback: bool = False


class ScheduleInput(Message):
    """A schedule's settings, which each of its fires is given."""

    ledger: str
    schedule: str
    agent: str
    cron: str
    timezone: str
    input: str = "null"
    """Encoded."""
    budget_cents: float | None = None
    in_code: bool = False
