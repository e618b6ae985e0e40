"""Finds a run and describes it. `papayya status` and the run's page both show this description."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from papayya._fences import NANOS, Fence
from papayya._ledger.commands import replays
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.rows import item_rows, reply_rows, run_rows
from papayya._statuses import RUN_FINISHED, ItemStatus, RunStatus
from papayya._util.display_text import counted, dollars
from papayya.client._queries import item_reader
from papayya.errors import NotFound, UnknownRun
from papayya.workflows import messages

REUSED_EVERY_STEP = (
    "This replay reused every step. It called no model, and a change inside a step had no effect."
)

_ALWAYS_LISTED = ("completed", "degraded", "failed")
_ORDER = (*_ALWAYS_LISTED, "cancelled", "paused", "quarantine", "detached", "running", "queued")


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    summary: summaries.RunSummary
    reason: str | None
    """Why the run is not moving, if it is not."""
    lines: list[tuple[str, int, str]]
    """Each status with its number of items and their cost, ending with the total."""
    notes: list[str]
    """Sentences on what those lines leave out."""


def find_run(db: Connection, id: str) -> run_rows.RunRow:
    """Return the run with this whole id. An item that was created directly counts as a run of one."""
    if run := summaries.find(db, id):
        return run
    hint = "Give its whole id, and check PAPAYYA_DATABASE_URL."
    if item := item_rows.get(db, id):
        hint = f"That is an item of run {item.run_id!r}."
    raise NotFound(f"There is no run {id!r} in this ledger. {hint}")


def read(db: Connection, id: str, task_queue: str) -> RunFacts:
    """Describe a run, or raise `UnknownRun`. `task_queue` is used if the run has no queue of its own."""
    if (summary := summaries.summary(db, id)) is None:
        raise UnknownRun(id)
    lines = [
        (key, summary.counts.get(key, 0), _cost(summary.groups.get(key, summaries.Tally())))
        for key in _ORDER
        if key in summary.counts or key in _ALWAYS_LISTED
    ]
    if summary.unstarted:
        lines.append(("not started", summary.unstarted, ""))
    notes = [
        *_forecast_notes(summary),
        *_money_notes(db, summary),
        *_reuse_notes(db, summary),
        *_replay_notes(summary),
    ]
    if summary.run.callback_status:
        notes.append(f"Callback: {summary.run.callback_status}")
    return RunFacts(
        summary=summary,
        reason=summary.reason or waiting(summary, task_queue, hosts.served_queues(db)),
        lines=[*lines, ("total", summary.size, _cost(summary.total))],
        notes=notes,
    )


def waiting(summary: summaries.RunSummary, task_queue: str, served: Mapping[str, int]) -> str | None:
    """Say what a run is waiting for, other than the end of a pause."""
    run, queue = summary.run, summary.run.task_queue or task_queue
    if summary.status == RunStatus.MATERIALIZING:
        return "its items are being submitted; if that was cut off, repeat its idempotency_key or cancel it"
    is_unserved = messages.agent_queue(queue, run.agent) not in served
    if ItemStatus.QUEUED in summary.counts and is_unserved and not summary.has_live_caller:
        return item_reader.no_worker(run.agent, queue, served)
    return summary.provider_reason or summary.capacity_reason


def why_unpriced(db: Connection, run_id: str) -> str:
    """Say why part of a run's cost is unknown, and how to fix that."""
    if models := ", ".join(summaries.unpriced_models(db, run_id)):
        return f"No price is known for {models}. Give one with papayya.set_price()."
    return (
        "Some model calls reported no usage. A request may have broken off, or an LLM step may return only "
        "text from a library that papayya cannot see. Have such a step return the provider's whole response."
    )


def _cost(tally: summaries.Tally) -> str:
    return dollars(tally.cost_usd, not tally.unpriced_steps)


def _forecast_notes(summary: summaries.RunSummary) -> Iterator[str]:
    if forecast := str(summary.forecast):
        yield f"Forecast: {forecast}."


def _money_notes(db: Connection, summary: summaries.RunSummary) -> Iterator[str]:
    if (replaced := summary.groups.get("superseded")) and replaced.nanos:
        yield f"The total includes {_cost(replaced)} for rows that have since been edited or removed."
    if cap := summary.run.cap_nanos:
        reserved = summary.reserved
        calls = f"{dollars(reserved.lost_nanos / NANOS)} for {counted(reserved.lost_calls, 'call')}"
        lost = f" It also counts {calls} that may have been billed, but reported no cost."
        yield f"The cap is {dollars(cap / NANOS)}.{lost if reserved.lost_calls else ''}"
        if summary.run.fence == Fence.CAP and (refused := summary.run.refused_nanos):
            yield f"The next call could cost {dollars(refused / NANOS)}, which is more than the cap has left."
        if summary.run.inexact_reason:
            yield summary.run.inexact_reason
    if summary.total.unpriced_steps:
        yield why_unpriced(db, summary.run.id)


def _reuse_notes(db: Connection, summary: summaries.RunSummary) -> Iterator[str]:
    count, nanos = reply_rows.reused_by(db, summary.run.id)
    if count:
        replies = "1 reply" if count == 1 else f"{count:,} replies"
        yield f"Reused {replies} from earlier runs{f', which saved {dollars(nanos / NANOS)}' * bool(nanos)}."
    is_finished_replay = summary.replay is not None and summary.status in RUN_FINISHED
    if is_finished_replay and replays.reused_every_step(db, summary.run.id):
        yield REUSED_EVERY_STEP


def _replay_notes(summary: summaries.RunSummary) -> Iterator[str]:
    if report := summary.replay:
        names = ("recovered", "still_not_ok", "newly_broken", "still_ok")
        moves = ", ".join(f"{getattr(report, name):,} {name.replace('_', ' ')}" for name in names)
        yield f"Against {summary.run.replayed_from}: {moves}."
        yield f"These items cost {_cost(report.source)} before, and {_cost(summary.total)} to replay."
    if (again := summary.replays.tally).items:
        worked = again.items - again.not_ok
        yield f"Since replayed: {counted(again.items, 'item')}, for {_cost(again)} more. Now ok: {worked:,}."
