"""Note what a run's cap last refused, and why the cap may not be exact."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("papayya_runs", sa.Column("refused_nanos", sa.BigInteger()))
    op.add_column("papayya_runs", sa.Column("inexact_reason", sa.Text()))
    op.add_column(
        "papayya_runs", sa.Column("exceeds_ceilings", sa.Boolean(), nullable=False, server_default=sa.false())
    )
