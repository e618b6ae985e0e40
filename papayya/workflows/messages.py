"""The names and messages that workflows, activities and clients exchange through Temporal.

Open workflows outlive releases, so nothing here may change on the wire. A field with an alias is sent
under that alias. A field that has its default value is not sent, so a default may never change.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from temporalio.common import SearchAttributeKey

from papayya._fences import FenceInputs, FenceViolation
from papayya._statuses import ItemStatus, Outcome, RunStatus
from papayya._util.temporal_names import fitted
from papayya.workflows import search_attributes

# Workflow types. The type of an item's workflow is the name of its agent.
RUN_WORKFLOW = "papayya.run"
SCHEDULE_WORKFLOW = "papayya.schedule"
NOTIFICATION_WORKFLOW = "papayya.notification"
BATCH_WORKFLOW = "papayya.batches"

# Activity types. The type of a step's activity is the step's label.
CLAIM_ITEM = POLL_ITEM = "papayya.drive"
"""One name for two activities: a claim goes to an agent's task queue, and a poll to a host's."""
OFFER_ITEM = "papayya.offer"
SYNC_WITH_LEDGER = "papayya.settle"
PARK = "papayya.park"
CALLBACK = "papayya.callback"
FEED = "papayya.feed"
RESUME_RUN = "papayya.resume"
CANCEL_RUN = "papayya.cancel"
SUBMIT = "papayya.submit"
FOLLOW_UP = "papayya.follow_up"
NOTIFY = "papayya.notify"
ADVANCE_BATCHES = "papayya.advance_batches"

# Signals that papayya sends to itself. Those of operators are in `signals`.
REPORT = "papayya.report"
WAKE = "papayya.wake"

ENVELOPE = "papayya"
"""The key under which papayya passes an `ItemState`, as the item workflow's second argument."""

SEARCH_ATTRIBUTES = [SearchAttributeKey.for_keyword(name) for name in search_attributes.NAMES]
RUN_ATTRIBUTE = SEARCH_ATTRIBUTES[0]


def agent_queue(task_queue: str, agent: str) -> str:
    """The task queue that every worker with this agent polls for items."""
    return fitted(f"{task_queue}/{agent}")


def slots_by_agent(task_queue: str, slots: Mapping[str, int]) -> dict[str, int]:
    """Turn slots by agent queue into slots by agent name, leaving out other task queues' agents."""
    prefix = agent_queue(task_queue, "")
    return {queue.removeprefix(prefix): count for queue, count in slots.items() if queue.startswith(prefix)}


def notification_queue(task_queue: str) -> str:
    """The task queue that only the hosts with a webhook poll."""
    return fitted(f"{task_queue}#notifications")


def batch_workflow_id(run_id: str) -> str:
    return fitted(f"{BATCH_WORKFLOW}/{run_id}")


def host_queue(task_queue: str, host_id: str) -> str:
    """The task queue that only this host polls, for the steps of the items that it has claimed."""
    return fitted(f"{task_queue}@{host_id}")


class Message(BaseModel):
    """A value that is sent through Temporal as a JSON object. `data_converter` converts it."""

    # The schemas are built on first use, because a command that only reads the ledger needs none.
    model_config = ConfigDict(defer_build=True, validate_by_name=True, serialize_by_alias=True)

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


class Totals(Message):
    """What an item has used so far. The figures are absolute, so they can be sent twice."""

    steps: int = 0
    tokens: int = 0
    cost_usd: float | None = 0.0
    cost_priced: bool = True
    outcome: Outcome = Outcome.OK
    outcome_reason: str | None = None


class ApprovalPreview(Message):
    """A tool call that waits for a person's approval."""

    call_id: str
    name: str
    agent: str
    arguments: Any = None
    """A shortened and redacted copy of the call's arguments."""
    expires_at: float | None = None


class WaitPreview(Message):
    """An open wait for an event."""

    id: str
    name: str
    question: str | None = None
    """A shortened and redacted copy of the question."""
    expires_at: float | None = None


class ItemSnapshot(Message):
    """A copy of an item's row in the ledger. Of two snapshots, the one with the higher revision is newer."""

    ledger: str | None = None
    """The ledger's id. It is `None` until an item that was started from outside papayya is recorded."""
    revision: int = 0
    """The ledger raises it at every change of the item's status or host."""
    epoch: int = 0
    """The ledger raises it each time that a host claims the item, so it identifies an attempt."""
    status: ItemStatus = ItemStatus.QUEUED
    reason: str | None = None
    host: str | None = None
    """The task queue of the host that has claimed the item."""
    offered: bool = False
    """Whether any worker that has the agent may claim the item."""
    wake_at: float | None = None
    """When an item that is asleep, or waiting for capacity, is next due for a host. It is a Unix time."""
    run: str | None = None
    item_id: str | None = None
    tenant: str | None = None
    indexed: bool = False
    """Whether the namespace has papayya's search attributes."""
    heartbeat_seconds: int = 14
    pickup_seconds: int = 5
    """This and `heartbeat_seconds` are the sender's `Timings`. A workflow may not read the environment."""
    has_callback: bool = False
    approvals: list[ApprovalPreview] = Field(default_factory=list)
    waits: list[WaitPreview] = Field(default_factory=list)
    parent: str | None = None
    """For a child, its parent's id."""
    child_run: str | None = None
    """The run of the item's latest children."""
    needs_follow_up: bool = False
    """Whether this revision may let a sibling start or the parent go on, or cancels the item's children."""
    output: Any = None
    error: str | None = None
    error_code: str | None = None

    def is_ahead_of(self, other: "ItemSnapshot") -> bool:
        """Whether `other` is older than this snapshot, or contradicts it under the same revision."""
        if self.revision != other.revision:
            return self.revision > other.revision
        return (self.epoch, self.status, self.host) != (other.epoch, other.status, other.host)


class StepRequest(Message):
    """A step that the body is waiting to run."""

    number: int
    """It counts up from 1 within an epoch, so a request that arrives twice is scheduled once."""
    label: str
    name: str
    kind: str | None = None
    input: Any = None
    """A shortened and redacted copy of the step's arguments, for display."""
    is_quick: bool = False
    """Whether the host expects the step to end soon, so that a local activity is worth trying."""
    was_admitted: bool = False
    """Whether a local activity has started the step. The item's own fences then have no more say in it."""


class Report(Message):
    """What a host or the ledger tells an item's workflow. It may be lost, late or doubled without harm."""

    epoch: int = 0
    number: int = 0
    """It counts up from 1 within an epoch. It is 0 in a report that was made from the ledger alone."""
    steps: list[StepRequest] = Field(default_factory=list)
    """Every request that the workflow is not known to have."""
    totals: Totals = Field(default_factory=Totals)
    fence_inputs: Annotated[FenceInputs, Field(alias="gauges")] = FenceInputs()
    wait_reason: Annotated[str | None, Field(alias="note")] = None
    """What the body is waiting for, other than a step."""
    snapshot: Annotated[ItemSnapshot | None, Field(alias="standing")] = None
    """It may be left out if it has not changed."""
    refusal: FenceViolation | None = None
    """Why the ledger would not let the item start, or would not reserve budget for a step."""


class Origin(Message):
    """What an activity needs to find an item, or to create one that was started from outside papayya."""

    task_queue: str
    ledger: str | None = None
    input: Any = None
    tenant: str | None = None


class AttemptInput(Message):
    """The input of `offer_item`, `claim_item`, `poll_item` and `park_item`."""

    origin: Origin
    epoch: int = 0
    last_request: Annotated[int, Field(alias="seen")] = 0
    """The highest request number that the workflow has."""
    wait_reason: Annotated[str | None, Field(alias="note")] = None
    """What the workflow believes that the body is waiting for."""
    is_row: bool = False
    """Whether the item is one of a run's. It is set only when the item is offered to a worker."""


class StepInput(Message):
    """The input of a step's activity."""

    input: Any = None
    number: int
    epoch: int
    last_request: Annotated[int, Field(alias="seen")]
    """The highest request number that the workflow has."""
    violation: Annotated[FenceViolation | None, Field(alias="trip")] = None
    """The fence interceptor sets it to have the item parked, in place of running the step."""
    may_wait: bool = True
    """If false, a local activity returns only a result that it already has, because a signal is waiting."""


Handover = Literal["running", "deferred", "elsewhere"]
"""Why a local activity leaves its step to an ordinary one: the step has started and is not done, it could not
start at once, or its host is another process."""


class StepSummary(Message):
    """How a step ended, for display. The step's full result is only in the ledger."""

    input: Any = None
    """The step's input. Temporal keeps no input for a local activity, so its result has a copy."""
    result: Any = None
    outcome: Outcome | Handover | Literal["refused", "unfinished"] | None = None
    reason: str | None = None
    model: str | None = None
    tokens: int | None = None
    cost_usd: float | None = None
    cost_priced: bool = True


class StepResult(StepSummary):
    """The result of a step's activity."""

    workflow_report: Report
    """The name sorts last, because the Web UI shows keys in order and people want the others first."""


class Ruling(Message):
    """The checked fields of an `approve` or `reject` signal."""

    approve: bool
    call_id: str | None = None
    always: bool = False
    message: str | None = None
    edit: str | None = None
    """New arguments for the call, as JSON."""


class Event(Message):
    """The checked fields of an `event` signal."""

    name: str | None = None
    data: str
    """JSON text."""
    question_id: str | None = None


class Decision(Message):
    """An operator's signal or cancellation, on its way from the workflow to the ledger."""

    action: str
    """The signal's name, which can be any text if the signal is malformed."""
    request_id: str
    """The ledger applies a decision once for each id."""
    reason: str | None = None
    by: str | None = None
    budget_usd: float | None = None
    ruling: Ruling | None = None
    event: Event | None = None
    malformed: str | None = None
    """What is wrong with the signal. The ledger records such a signal, and does not apply it."""


class SignalResult(Message):
    """What the ledger did with a decision."""

    request_id: str
    action: str
    call_id: str | None
    refusal: str | None


class SyncInput(Message):
    """The input of `sync_with_ledger`."""

    origin: Origin
    decision: Decision | None = None
    known: ItemSnapshot | None = None
    """The workflow's snapshot. The ledger can be behind it only after a restore from a backup."""


class SyncResult(Message):
    report: Report
    refusal: str | None = None
    """Why the decision was not applied."""


class RunWorkflowInput(Message):
    """The input of a run's workflow and of its activities. The run's id is the workflow's id."""

    ledger: str | None = None
    budget_usd: float | None = None
    """The new cap, when the run is resumed."""
    by: str | None = None
    """Who resumed it."""
    heartbeat_seconds: int = 14


class _RunFigures(Message):
    state: RunStatus = RunStatus.QUEUED
    reason: str | None = None
    counts: dict[str, int] = Field(default_factory=dict)
    """The number of items in each status."""
    cost_usd: float | None = 0.0
    cost_priced: bool = True


class RunProgress(_RunFigures):
    """What a run's activities tell its workflow."""

    finished: bool = False
    busy: bool = False
    """Whether items are still starting and ending, so that the run should be fed again at once."""
    has_callback: bool = False


class BatchWorkflowInput(Message):
    """The input of the workflow that looks after a run's batches, and of its activity."""

    ledger: str
    run: str
    heartbeat_seconds: int = 14
    troubled_rounds: int = 0
    """How many rounds in a row have met a problem. Each makes the next wait longer."""


class BatchProgress(Message):
    """What that activity tells its workflow."""

    seconds: float | None = None
    """How long to wait before the next round. With `None`, the workflow ends."""
    reason: str | None = None
    is_troubled: bool = False
    caller: str | None = None
    """The task queue of the run's caller, if it has one. That process may be the only one with the key."""


class ScheduleInput(Message):
    """A schedule's settings. Temporal passes them to the workflow that it starts at each scheduled time."""

    ledger: str
    schedule: str
    agent: str
    cron: str
    timezone: str
    input: str = "null"
    """The item's input, encoded as the ledger stores it."""
    budget_cents: float | None = None
    in_code: bool = False
    """Whether the agent's code declares the schedule. Otherwise a client created it."""


class _QueryResult(Message):
    """People and other programs read the answer to a query, so it has every field."""

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump()


class ItemQueryResult(_QueryResult):
    """The answer to an item's `status` query."""

    state: ItemStatus
    reason: str | None
    outcome: Outcome
    steps: int
    pending_steps: list[str]
    tokens: int
    cost_usd: float | None
    cost_priced: bool
    pending_approvals: list[ApprovalPreview]
    pending_waits: list[WaitPreview] = Field(default_factory=list)
    signals: list[SignalResult]
    unapplied_signals: Annotated[int, Field(alias="unsettled_signals")]
    ignored_signals: list[str]
    revision: int


class RunQueryResult(_RunFigures, _QueryResult):
    """The answer to a run's `status` query, and the result of its workflow."""

    ignored_signals: list[str]
