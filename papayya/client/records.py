"""The dicts that the client returns."""

from typing import Any, TypedDict

from papayya.db.items import ItemRow, ItemValues
from papayya.durable import values
from papayya.durable.entries import noted
from papayya.durable.types import TaskEntry


class ItemRecord(TypedDict):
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
    """What it is waiting for, else why it failed or is degraded."""
    pause_reason: str | None
    quarantine_disposition: str | None
    input: Any
    output: Any
    error: str | None
    error_code: str | None
    traceback: str | None
    step_count: int
    degraded_count: int
    tokens: int
    cost_usd: float | None
    """The priced part of its cost; `None` if all of it is unpriced."""
    cost_priced: bool
    interruptions: list[dict[str, Any]]
    created_at: str
    updated_at: str


class StepRecord(TypedDict):
    """A `TaskEntry`'s fields."""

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


def item_record(row: ItemRow, stored: ItemValues, waiting: str | None = None) -> ItemRecord:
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
        status=row.status,
        outcome=row.outcome,
        reason=waiting or row.reason or row.outcome_reason,
        pause_reason=row.pause_reason,
        quarantine_disposition=row.quarantine_disposition,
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
        interruptions=[],
        created_at=row.created_at,
        updated_at=row.updated_at,
    )


def step_record(entry: TaskEntry) -> StepRecord:
    failure = noted(entry, "error")
    record: Any = {name: getattr(entry, name, None) for name in StepRecord.__annotations__}
    record["error"] = values.decode(failure["message"]) if failure else None
    return record  # type: ignore[no-any-return]
