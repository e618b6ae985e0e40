"""The current schema. Each change to it needs a migration in `migrations/versions`."""

import re

import sqlalchemy as sa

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
        if value is None or "\uffff" not in value:
            return value
        return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)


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

runs = sa.Table(
    "papayya_runs",
    metadata,
    sa.Column("id", AnyText, primary_key=True),
    sa.Column("agent", AnyText, nullable=False),
    sa.Column("name", AnyText),
    sa.Column("exhausted", sa.Boolean, nullable=False),  # Every element has had its turn.
    sa.Column("delivered", sa.Boolean, nullable=False),  # Its caller has seen every item completed.
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Index("papayya_runs_by_agent", "agent", "created_at"),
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
    sa.Column("task_queue", sa.Text),
    sa.Column("submitted", sa.Boolean, nullable=False),
    sa.Column("call_style", sa.Text),
    sa.Column("input_fingerprint", sa.Text),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("reason", AnyText),
    sa.Column("pause_reason", AnyText),
    sa.Column("error_code", sa.Text),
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
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("cost_nanos", sa.BigInteger, nullable=False),
    sa.Column("unpriced_steps", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("updated_at", sa.Text, nullable=False),
    sa.Index("papayya_items_by_run", "run_id", "number"),
    sa.Index("papayya_items_by_agent", "agent", "number"),
    sa.Index("papayya_items_by_status", "status", "number"),
    sa.Index("papayya_items_by_key", "item_id"),
    sa.Index("papayya_items_by_tenant", "partition_key"),
    sa.Index("papayya_items_by_host", "host_id"),
)

# Apart from `items`, whose row is rewritten at every step.
item_values = sa.Table(
    "papayya_item_values",
    metadata,
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("input", sa.Text),
    sa.Column("output", sa.Text),
    sa.Column("error", AnyText),
    sa.Column("traceback", AnyText),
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
)
