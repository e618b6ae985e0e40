"""Add the replies that later runs can reuse, the rows of runs' input files, and samples."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for name in ("trial", "reuses", "samples", "code_digest", "rows_digest"):
        op.add_column("papayya_runs", sa.Column(name, sa.Text()))
    op.add_column("papayya_items", sa.Column("kept_from", sa.Text()))
    op.create_table(
        "papayya_replies",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("item", sa.Text(), sa.ForeignKey("papayya_items.id", ondelete="CASCADE"), nullable=False),
        sa.Column("root_item", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("taken_for", sa.Text()),
        sa.Column("is_bad", sa.Boolean(), nullable=False),
        sa.Column("cost_nanos", sa.BigInteger()),
        sa.Column("charge", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
    )
    op.create_index("papayya_replies_by_item", "papayya_replies", ["item"])
    op.create_index("papayya_replies_by_request", "papayya_replies", ["fingerprint", "root_item"])
    op.create_index("papayya_replies_by_origin", "papayya_replies", ["run_id", "origin"], unique=True)
    op.create_table(
        "papayya_source_rows",
        sa.Column("item", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("papayya_runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("cells", sa.Text()),
    )
    op.create_index("papayya_source_rows_by_run", "papayya_source_rows", ["run_id", "number"])
