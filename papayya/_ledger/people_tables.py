"""The tables and columns that say who decided what, and whose each session is."""

import sqlalchemy as sa

from papayya._ledger import tables
from papayya._ledger.tables import AnyText, metadata, runs

decisions, approvals = tables.decisions, tables.approvals
decisions.append_column(sa.Column("edit", AnyText))  # The arguments that the person gave, as JSON.
decisions.append_column(sa.Column("message", AnyText))  # A rejection's message, or any other reason.
decisions.append_column(sa.Column("always", sa.Boolean, nullable=False, server_default=sa.false()))
decisions.append_column(sa.Column("budget_usd", sa.Double))
approvals.append_column(sa.Column("needs_name", sa.Boolean, nullable=False, server_default=sa.false()))

# The decisions about a whole run or, without a `run_id`, about all of an agent's work.
run_decisions = sa.Table(
    "papayya_run_decisions",
    metadata,
    sa.Column("request_id", sa.Text, primary_key=True),
    sa.Column("run_id", AnyText, sa.ForeignKey(runs.c.id, ondelete="CASCADE")),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("decided_by", AnyText),
    sa.Column("budget_usd", sa.Double),
    sa.Column("refusal", AnyText),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Index("papayya_run_decisions_by_run", "run_id", "created_at"),
)

# A session has its owner from before its first message, and keeps that owner when it is cleared.
session_owners = sa.Table(
    "papayya_session_owners",
    metadata,
    sa.Column("session", AnyText, primary_key=True),
    sa.Column("user_id", AnyText, nullable=False),
    sa.Index("papayya_session_owners_by_user", "user_id"),
)
