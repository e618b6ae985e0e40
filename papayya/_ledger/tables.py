"""The ledger's schema. Each change to it needs a migration in `migrations/versions`."""

import functools
import hashlib
import importlib
import re
from typing import Any

import sqlalchemy as sa

from papayya._fences import Fence
from papayya._statuses import ApprovalVerdict, ItemStatus, Label

_UNSTORABLE = re.compile("[\0\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff([0-9a-f]{4})")


class AnyText(sa.TypeDecorator[str]):
    """Text that may hold NUL and lone surrogates, which Postgres and UTF-8 refuse."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value is None or (value.isascii() and "\0" not in value):
            return value
        return _UNSTORABLE.sub(lambda match: f"\uffff{ord(match[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return unescaped(value)


def unescaped(stored: str | None) -> str | None:
    """Decode text that `AnyText` stored, for a query that bypasses SQLAlchemy."""
    if stored is None or "\uffff" not in stored:
        return stored
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), stored)


class LabelText(sa.TypeDecorator[str]):
    """Text that is read as a member of an enum.

    Other text is read as it is, because `SQLiteStore.set_status` accepts any string.
    """

    impl = sa.Text
    cache_ok = True

    def __init__(self, labels: type[Label]) -> None:
        super().__init__()
        self.labels = labels
        self._members: dict[str | None, Label] = {label.value: label for label in labels}

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return self._members.get(value, value)


metadata = sa.MetaData()

identity = sa.Table("papayya_ledger", metadata, sa.Column("id", sa.Text, primary_key=True))

hosts = sa.Table(
    "papayya_hosts",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("machine", sa.Text, nullable=False),
    sa.Column("process", sa.Text, nullable=False),
    sa.Column("queues", sa.Text, nullable=False),
    sa.Column("lease_until", sa.Double, nullable=False),
)

agents = sa.Table(
    "papayya_agents",
    metadata,
    sa.Column("name", AnyText, primary_key=True),
    sa.Column("recent", sa.Text, nullable=False),
    sa.Column("pause_reason", sa.Text),
)

runs = sa.Table(
    "papayya_runs",
    metadata,
    sa.Column("id", AnyText, primary_key=True),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("name", AnyText),
    sa.Column("source", AnyText),
    sa.Column("app", AnyText),
    sa.Column("task_queue", sa.Text),
    sa.Column("host_id", sa.Text),
    sa.Column("resubmitted", sa.Boolean, nullable=False),
    sa.Column("exhausted", sa.Boolean, nullable=False),
    sa.Column("delivered", sa.Boolean, nullable=False),
    sa.Column("cancelled", sa.Boolean, nullable=False),
    sa.Column("fence", LabelText(Fence)),
    sa.Column("pause_reason", AnyText),
    sa.Column("cap_nanos", sa.BigInteger),
    sa.Column("given_cap_nanos", sa.BigInteger),
    sa.Column("planned", sa.BigInteger),
    sa.Column("spent_nanos", sa.BigInteger, nullable=False),
    sa.Column("needs_repricing", sa.Boolean, nullable=False),
    sa.Column("concurrency_cap", sa.Integer),
    sa.Column("replayed_from", AnyText),
    sa.Column("callback_url", AnyText),
    sa.Column("callback_status", AnyText),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("refused_nanos", sa.BigInteger),
    sa.Column("inexact_reason", AnyText),
    sa.Column("exceeds_ceilings", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("parent_id", AnyText),
    sa.Column("batch", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("batch_since", sa.Double),
    sa.Column("batch_seconds", sa.Double),
    sa.Column("trial", sa.Text),
    sa.Column("reuses", sa.Text),
    sa.Column("samples", sa.Text),
    sa.Column("code_digest", sa.Text),
    sa.Column("rows_digest", sa.Text),
    sa.Index("papayya_runs_by_parent", "parent_id"),
    sa.Index("papayya_runs_by_agent", "agent", "created_at"),
    sa.Index("papayya_runs_by_age", "created_at"),
)

items = sa.Table(
    "papayya_items",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", AnyText, nullable=False, unique=True),
    sa.Column("run_id", AnyText, nullable=False),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("agent_version", AnyText),
    sa.Column("item_id", AnyText),
    sa.Column("partition_key", AnyText),
    sa.Column("parent_run_id", AnyText),
    sa.Column("metadata", sa.Text),
    sa.Column("model", AnyText),
    sa.Column("max_steps", sa.Integer),
    sa.Column("budget_nanos", sa.BigInteger),
    sa.Column("task_queue", sa.Text),
    sa.Column("submitted", sa.Boolean, nullable=False),
    sa.Column("direct", sa.Boolean, nullable=False),
    sa.Column("turn", sa.BigInteger, key="queue_position"),
    sa.Column("call_style", sa.Text),
    sa.Column("input_fingerprint", sa.Text),
    sa.Column("status", LabelText(ItemStatus), nullable=False),
    sa.Column("reason", AnyText),
    sa.Column("pause_reason", AnyText),
    sa.Column("fence", LabelText(Fence)),
    sa.Column("error_code", sa.Text),
    sa.Column("cluster", sa.Text),
    sa.Column("cause", AnyText),
    sa.Column("dlq_disposition", sa.Text),
    sa.Column("replayed_from", AnyText),
    sa.Column("replayed_by", AnyText),
    sa.Column("replay_root", AnyText),
    sa.Column("reuse_before", sa.Integer, nullable=False),
    sa.Column("callback_url", AnyText),
    sa.Column("callback_status", AnyText),
    sa.Column("quarantine_disposition", sa.Text),
    sa.Column("superseded", sa.Boolean, nullable=False),
    sa.Column("wake_at", sa.Double),
    sa.Column("host_id", sa.Text),
    sa.Column("epoch", sa.Integer, nullable=False),
    sa.Column("revision", sa.Integer, nullable=False),
    sa.Column("crashes", sa.Integer, nullable=False),
    sa.Column("active_ms", sa.BigInteger, nullable=False),
    sa.Column("last_position", sa.Integer, nullable=False),
    sa.Column("step_count", sa.Integer, nullable=False),
    sa.Column("degraded_steps", sa.Integer, nullable=False),
    sa.Column("failed_steps", sa.Integer, nullable=False),
    sa.Column("outcome_reason", AnyText),
    sa.Column("outcome_step", AnyText),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("cost_nanos", sa.BigInteger, nullable=False),
    sa.Column("unpriced_steps", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("updated_at", sa.Text, nullable=False),
    sa.Column("approvals", sa.Text),
    sa.Column("waits", sa.Text),
    sa.Column("parent_id", AnyText),
    sa.Column("root_id", AnyText),
    sa.Column("element_key", sa.Text),
    sa.Column("child_run", sa.Text),
    sa.Column("child_nanos", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("child_tokens", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("streams", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("kept_from", AnyText),
    sa.Index("papayya_items_by_run", "run_id", "number"),
    sa.Index("papayya_items_by_agent", "agent", "number"),
    sa.Index("papayya_items_by_status", "status", "number"),
    sa.Index("papayya_items_by_key", "item_id"),
    sa.Index("papayya_items_by_turn", "run_id", "status", "queue_position", "number"),
    sa.Index("papayya_items_by_tenant", "partition_key", "number"),
    sa.Index("papayya_items_by_root", "replay_root"),
    sa.Index("papayya_items_by_fence", "fence", "number"),
    sa.Index("papayya_items_by_cluster", "cluster", "number"),
    sa.Index("papayya_items_by_host", "host_id"),
)

# These large values are kept out of `items`, because an item's row is rewritten at every step.
item_values = sa.Table(
    "papayya_item_values",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("input", sa.Text),
    sa.Column("output", sa.Text),
    sa.Column("error", AnyText),
    sa.Column("traceback", AnyText),
    sa.Column("exception", sa.Text),
)

steps = sa.Table(
    "papayya_steps",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("label", AnyText, nullable=False),
    sa.Column("execution", AnyText, nullable=False),
    sa.Column("outcome", sa.Text),
    sa.Column("reason", AnyText),
    sa.Column("model", AnyText),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("cost_nanos", sa.BigInteger),
    sa.Column("entry", sa.Text, nullable=False),
    sa.Index("papayya_steps_by_label", "item", "label", "position"),
)

decisions = sa.Table(
    "papayya_decisions",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("request_id", AnyText, primary_key=True),
    sa.Column("action", AnyText, nullable=False),
    sa.Column("decided_by", AnyText),
    sa.Column("refusal", AnyText),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("call_id", AnyText),
    sa.Column("unsent", sa.Boolean, nullable=False, server_default=sa.false()),  # Not signalled yet.
    sa.Index("papayya_decisions_unsent", "unsent", "created_at"),
)

approvals = sa.Table(
    "papayya_approvals",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("call_id", AnyText, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("agent_run", sa.Text, nullable=False),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("tool", AnyText, nullable=False),
    sa.Column("arguments", AnyText, nullable=False),
    sa.Column("preview", sa.Text, nullable=False),
    sa.Column("parameters", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("verdict", LabelText(ApprovalVerdict)),
    sa.Column("always", sa.Boolean, nullable=False),
    sa.Column("message", AnyText),
    sa.Column("edit", AnyText),
    sa.Column("decided_by", AnyText),
    sa.Column("request_id", AnyText),
    sa.Column("taken", sa.Boolean, nullable=False),
)

reservations = sa.Table(
    "papayya_reservations",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("run_id", AnyText, sa.ForeignKey(runs.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("item", AnyText, nullable=False),
    sa.Column("host_id", sa.Text, nullable=False),
    sa.Column("label", AnyText, nullable=False),
    sa.Column("stalled", sa.Boolean, nullable=False),  # Its call cannot end until another call has.
    sa.Column("lost", sa.Boolean, nullable=False),
    sa.Column("ceiling_nanos", sa.BigInteger),
    sa.Index("papayya_reservations_by_run", "run_id"),
    sa.Index("papayya_reservations_by_item", "item"),
)

# The most expensive call of each step of a run that has a cap.
estimates = sa.Table(
    "papayya_estimates",
    metadata,
    sa.Column("run_id", AnyText, sa.ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("label", AnyText, primary_key=True),
    sa.Column("nanos", sa.BigInteger, nullable=False),
)

# The latest starts of each tenant that has a rate limit.
starts = sa.Table(
    "papayya_starts",
    metadata,
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("tenant", AnyText, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Index("papayya_starts_by_tenant", "agent", "tenant", "at"),
)


def insert_new(db: sa.Connection, table: sa.Table) -> sa.Insert:
    """Return an insert that skips rows whose key is taken."""
    return _insert_new(db.dialect.name, table)


@functools.cache
def _insert_new(dialect: str, table: sa.Table) -> sa.Insert:
    insert: sa.Insert = _insert(dialect, table).on_conflict_do_nothing()
    return insert.execution_options(preserve_rowcount=True)


def _insert(dialect: str, table: sa.Table) -> Any:
    """Return the dialect's own insert, importing only the dialect that is in use."""
    return importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def lock_name(db: sa.Connection, name: str) -> None:
    """Lock a name until the transaction ends. SQLite needs no lock, as it has one writer at a time."""
    if db.dialect.name == "postgresql":
        key = int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest(), signed=True)
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.cast(key, sa.BigInteger))))


def upsert_row(db: sa.Connection, table: sa.Table, row: dict[str, Any]) -> None:
    """Insert the row, or replace the one that has its key."""
    db.execute(_upsert(db.dialect.name, table), row)


def upsert_rows(db: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    db.execute(_upsert(db.dialect.name, table), rows)


@functools.cache
def _upsert(dialect: str, table: sa.Table) -> sa.Insert:
    insert = _insert(dialect, table)
    rest = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    upsert: sa.Insert = insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=rest)
    return upsert
