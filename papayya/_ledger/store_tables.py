"""The tables of sessions, vectors, traces, reports and erasure. Each change needs a migration."""

import sqlalchemy as sa

from papayya._ledger.tables import AnyText, items, metadata

_NUMBER = sa.BigInteger().with_variant(sa.Integer, "sqlite")

sessions = sa.Table(
    "papayya_sessions",
    metadata,
    sa.Column("id", AnyText, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),  # It rises at each change, above any position.
    sa.Column("updated_at", sa.Text, nullable=False),
)

messages = sa.Table(
    "papayya_messages",
    metadata,
    sa.Column("session", AnyText, sa.ForeignKey(sessions.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("item", AnyText, nullable=False),
    sa.Column("agent", AnyText),  # It made the reply, or called the tool.
    sa.Column("trace", sa.Text),  # The trace of the turn that saved the message.
    sa.Column("user_id", AnyText),  # With `partition_key`, whose the message is once its item is pruned.
    sa.Column("partition_key", AnyText),
)

saved_turns = sa.Table(
    "papayya_saved_turns",
    metadata,
    sa.Column("session", AnyText, sa.ForeignKey(sessions.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("agent", AnyText, nullable=False),
)

# The turns that have begun and are not saved. A session has no row of its own until one is saved.
unsaved_turns = sa.Table(
    "papayya_unsaved_turns",
    metadata,
    sa.Column("trace", sa.Text, primary_key=True),
    sa.Column("session", AnyText, nullable=False),
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("message", AnyText),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Index("papayya_unsaved_turns_by_session", "session", "created_at"),
    sa.Index("papayya_unsaved_turns_by_item", "item"),
)

# The holder of each lock, and then its waiters, in order of `number`.
locks = sa.Table(
    "papayya_locks",
    metadata,
    sa.Column("number", _NUMBER, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("token", sa.Text, nullable=False, unique=True),
    sa.Column("machine", sa.Text, nullable=False),
    sa.Column("process", sa.Text, nullable=False),
    sa.Column("lease_until", sa.Double, nullable=False),
    sa.Index("papayya_locks_by_name", "name", "number"),
)

# Vectors that are searched together: one user's memories or one directory's chunks, under one model.
spaces = sa.Table(
    "papayya_spaces",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("title", AnyText, nullable=False),
    sa.Column("revision", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Index("papayya_spaces_by_owner", "owner"),
)

# A version of a file. Searches see its chunks only while it is live.
documents = sa.Table(
    "papayya_documents",
    metadata,
    sa.Column("id", _NUMBER, primary_key=True),
    sa.Column("space", sa.Text, sa.ForeignKey(spaces.c.id), nullable=False),
    sa.Column("source", AnyText, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("chunks", sa.Integer, nullable=False),
    sa.Column("live", sa.Boolean, nullable=False),
    sa.Index("papayya_documents_by_space", "space"),
    sa.Index("papayya_documents_by_digest", "digest"),
    sqlite_autoincrement=True,
)

vectors = sa.Table(
    "papayya_vectors",
    metadata,
    sa.Column("id", _NUMBER, primary_key=True),
    sa.Column("space", sa.Text, sa.ForeignKey(spaces.c.id), nullable=False),
    sa.Column("document", sa.BigInteger, sa.ForeignKey(documents.c.id)),
    sa.Column("position", sa.Integer),
    sa.Column("dimensions", sa.Integer, nullable=False),
    sa.Column("text", AnyText, nullable=False),
    sa.Column("metadata", AnyText),
    # Little-endian float32. Postgres gets a column `vector` instead, on first use, as it needs pgvector.
    sa.Column("embedding", sa.LargeBinary),
    sa.Index("papayya_vectors_by_space", "space", "document"),
    sa.Index("papayya_vectors_by_document", "document", "position", unique=True),
    sqlite_autoincrement=True,
)

traces = sa.Table(
    "papayya_traces",
    metadata,
    sa.Column("id", AnyText, primary_key=True),
    sa.Column("name", AnyText, nullable=False),
    sa.Column("agent", AnyText),
    sa.Column("item", AnyText),
    sa.Column("session", AnyText),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("start_time", sa.Double, nullable=False),
    sa.Column("trace", AnyText, nullable=False),
    sa.Index("papayya_traces_by_age", "start_time"),
    sa.Index("papayya_traces_by_item", "item"),
    sa.Index("papayya_traces_by_session", "session", "start_time"),
)

reports = sa.Table(
    "papayya_reports",
    metadata,
    sa.Column("id", AnyText, primary_key=True),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("verdicts", AnyText, nullable=False),  # Whether each input passed: the next report's baseline.
    sa.Column("report", sa.Text, nullable=False),
    sa.Index("papayya_reports_by_agent", "agent", "created_at"),
)

# The users that an item has run agents for, and what it has written outside its own rows.
item_links = sa.Table(
    "papayya_item_links",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),  # A digest of the other two, which may be long.
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("target", AnyText, nullable=False),
)

# The items that an erasure has chosen and not yet deleted. `request` is a digest of whom it is for.
erasures = sa.Table(
    "papayya_erasures",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("request", sa.Text, primary_key=True),
)
