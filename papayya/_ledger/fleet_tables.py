"""The tables through which the processes that share a ledger learn what the others can do."""

import sqlalchemy as sa

from papayya._ledger.tables import AnyText, metadata

# One row for each host. It counts only while the host's lease is live.
members = sa.Table(
    "papayya_members",
    metadata,
    sa.Column("host", sa.Text, primary_key=True),
    sa.Column("task_queue", AnyText, nullable=False),
    sa.Column("is_worker", sa.Boolean, nullable=False),
    sa.Column("has_webhook", sa.Boolean, nullable=False),
    sa.Column("has_codec", sa.Boolean, nullable=False),
    sa.Column("patches", sa.Text, nullable=False),  # The workflow patches that it knows, as a JSON list.
)

# A fixed text as a task queue's codec encodes it. A process proves that it has the codec by decoding it.
codec_samples = sa.Table(
    "papayya_codec_samples",
    metadata,
    sa.Column("task_queue", AnyText, primary_key=True),
    sa.Column("payload", sa.LargeBinary, nullable=False),
)

# For each format that the ledger has had, the oldest format whose version of papayya can still use it.
readers = sa.Table(
    "papayya_readers",
    metadata,
    sa.Column("format", sa.Text, primary_key=True),
    sa.Column("oldest", sa.Text, nullable=False),
)
