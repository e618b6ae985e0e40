"""The tables for providers' limits, outages and batches."""

import sqlalchemy as sa

from papayya._ledger.tables import AnyText, LabelText, items, metadata, runs
from papayya._statuses import BatchState, RequestState


def _run(*, primary_key: bool = False) -> sa.Column[str]:
    owner = sa.ForeignKey(runs.c.id, ondelete="CASCADE")
    return sa.Column("run_id", AnyText, owner, nullable=False, primary_key=primary_key)


# What all processes know about one model at one provider, as JSON. It can be deleted at any time.
endpoints = sa.Table(
    "papayya_endpoints",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("updated_at", sa.Double, nullable=False),
)

# What a run is waiting for at a provider. A row counts only until its time is up.
delays = sa.Table(
    "papayya_delays",
    metadata,
    _run(primary_key=True),
    sa.Column("reason", AnyText, nullable=False),
    sa.Column("until", sa.Double, nullable=False),
    sa.Column("stops_admission", sa.Boolean, nullable=False),
)

# The requests of one destination can go in the same batch.
destinations = sa.Table(
    "papayya_batch_destinations",
    metadata,
    _run(primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("address", sa.Text, nullable=False),
    sa.Column("max_requests", sa.Integer),
    sa.Column("max_out", sa.Integer),
    sa.Column("refusals", sa.Integer, nullable=False),
    sa.Column("not_before", sa.Double, nullable=False),
    sa.Column("answered", sa.BigInteger, nullable=False),
)

batches = sa.Table(
    "papayya_batches",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    _run(),
    sa.Column("destination", sa.Text, nullable=False),
    sa.Column("state", LabelText(BatchState), nullable=False),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("finished", sa.Integer, nullable=False),
    sa.Column("provider_id", sa.Text),
    sa.Column("notes", sa.Text, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False),
    sa.Index("papayya_batches_by_run", "run_id"),
)

batch_requests = sa.Table(
    "papayya_batch_requests",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _run(),
    sa.Column("item", AnyText, sa.ForeignKey(items.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("destination", sa.Text, nullable=False),
    sa.Column("state", LabelText(RequestState), nullable=False),
    sa.Column("is_announced", sa.Boolean, nullable=False),
    sa.Column("batch_id", sa.Text),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("inputs", sa.Integer, nullable=False),
    sa.Column("retries_left", sa.Integer, nullable=False),
    sa.Column("terms", sa.Text, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("stored_at", sa.Double, nullable=False),
    sa.Index("papayya_batch_requests_by_state", "run_id", "state", "number"),
    sa.Index("papayya_batch_requests_by_batch", "batch_id", "number"),
    sa.Index("papayya_batch_requests_by_item", "item"),
)

# Bodies are kept out of `batch_requests`, whose rows are rewritten and counted.
batch_bodies = sa.Table(
    "papayya_batch_bodies",
    metadata,
    sa.Column("id", sa.Text, sa.ForeignKey(batch_requests.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)
