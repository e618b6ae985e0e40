"""Add sessions, locks, vectors, traces and the reports of evaluations."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "papayya_sessions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("updated_at", sa.Text(), nullable=False),
    )
    op.create_table(
        "papayya_messages",
        sa.Column(
            "session", sa.Text(), sa.ForeignKey("papayya_sessions.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("position", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("created_at", sa.Text(), nullable=False),
        sa.Column("item", sa.Text(), nullable=False),
    )
    op.create_table(
        "papayya_saved_turns",
        sa.Column(
            "session", sa.Text(), sa.ForeignKey("papayya_sessions.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("agent", sa.Text(), nullable=False),
    )
    op.create_table(
        "papayya_locks",
        sa.Column("number", _NUMBER, primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False, unique=True),
        sa.Column("machine", sa.Text(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
    )
    op.create_index("papayya_locks_by_name", "papayya_locks", ["name", "number"])
    op.create_table(
        "papayya_spaces",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("revision", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
    )
    op.create_index("papayya_spaces_by_owner", "papayya_spaces", ["owner"])
    op.create_table(
        "papayya_documents",
        sa.Column("id", _NUMBER, primary_key=True),
        sa.Column("space", sa.Text(), sa.ForeignKey("papayya_spaces.id"), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("chunks", sa.Integer(), nullable=False),
        sa.Column("live", sa.Boolean(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("papayya_documents_by_space", "papayya_documents", ["space"])
    op.create_index("papayya_documents_by_digest", "papayya_documents", ["digest"])
    op.create_table(
        "papayya_vectors",
        sa.Column("id", _NUMBER, primary_key=True),
        sa.Column("space", sa.Text(), sa.ForeignKey("papayya_spaces.id"), nullable=False),
        sa.Column("document", sa.BigInteger(), sa.ForeignKey("papayya_documents.id")),
        sa.Column("position", sa.Integer()),
        sa.Column("dimensions", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("metadata", sa.Text()),
        sa.Column("embedding", sa.LargeBinary()),
        sqlite_autoincrement=True,
    )
    op.create_index("papayya_vectors_by_space", "papayya_vectors", ["space", "document"])
    op.create_index("papayya_vectors_by_document", "papayya_vectors", ["document", "position"], unique=True)
    op.create_table(
        "papayya_traces",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text()),
        sa.Column("item", sa.Text()),
        sa.Column("session", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("start_time", sa.Double(), nullable=False),
        sa.Column("trace", sa.Text(), nullable=False),
    )
    op.create_index("papayya_traces_by_age", "papayya_traces", ["start_time"])
    op.create_index("papayya_traces_by_item", "papayya_traces", ["item"])
    op.create_index("papayya_traces_by_session", "papayya_traces", ["session", "start_time"])
    op.create_table(
        "papayya_reports",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Text(), nullable=False),
        sa.Column("verdicts", sa.Text(), nullable=False),
        sa.Column("report", sa.Text(), nullable=False),
    )
    op.create_index("papayya_reports_by_agent", "papayya_reports", ["agent", "created_at"])
