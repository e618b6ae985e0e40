"""Makes the dicts in `record_types` from the ledger's rows."""

import json
from collections.abc import Sequence
from typing import Any

from papayya._fences import NANOS
from papayya._ledger.reports.summaries import RunSummary
from papayya._ledger.reports.triage import Cluster, kind_of
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow, ItemValues
from papayya._ledger.rows.wait_rows import Wait, described
from papayya._serialization import values
from papayya._statuses import ItemStatus, Outcome
from papayya._util.clock import timestamp
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.record_types import (
    ClusterRecord,
    DecisionRecord,
    InterruptionRecord,
    ItemRecord,
    RunRecord,
    StepRecord,
    TenantRecord,
    TriageRow,
    WaitRecord,
)
from papayya.durable._records.transcript import requests_of
from papayya.durable.types import TaskEntry


def item_record(
    row: ItemRow,
    stored: ItemValues,
    waiting: str | None = None,
    pending: Sequence[Approval] = (),
    waits: Sequence[Wait] = (),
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
        parent_id=row.parent_id,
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
        waits=[wait_record(wait) for wait in waits if wait.name is not None],
        created_at=row.created_at,
        updated_at=row.updated_at,
    )


def wait_record(wait: Wait) -> WaitRecord:
    record: Any = {"id": wait.id, **described(wait)}
    del record["question_id"]
    return record  # type: ignore[no-any-return]


def decision_record(stored: dict[str, Any]) -> DecisionRecord:
    record: Any = {name: stored.get(name) for name in DecisionRecord.__annotations__}
    record["by"], record["always"] = stored["decided_by"], bool(record["always"])
    record["arguments"] = json.loads(stored.get("edit") or "null")
    if stored.get("name") is not None:
        record["event"] = {"name": stored["name"], "data": json.loads(stored["data"])}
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
        items_per_minute=summary.forecast.items_per_minute,
        seconds_left=summary.forecast.seconds_left,
        projected_cost_usd=summary.forecast.cost_usd,
        batch=run.batch,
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
        "question": ["answer", "cancel"],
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
