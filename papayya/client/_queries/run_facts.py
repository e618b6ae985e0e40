"""What a person is told about a run. `papayya status` and the run's page both show exactly this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from papayya._fences import NANOS
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import summaries
from papayya._ledger.reports.summaries import RunSummary, Tally
from papayya._util.display_text import counted, dollars
from papayya.client._queries import item_reader
from papayya.workflows import messages

_WORKED_OR_NOT = ("completed", "degraded", "failed")
_ORDER = (*_WORKED_OR_NOT, "cancelled", "paused", "quarantine", "detached", "running", "queued")


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    summary: RunSummary
    reason: str | None
    """Why the run is not moving, if it is not."""
    lines: list[tuple[str, int, str]]
    """Each status with its number of items and their cost, ending with the total."""
    notes: list[str]
    """Sentences on what those lines leave out."""


def read(db: sa.Connection, id: str, task_queue: str) -> RunFacts | None:
    """`task_queue` is this project's, for a run that has none of its own."""
    if (summary := summaries.summary(db, id)) is None:
        return None
    lines = [
        (key, summary.counts.get(key, 0), _cost(summary.groups.get(key, Tally())))
        for key in _ORDER
        if key in summary.counts or key in _WORKED_OR_NOT
    ]
    if summary.unstarted:
        lines.append(("not started", summary.unstarted, ""))
    notes = [*_on_money(db, summary), *_on_replays(summary)]
    if summary.run.callback_status:
        notes.append(f"Callback: {summary.run.callback_status}")
    return RunFacts(
        summary=summary,
        reason=summary.reason or waiting(summary, task_queue, hosts.served_queues(db)),
        lines=[*lines, ("total", summary.size, _cost(summary.total))],
        notes=notes,
    )


def waiting(summary: RunSummary, task_queue: str, served: Mapping[str, int]) -> str | None:
    """What a run that is not paused is waiting for."""
    run, queue = summary.run, summary.run.task_queue or task_queue
    if summary.status == "materializing":
        return "its items are being submitted; if that was cut off, repeat its idempotency_key or cancel it"
    if (
        "queued" in summary.counts
        and messages.agent_queue(queue, run.agent) not in served
        and not summary.has_live_caller
    ):
        return item_reader.no_worker(run.agent, queue, served)
    return summary.capacity_reason


def on_unpriced(db: sa.Connection, run_id: str) -> str:
    if models := ", ".join(summaries.unpriced_models(db, run_id)):
        return f"No price is known for {models}. Give one with papayya.set_price()."
    return "An LLM step reported no usage. Have it return the provider's whole response, not its text."


def _cost(tally: Tally) -> str:
    return dollars(tally.cost_usd, not tally.unpriced_steps)


def _on_money(db: sa.Connection, summary: RunSummary) -> Iterator[str]:
    if (replaced := summary.groups.get("superseded")) and replaced.nanos:
        yield f"The total includes {_cost(replaced)} for rows that have since been edited or removed."
    if cap := summary.run.cap_nanos:
        held = summary.reserved
        lost = (
            f" It also counts {dollars(held.lost_nanos / NANOS)} for {counted(held.lost_calls, 'call')} "
            "that may have been billed, but reported no cost."
        )
        yield f"The cap is {dollars(cap / NANOS)}.{lost if held.lost_calls else ''}"
    if summary.total.unpriced_steps:
        yield on_unpriced(db, summary.run.id)


def _on_replays(summary: RunSummary) -> Iterator[str]:
    if report := summary.replay:
        names = ("recovered", "still_not_ok", "newly_broken", "still_ok")
        moves = ", ".join(f"{getattr(report, name):,} {name.replace('_', ' ')}" for name in names)
        yield f"Against {summary.run.replayed_from}: {moves}."
        yield f"These items cost {_cost(report.source)} before, and {_cost(summary.total)} to replay."
    if (again := summary.replays.tally).items:
        worked = again.items - again.not_ok
        yield f"Since replayed: {counted(again.items, 'item')}, for {_cost(again)} more. Now ok: {worked:,}."
