"""Add the shared state of providers' endpoints, the delays of runs, and provider batches."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def _run(*, primary_key: bool = False) -> sa.Column[Any]:
    owner = sa.ForeignKey("papayya_runs.id", ondelete="CASCADE")
    return sa.Column("run_id", sa.Text(), owner, nullable=False, primary_key=primary_key)


def upgrade() -> None:
    op.add_column("papayya_runs", sa.Column("batch", sa.Boolean(), nullable=False, server_default=sa.false()))
    for name in ("batch_since", "batch_seconds"):
        op.add_column("papayya_runs", sa.Column(name, sa.Double()))
    op.create_table(
        "papayya_endpoints",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
    )
    op.create_table(
        "papayya_delays",
        _run(primary_key=True),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.Column("stops_admission", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "papayya_batch_destinations",
        _run(primary_key=True),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("max_requests", sa.Integer()),
        sa.Column("max_out", sa.Integer()),
        sa.Column("refusals", sa.Integer(), nullable=False),
        sa.Column("not_before", sa.Double(), nullable=False),
        sa.Column("answered", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "papayya_batches",
        sa.Column("id", sa.Text(), primary_key=True),
        _run(),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("finished", sa.Integer(), nullable=False),
        sa.Column("provider_id", sa.Text()),
        sa.Column("notes", sa.Text(), nullable=False),
        sa.Column("changed_at", sa.Double(), nullable=False),
    )
    op.create_index("papayya_batches_by_run", "papayya_batches", ["run_id"])
    requests = "papayya_batch_requests"
    op.create_table(
        requests,
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        _run(),
        sa.Column("item", sa.Text(), sa.ForeignKey("papayya_items.id", ondelete="CASCADE"), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("is_announced", sa.Boolean(), nullable=False),
        sa.Column("batch_id", sa.Text()),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("inputs", sa.Integer(), nullable=False),
        sa.Column("retries_left", sa.Integer(), nullable=False),
        sa.Column("terms", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("stored_at", sa.Double(), nullable=False),
    )
    op.create_index(f"{requests}_by_state", requests, ["run_id", "state", "number"])
    op.create_index(f"{requests}_by_batch", requests, ["batch_id", "number"])
    op.create_index(f"{requests}_by_item", requests, ["item"])
    op.create_table(
        "papayya_batch_bodies",
        sa.Column("id", sa.Text(), sa.ForeignKey(f"{requests}.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("body", sa.Text(), nullable=False),
    )
