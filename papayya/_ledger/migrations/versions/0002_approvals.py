"""Add requests for approval, and the ceiling of a reservation."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("papayya_items", sa.Column("approvals", sa.Text()))
    op.add_column("papayya_decisions", sa.Column("call_id", sa.Text()))
    op.add_column("papayya_reservations", sa.Column("ceiling_nanos", sa.BigInteger()))
    op.create_table(
        "papayya_approvals",
        sa.Column("item", sa.Text(), nullable=False),
        sa.Column("call_id", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("agent_run", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("arguments", sa.Text(), nullable=False),
        sa.Column("preview", sa.Text(), nullable=False),
        sa.Column("parameters", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("verdict", sa.Text()),
        sa.Column("always", sa.Boolean(), nullable=False),
        sa.Column("message", sa.Text()),
        sa.Column("edit", sa.Text()),
        sa.Column("decided_by", sa.Text()),
        sa.Column("request_id", sa.Text()),
        sa.Column("taken", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["item"], ["papayya_items.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("item", "call_id"),
    )
