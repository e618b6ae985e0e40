"""Says how a run's batches stand."""

import sqlalchemy as sa

from papayya._ledger.provider_tables import batch_requests
from papayya._ledger.rows import batch_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._statuses import BatchState
from papayya._util.clock import timestamp
from papayya._util.display_text import counted


def describe(db: sa.Connection, run: RunRow) -> str | None:
    """What the run is waiting for, or `None` if it has no request stored and no batch out."""
    if run.batch_since is None:
        return None
    batches = batch_rows.of_run(db, run.id)
    out = [each for each in batches if each.state == BatchState.OUT]
    sending = sum(each.size for each in batches if each.state in (BatchState.FORMED, BatchState.CREATING))
    query = sa.select(sa.func.count()).where(batch_requests.c.run_id == run.id, batch_rows.IS_SENDABLE)
    stored = db.scalar(query) or 0
    if sending and not out:
        return f"sending a batch to the provider: {counted(sending, 'request')}"
    if not out:
        return f"gathering requests for a batch: {stored:,} so far" if stored else None
    what = "a batch" if len(out) == 1 else f"{len(out):,} batches"
    size, finished = sum(each.size for each in out), sum(each.finished for each in out)
    if run.cancelled or batch_rows.is_past_deadline(db, run):
        return f"waiting for the provider to cancel {what}, and to hand over what was finished"
    facts = [f"{finished:,} of {counted(size, 'request')} done" if finished else counted(size, "request")]
    facts += [f"{stored + sending:,} more to follow"] if stored or sending else []
    if run.batch_seconds is not None:
        facts.append(f"the rest goes live at {timestamp(run.batch_since + run.batch_seconds)[:16]}Z")
    return f"waiting for {what} at the provider: {', '.join(facts)}"
