"""Add what each host can do, each task queue's codec, and the oldest version that can use the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "papayya_members",
        sa.Column("host", sa.Text(), primary_key=True),
        sa.Column("task_queue", sa.Text(), nullable=False),
        sa.Column("is_worker", sa.Boolean(), nullable=False),
        sa.Column("has_webhook", sa.Boolean(), nullable=False),
        sa.Column("has_codec", sa.Boolean(), nullable=False),
        sa.Column("patches", sa.Text(), nullable=False),
    )
    op.create_table(
        "papayya_codec_samples",
        sa.Column("task_queue", sa.Text(), primary_key=True),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "papayya_readers",
        sa.Column("format", sa.Text(), primary_key=True),
        sa.Column("oldest", sa.Text(), nullable=False),
    )
