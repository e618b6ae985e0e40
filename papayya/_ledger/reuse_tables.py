"""The tables by which runs are compared, and by which one run reuses another's work."""

import sqlalchemy as sa

from papayya._ledger.tables import AnyText, items, metadata, runs

# The replies that the items of runs have had from models. `reply_rows` describes the columns.
replies = sa.Table(
    "papayya_replies",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("root_item", AnyText, nullable=False),  # The item itself, or a child's furthest ancestor.
    sa.Column("run_id", AnyText, nullable=False),  # That of `root_item`.
    sa.Column("step", AnyText, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("origin", sa.Text, nullable=False),
    sa.Column("taken_for", sa.Text),  # For a copy, which of the item's requests it answers.
    sa.Column("is_bad", sa.Boolean, nullable=False),
    sa.Column("cost_nanos", sa.BigInteger),
    sa.Column("charge", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("papayya_replies_by_item", "item"),
    sa.Index("papayya_replies_by_request", "fingerprint", "root_item"),
    sa.Index("papayya_replies_by_origin", "run_id", "origin", unique=True),
)

# Each item's row in its run's file or frame. A row is written shortly before its item is created.
source_rows = sa.Table(
    "papayya_source_rows",
    metadata,
    sa.Column("item", AnyText, primary_key=True),
    sa.Column("run_id", AnyText, sa.ForeignKey(runs.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("cells", sa.Text),  # It is null if the item's input is the whole row.
    sa.Index("papayya_source_rows_by_run", "run_id", "number"),
)
