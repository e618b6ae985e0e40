"""Create the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "papayya_agents",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("recent", sa.Text(), nullable=False),
        sa.Column("pause_reason", sa.Text()),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "papayya_hosts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("machine", sa.Text(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("queues", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "papayya_items",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("agent_version", sa.Text()),
        sa.Column("item_id", sa.Text()),
        sa.Column("partition_key", sa.Text()),
        sa.Column("parent_run_id", sa.Text()),
        sa.Column("metadata", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("max_steps", sa.Integer()),
        sa.Column("budget_nanos", sa.BigInteger()),
        sa.Column("task_queue", sa.Text()),
        sa.Column("submitted", sa.Boolean(), nullable=False),
        sa.Column("direct", sa.Boolean(), nullable=False),
        sa.Column("turn", sa.BigInteger()),
        sa.Column("call_style", sa.Text()),
        sa.Column("input_fingerprint", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("pause_reason", sa.Text()),
        sa.Column("fence", sa.Text()),
        sa.Column("error_code", sa.Text()),
        sa.Column("cluster", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("dlq_disposition", sa.Text()),
        sa.Column("replayed_from", sa.Text()),
        sa.Column("replayed_by", sa.Text()),
        sa.Column("replay_root", sa.Text()),
        sa.Column("reuse_before", sa.Integer(), nullable=False),
        sa.Column("callback_url", sa.Text()),
        sa.Column("callback_status", sa.Text()),
        sa.Column("quarantine_disposition", sa.Text()),
        sa.Column("superseded", sa.Boolean(), nullable=False),
        sa.Column("wake_at", sa.Double()),
        sa.Column("host_id", sa.Text()),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("crashes", sa.Integer(), nullable=False),
        sa.Column("active_ms", sa.BigInteger(), nullable=False),
        sa.Column("last_position", sa.Integer(), nullable=False),
        sa.Column("step_count", sa.Integer(), nullable=False),
        sa.Column("degraded_steps", sa.Integer(), nullable=False),
        sa.Column("failed_steps", sa.Integer(), nullable=False),
        sa.Column("outcome_reason", sa.Text()),
        sa.Column("outcome_step", sa.Text()),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost_nanos", sa.BigInteger(), nullable=False),
        sa.Column("unpriced_steps", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("number"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("papayya_items_by_agent", "papayya_items", ["agent", "number"])
    op.create_index("papayya_items_by_cluster", "papayya_items", ["cluster", "number"])
    op.create_index("papayya_items_by_fence", "papayya_items", ["fence", "number"])
    op.create_index("papayya_items_by_host", "papayya_items", ["host_id"])
    op.create_index("papayya_items_by_key", "papayya_items", ["item_id"])
    op.create_index("papayya_items_by_root", "papayya_items", ["replay_root"])
    op.create_index("papayya_items_by_run", "papayya_items", ["run_id", "number"])
    op.create_index("papayya_items_by_status", "papayya_items", ["status", "number"])
    op.create_index("papayya_items_by_tenant", "papayya_items", ["partition_key", "number"])
    op.create_index("papayya_items_by_turn", "papayya_items", ["run_id", "status", "turn", "number"])
    op.create_table(
        "papayya_ledger", sa.Column("id", sa.Text(), nullable=False), sa.PrimaryKeyConstraint("id")
    )
    op.create_table(
        "papayya_runs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("source", sa.Text()),
        sa.Column("app", sa.Text()),
        sa.Column("task_queue", sa.Text()),
        sa.Column("host_id", sa.Text()),
        sa.Column("resubmitted", sa.Boolean(), nullable=False),
        sa.Column("exhausted", sa.Boolean(), nullable=False),
        sa.Column("delivered", sa.Boolean(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("fence", sa.Text()),
        sa.Column("pause_reason", sa.Text()),
        sa.Column("cap_nanos", sa.BigInteger()),
        sa.Column("given_cap_nanos", sa.BigInteger()),
        sa.Column("planned", sa.BigInteger()),
        sa.Column("spent_nanos", sa.BigInteger(), nullable=False),
        sa.Column("needs_repricing", sa.Boolean(), nullable=False),
        sa.Column("concurrency_cap", sa.Integer()),
        sa.Column("replayed_from", sa.Text()),
        sa.Column("callback_url", sa.Text()),
        sa.Column("callback_status", sa.Text()),
        sa.Column("created_at", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("papayya_runs_by_age", "papayya_runs", ["created_at"])
    op.create_index("papayya_runs_by_agent", "papayya_runs", ["agent", "created_at"])
    op.create_table(
        "papayya_starts",
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
    )
    op.create_index("papayya_starts_by_tenant", "papayya_starts", ["agent", "tenant", "at"])
    op.create_table(
        "papayya_decisions",
        sa.Column("item", sa.Text(), nullable=False),
        sa.Column("request_id", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("decided_by", sa.Text()),
        sa.Column("refusal", sa.Text()),
        sa.Column("created_at", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["item"], ["papayya_items.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("item", "request_id"),
    )
    op.create_table(
        "papayya_estimates",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("nanos", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["papayya_runs.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "label"),
    )
    op.create_table(
        "papayya_item_values",
        sa.Column("item", sa.Text(), nullable=False),
        sa.Column("input", sa.Text()),
        sa.Column("output", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("traceback", sa.Text()),
        sa.ForeignKeyConstraint(["item"], ["papayya_items.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("item"),
    )
    op.create_table(
        "papayya_reservations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("item", sa.Text(), nullable=False),
        sa.Column("host_id", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("stalled", sa.Boolean(), nullable=False),
        sa.Column("lost", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["papayya_runs.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("papayya_reservations_by_item", "papayya_reservations", ["item"])
    op.create_index("papayya_reservations_by_run", "papayya_reservations", ["run_id"])
    op.create_table(
        "papayya_steps",
        sa.Column("item", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("execution", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost_nanos", sa.BigInteger()),
        sa.Column("entry", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["item"], ["papayya_items.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("item", "position"),
    )
    op.create_index("papayya_steps_by_label", "papayya_steps", ["item", "label", "position"])
