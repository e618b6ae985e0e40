"""Note the agent and the trace of each message of a session, and list the turns that are not yet saved."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("papayya_messages", sa.Column("agent", sa.Text()))
    op.add_column("papayya_messages", sa.Column("trace", sa.Text()))
    op.create_table(
        "papayya_unsaved_turns",
        sa.Column("trace", sa.Text(), primary_key=True),
        sa.Column("session", sa.Text(), nullable=False),
        sa.Column("item", sa.Text(), sa.ForeignKey("papayya_items.id", ondelete="CASCADE"), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("message", sa.Text()),
        sa.Column("created_at", sa.Text(), nullable=False),
    )
    op.create_index("papayya_unsaved_turns_by_session", "papayya_unsaved_turns", ["session", "created_at"])
    op.create_index("papayya_unsaved_turns_by_item", "papayya_unsaved_turns", ["item"])
    # An earlier turn that failed or waits is known by its trace. Only an agent's own item is certain to be
    # unfinished because of that turn.
    op.execute("""
        INSERT INTO papayya_unsaved_turns (trace, session, item, agent, created_at)
        SELECT trace.id, trace.session, item.id, item.agent, item.created_at
        FROM papayya_traces AS trace JOIN papayya_items AS item ON item.id = trace.item
        WHERE trace.session IS NOT NULL AND trace.agent = item.agent AND item.status <> 'completed'
    """)
