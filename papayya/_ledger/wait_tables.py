"""The tables of waits, child items, streams and notifications."""

import sqlalchemy as sa

from papayya._ledger.tables import AnyText, LabelText, items, metadata, runs
from papayya._statuses import WaitState


def _item() -> sa.Column[str]:
    return sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True)


waits = sa.Table(
    "papayya_waits",
    metadata,
    _item(),
    sa.Column("id", AnyText, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("epoch", sa.Integer, nullable=False),  # The latest attempt that reached the wait.
    sa.Column("name", AnyText),
    sa.Column("step", AnyText),
    sa.Column("question", AnyText),
    sa.Column("preview", AnyText),
    sa.Column("schema", sa.Text),
    sa.Column("expires_at", sa.Double),
    sa.Column("state", LabelText(WaitState), nullable=False),
    sa.Column("refusal", AnyText),
    sa.Index("papayya_waits_by_deadline", "state", "expires_at"),
)

events = sa.Table(
    "papayya_events",
    metadata,
    _item(),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("request_id", AnyText, nullable=False),
    sa.Column("name", AnyText, nullable=False),
    sa.Column("data", sa.Text, nullable=False),
    sa.Column("wait", AnyText),
)

# One row for each run of child items.
maps = sa.Table(
    "papayya_maps",
    metadata,
    sa.Column("run_id", AnyText, sa.ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("call_key", sa.Text, nullable=False),
    sa.Column("step", AnyText, nullable=False),
    sa.Column("concurrency", sa.Integer, nullable=False),
    sa.Column("keeps_going", sa.Boolean, nullable=False),
    sa.Column("on_workers", sa.Boolean, nullable=False),
    sa.Column("limit_nanos", sa.BigInteger),
    sa.Column("retried_for", sa.Text),
    sa.Column("elements", sa.Text),
)

stream_events = sa.Table(
    "papayya_stream_events",
    metadata,
    _item(),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("sequence", sa.BigInteger, nullable=False),
    sa.Column("event", sa.Text, nullable=False),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Index("papayya_stream_events_by_age", "position", "created_at"),
)

notifications = sa.Table(
    "papayya_notifications",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("key", AnyText, unique=True),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("subject", AnyText, nullable=False),
    sa.Column("data", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Index("papayya_notifications_by_status", "status", "created_at"),
)
