"""Record whose each message is and what each item has written, so that a person's data can be erased."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def _item() -> sa.Column[str]:
    return sa.Column(
        "item", sa.Text(), sa.ForeignKey("papayya_items.id", ondelete="CASCADE"), primary_key=True
    )


def upgrade() -> None:
    for name in ("user_id", "partition_key"):
        op.add_column("papayya_messages", sa.Column(name, sa.Text()))
    op.create_table(
        "papayya_item_links",
        _item(),
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
    )
    op.create_table("papayya_erasures", _item(), sa.Column("request", sa.Text(), primary_key=True))
