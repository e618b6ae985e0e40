"""Add what each decision said, the decisions about runs, and the owners of sessions."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

# Earlier releases kept an edit or a message only with the call that it was about.
_COPY_RULINGS = """
    UPDATE papayya_decisions SET edit = asked.edit, message = asked.message, always = asked.always
    FROM papayya_approvals AS asked
    WHERE asked.item = papayya_decisions.item AND asked.call_id = papayya_decisions.call_id
        AND asked.request_id = papayya_decisions.request_id
"""


def upgrade() -> None:
    for name in ("edit", "message"):
        op.add_column("papayya_decisions", sa.Column(name, sa.Text()))
    op.add_column("papayya_decisions", sa.Column("budget_usd", sa.Double()))
    for table, name in (("papayya_decisions", "always"), ("papayya_approvals", "needs_name")):
        op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute(_COPY_RULINGS)
    op.create_table(
        "papayya_run_decisions",
        sa.Column("request_id", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("papayya_runs.id", ondelete="CASCADE")),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("decided_by", sa.Text()),
        sa.Column("budget_usd", sa.Double()),
        sa.Column("refusal", sa.Text()),
        sa.Column("created_at", sa.Text(), nullable=False),
    )
    op.create_index("papayya_run_decisions_by_run", "papayya_run_decisions", ["run_id", "created_at"])
    op.create_table(
        "papayya_session_owners",
        sa.Column("session", sa.Text(), primary_key=True),
        sa.Column("user_id", sa.Text(), nullable=False),
    )
    op.create_index("papayya_session_owners_by_user", "papayya_session_owners", ["user_id"])
