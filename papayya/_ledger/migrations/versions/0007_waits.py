"""Add waits and their events, child items, streams and notifications."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def _item() -> sa.Column[Any]:
    owner = sa.ForeignKey("papayya_items.id", ondelete="CASCADE")
    return sa.Column("item", sa.Text(), owner, primary_key=True)


def upgrade() -> None:
    for name in ("waits", "parent_id", "root_id", "element_key", "child_run"):
        op.add_column("papayya_items", sa.Column(name, sa.Text()))
    for name in ("child_nanos", "child_tokens"):
        op.add_column("papayya_items", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column(
        "papayya_items", sa.Column("streams", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("papayya_item_values", sa.Column("exception", sa.Text()))
    op.add_column("papayya_runs", sa.Column("parent_id", sa.Text()))
    op.create_index("papayya_runs_by_parent", "papayya_runs", ["parent_id"])
    op.create_table(
        "papayya_maps",
        sa.Column(
            "run_id", sa.Text(), sa.ForeignKey("papayya_runs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("call_key", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("keeps_going", sa.Boolean(), nullable=False),
        sa.Column("on_workers", sa.Boolean(), nullable=False),
        sa.Column("limit_nanos", sa.BigInteger()),
        sa.Column("retried_for", sa.Text()),
        sa.Column("elements", sa.Text()),
    )
    op.create_table(
        "papayya_waits",
        _item(),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("step", sa.Text()),
        sa.Column("question", sa.Text()),
        sa.Column("preview", sa.Text()),
        sa.Column("schema", sa.Text()),
        sa.Column("expires_at", sa.Double()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("refusal", sa.Text()),
    )
    op.create_index("papayya_waits_by_deadline", "papayya_waits", ["state", "expires_at"])
    op.create_table(
        "papayya_events",
        _item(),
        sa.Column("position", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("request_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("data", sa.Text(), nullable=False),
        sa.Column("wait", sa.Text()),
    )
    op.create_table(
        "papayya_stream_events",
        _item(),
        sa.Column("position", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Text(), nullable=False),
    )
    op.create_index("papayya_stream_events_by_age", "papayya_stream_events", ["position", "created_at"])
    op.create_table(
        "papayya_notifications",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), unique=True),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("data", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Text(), nullable=False),
    )
    op.create_index("papayya_notifications_by_status", "papayya_notifications", ["status", "created_at"])
