"""The dicts that the client returns and that callbacks are sent. Their statuses are plain strings."""

from typing import Any, TypedDict

from papayya.durable._records.transcript import ModelRequestRecord


class InterruptionRecord(TypedDict):
    """A tool call that waits for a person."""

    name: str
    arguments: str
    """The call's arguments as JSON, in full."""
    call_id: str
    agent: str
    expires_at: str | None


class WaitRecord(TypedDict):
    """An open `wait_for`."""

    id: str
    name: str
    question: str | None
    schema: dict[str, Any] | None
    """The JSON schema of its `type`."""
    expires_at: str | None
    refusal: str | None
    """Why the data of the latest event that it was given did not fit."""


class DecisionRecord(TypedDict):
    """A decision or a signal that reached an item or a run."""

    request_id: str
    action: str
    call_id: str | None
    by: str | None
    """Who decided, or `None` if the decision named nobody."""
    arguments: dict[str, Any] | None
    """The arguments that an approval gave in place of the model's."""
    message: str | None
    """The message of a rejection, or the reason that another decision gave."""
    always: bool
    """Whether an approval or a rejection also covered the tool's other calls."""
    budget_usd: float | None
    """The new budget or cap that a resume gave."""
    event: dict[str, Any] | None
    """The `name` and `data` of an event or an answer, unless it was refused."""
    refusal: str | None
    """Why the decision had no effect, or `None` if it was applied."""
    created_at: str


class ItemRecord(TypedDict):
    """An item, with its input, its result and its cost."""

    id: str
    run_id: str
    """The same as `id`."""
    group_id: str
    """The id of the run that it belongs to."""
    item_id: str | None
    agent: str
    agent_version: str | None
    model: str | None
    partition_key: str | None
    parent_run_id: str | None
    parent_id: str | None
    """For a child, the id of the item whose `map` made it."""
    metadata: dict[str, Any] | None
    status: str
    outcome: str
    reason: str | None
    """What the item is waiting for, or else why it failed or is degraded."""
    pause_reason: str | None
    quarantine_disposition: str | None
    dlq_disposition: str | None
    replayed_from: str | None
    replayed_by: str | None
    superseded: bool
    """Whether the item's input row has since been edited or removed, so that its run leaves it out."""
    callback_status: str | None
    input: Any
    output: Any
    error: str | None
    error_code: str | None
    traceback: str | None
    step_count: int
    degraded_count: int
    tokens: int
    cost_usd: float | None
    """The cost of the steps that could be priced, or `None` if no paid step could be.

    It includes the cost of the item's children, and so do `tokens` and `cost_priced`.
    """
    cost_priced: bool
    interruptions: list[InterruptionRecord]
    waits: list[WaitRecord]
    created_at: str
    updated_at: str


class StepRecord(TypedDict):
    """One execution of a step, with the fields of a `TaskEntry`."""

    label: str
    result: Any
    error: str | None
    """The whole message of a failed step's exception."""
    duration_ms: int
    completed_at: str
    item_id: str | None
    input_snapshot: Any
    output_snapshot: Any
    kind: str | None
    llm_prompt_tokens: int | None
    llm_completion_tokens: int | None
    llm_total_tokens: int | None
    llm_model: str | None
    llm_stop_reason: str | None
    llm_provider_shape: str | None
    partition_key: str | None
    metadata: dict[str, Any] | None
    outcome_status: str
    outcome_reason: str | None
    agent_version: str | None
    attempt: int
    retry_count: int
    retry_reason: str | None
    reused_from: str | None
    cost_usd: float | None
    cost_priced: bool
    check_errors: int
    requests: list[ModelRequestRecord]
    """What the step sent to models, and what they answered."""


class TenantRecord(TypedDict):
    """One tenant's share of a run."""

    partition_key: str | None
    item_count: int
    degraded_count: int
    tokens: int
    cost_usd: float | None
    cost_priced: bool


class RunRecord(TypedDict):
    """A run, with the totals of its items."""

    id: str
    group_id: str
    """The same as `id`."""
    agent: str
    agent_id: str
    """The same as `agent`."""
    name: str | None
    status: str
    reason: str | None
    """What the run is waiting for."""
    item_count: int
    total_items: int
    """The same as `item_count`."""
    not_started_count: int
    """How many rows the run's caller has yet to reach, if that is known. They are not in `item_count`."""
    counts: dict[str, int]
    """Items by status, with `degraded` taken out of `completed`, and `detached` out of `paused`."""
    failed_count: int
    degraded_count: int
    """Items whose outcome is not `ok`."""
    worst_outcome_status: str
    tokens: int
    cost_usd: float | None
    cost_priced: bool
    tenants: list[TenantRecord]
    """The most expensive tenant comes first."""
    budget_usd: float | None
    """The run's cap."""
    reserved_calls: int
    reserved_usd: float
    uncertain_calls: int
    uncertain_usd: float
    """Counted against the cap, for calls that may have been billed but never reported a cost."""
    items_per_minute: float | None
    """The rate at which its latest items finished. This and the next two are `None` once it has ended."""
    seconds_left: float | None
    projected_cost_usd: float | None
    """What the whole run will cost, if its other items cost as much as those that have finished."""
    batch: bool
    """Whether its model requests go through providers' batches."""
    concurrency_cap: int | None
    callback_status: str | None
    replayed_from: str | None
    recovered: int | None
    still_not_ok: int | None
    newly_broken: int | None
    still_ok: int | None
    source_cost_usd: float | None
    """For a replay, what the original items cost."""
    created_at: str


class TriageRow(TypedDict):
    """An item that needs a person."""

    kind: str
    run_id: str
    """The item's id."""
    group_id: str
    item_id: str | None
    agent: str
    partition_key: str | None
    status: str
    outcome: str
    reason: str | None
    step: str | None
    cluster: str | None
    cost_usd: float | None
    available_actions: list[str]
    """The names of the methods of `client.items` that apply to the item now."""
    occurred_at: str


class ClusterRecord(TypedDict):
    """The items that need a person for the same cause."""

    id: str
    kind: str
    agent: str
    status: str
    step: str | None
    cause: str | None
    error_code: str | None
    count: int
    run_count: int
    cost_usd: float | None
    cost_priced: bool
    example: TriageRow
    shown: str
    """Stands for exactly the items that were counted. Pass it to `triage.retry` or `triage.dismiss`."""
