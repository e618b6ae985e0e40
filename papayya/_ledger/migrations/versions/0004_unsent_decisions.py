"""Note which decisions have yet to be signalled to their workflows."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # The default lets a process of the previous version, if it is still running, go on writing decisions.
    op.add_column(
        "papayya_decisions", sa.Column("unsent", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_index("papayya_decisions_unsent", "papayya_decisions", ["unsent", "created_at"])
