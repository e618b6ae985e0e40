"""The dicts that the client returns and that callbacks are sent. Their statuses are plain strings."""

from collections.abc import Sequence
from typing import Any, TypedDict

from papayya._fences import NANOS
from papayya._ledger.reports.summaries import RunSummary
from papayya._ledger.reports.triage import Cluster, kind_of
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._serialization import values
from papayya._statuses import ItemStatus, Outcome
from papayya._util.clock import timestamp
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.transcript import ModelRequestRecord, requests_of
from papayya.durable.types import TaskEntry


class InterruptionRecord(TypedDict):
    """A tool call that waits for a person."""

    name: str
    arguments: str
    """The call's arguments as JSON, in full."""
    call_id: str
    agent: str
    expires_at: str | None


class DecisionRecord(TypedDict):
    """A decision or a signal that reached an item."""

    request_id: str
    action: str
    call_id: str | None
    by: str | None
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
    """The cost of the steps that could be priced, or `None` if no paid step could be."""
    cost_priced: bool
    interruptions: list[InterruptionRecord]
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


def item_record(
    row: ItemRow, stored: ItemValues, waiting: str | None = None, pending: Sequence[Approval] = ()
) -> ItemRecord:
    return ItemRecord(
        id=row.id,
        run_id=row.id,
        group_id=row.run_id,
        item_id=row.item_id,
        agent=row.agent,
        agent_version=row.agent_version,
        model=row.model,
        partition_key=row.partition_key,
        parent_run_id=row.parent_run_id,
        metadata=values.loads(row.metadata),
        status=str(row.status),
        outcome=str(row.outcome),
        reason=waiting or row.reason or row.outcome_reason,
        pause_reason=row.pause_reason,
        quarantine_disposition=row.quarantine_disposition,
        dlq_disposition=row.dlq_disposition,
        replayed_from=row.replayed_from,
        replayed_by=row.replayed_by,
        superseded=row.superseded,
        callback_status=row.callback_status,
        input=values.loads(stored.input),
        output=values.loads(stored.output),
        error=stored.error,
        error_code=row.error_code,
        traceback=stored.traceback,
        step_count=row.step_count,
        degraded_count=row.degraded_steps + row.failed_steps,
        tokens=row.tokens,
        cost_usd=row.cost_usd,
        cost_priced=not row.unpriced_steps,
        interruptions=[
            InterruptionRecord(
                name=request.tool,
                arguments=request.arguments,
                call_id=request.call_id,
                agent=request.agent,
                expires_at=None if request.expires_at is None else timestamp(request.expires_at),
            )
            for request in pending
        ],
        created_at=row.created_at,
        updated_at=row.updated_at,
    )


def decision_record(stored: dict[str, Any]) -> DecisionRecord:
    record: Any = {name: stored.get(name) for name in DecisionRecord.__annotations__}
    record["by"] = stored["decided_by"]
    return record  # type: ignore[no-any-return]


def step_record(entry: TaskEntry) -> StepRecord:
    failure = call_notes(entry).error
    record: Any = {name: getattr(entry, name, None) for name in StepRecord.__annotations__}
    record["error"] = values.decode(failure["message"]) if failure else None
    record["requests"] = requests_of(entry)
    return record  # type: ignore[no-any-return]


def run_record(summary: RunSummary, waiting: str | None = None) -> RunRecord:
    run, total, reserved, replay = summary.run, summary.total, summary.reserved, summary.replay
    tenants = [
        TenantRecord(
            partition_key=tenant,
            item_count=tally.items,
            degraded_count=tally.not_ok,
            tokens=tally.tokens,
            cost_usd=tally.cost_usd,
            cost_priced=not tally.unpriced_steps,
        )
        for tenant, tally in sorted(summary.tenants.items(), key=lambda pair: -pair[1].nanos)
    ]
    return RunRecord(
        id=run.id,
        group_id=run.id,
        agent=run.agent,
        agent_id=run.agent,
        name=run.name,
        status=str(summary.status),
        reason=summary.reason or waiting,
        item_count=total.items,
        total_items=total.items,
        not_started_count=summary.unstarted,
        counts={str(status): count for status, count in summary.counts.items()},
        failed_count=summary.counts.get(ItemStatus.FAILED, 0),
        degraded_count=total.not_ok,
        worst_outcome_status=str(summary.worst_outcome),
        tokens=total.tokens,
        cost_usd=total.cost_usd,
        cost_priced=not total.unpriced_steps,
        tenants=tenants,
        budget_usd=run.cap_nanos and run.cap_nanos / NANOS,
        reserved_calls=reserved.open_calls,
        reserved_usd=reserved.open_nanos / NANOS,
        uncertain_calls=reserved.lost_calls,
        uncertain_usd=reserved.lost_nanos / NANOS,
        concurrency_cap=run.concurrency_cap,
        callback_status=run.callback_status,
        replayed_from=run.replayed_from,
        recovered=replay.recovered if replay else None,
        still_not_ok=replay.still_not_ok if replay else None,
        newly_broken=replay.newly_broken if replay else None,
        still_ok=replay.still_ok if replay else None,
        source_cost_usd=replay.source.cost_usd if replay else None,
        created_at=run.created_at,
    )


def triage_row(row: ItemRow) -> TriageRow:
    kind = str(kind_of(row) or row.status)
    actions = {
        "dlq": ["replay", "dismiss", "acknowledge"],
        "quarantine": ["release", "discard", "replay"],
        "paused": ["resume", "quarantine", "cancel"],
        "approval": ["approve", "reject", "cancel"],
    }.get(kind, [])
    impossible = {"replay": row.replay_style is None, "resume": row.detached and not row.offered}
    return TriageRow(
        kind=kind,
        run_id=row.id,
        group_id=row.run_id,
        item_id=row.item_id,
        agent=row.agent,
        partition_key=row.partition_key,
        status=str(row.status),
        outcome=str(row.outcome),
        reason=row.reason or row.outcome_reason,
        step=row.blamed_step,
        cluster=row.cluster,
        cost_usd=row.cost_usd,
        available_actions=[action for action in actions if not (impossible.get(action) or row.superseded)],
        occurred_at=row.updated_at,
    )


def cluster_record(cluster: Cluster) -> ClusterRecord:
    row, example = cluster.example, triage_row(cluster.example)
    return ClusterRecord(
        id=row.cluster or "",
        kind=example["kind"],
        agent=row.agent,
        status=str(Outcome.DEGRADED if row.status == ItemStatus.COMPLETED else row.status),
        step=row.blamed_step,
        cause=row.cause,
        error_code=row.error_code,
        count=cluster.tally.items,
        run_count=cluster.runs,
        cost_usd=cluster.tally.cost_usd,
        cost_priced=not cluster.tally.unpriced_steps,
        example=example,
        shown=cluster.shown,
    )
